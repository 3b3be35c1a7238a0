//! Tests of files that are cut short in the middle of a group, after every check has passed.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use ringfeed_source::{Rows, SampleError};
use serde_json::json;

use super::testing::{ragged, save, table};
use super::*;

const WIDTH: usize = 4096;

/// Rows that cut a file to `len` bytes when the source asks where to write.
struct Saboteur {
    path: PathBuf,
    len: u64,
    room: Vec<u8>,
}

impl Rows for Saboteur {
    fn column(&mut self, _: usize) -> &mut [u8] {
        File::options().write(true).open(&self.path).unwrap().set_len(self.len).unwrap();
        &mut self.room
    }

    fn row(&mut self, _: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let size = if self.path.extension().is_some() { 1 } else { 8 };
        Ok(&mut self.column(field)[..shape.iter().product::<usize>() * size])
    }
}

#[test]
fn a_cut_in_the_middle_of_a_group_is_an_error_that_names_the_file() {
    let npy = json!({"kind": "npy", "fields": {"x": "x"}});
    let tokens = json!({"kind": "tokens", "path": "a-values", "length": WIDTH});
    let lists = json!({"kind": "ragged", "values": "a-values", "offsets": "a-offsets"});
    let joined = json!({"kind": "concat", "sources": [tokens, lists]});
    let images = json!({"kind": "image_folder", "path": "images"});
    let cases = [
        (npy, "x"),
        (tokens, "a-values"),
        (lists, "a-values"),
        (joined, "a-values"),
        (images, "images/1.jpg"),
    ];
    // Touching a page that has gone is a bus error. The rest of the last page reads as zeros.
    for ((spec, name), lost) in cases.iter().flat_map(|case| [(case, 4 * WIDTH as u64), (case, 8)])
    {
        let temp = tempfile::tempdir().unwrap();
        save(temp.path(), "x", &[2, WIDTH], &[7; 2 * WIDTH]);
        ragged(temp.path(), "a", &vec![vec![7; WIDTH]; 2]);
        fs::create_dir(temp.path().join("images")).unwrap();
        fs::write(temp.path().join("images/1.jpg"), [7; 8 * WIDTH]).unwrap();

        let (gate, path) = (Gate::unconfined(temp.path()), temp.path().join(name));
        let index = match name.ends_with(".jpg") {
            true => folder::index_with_cache(&table(spec), &gate, None),
            false => index_table(&table(spec), &gate),
        };
        let mut source = open_table(&table(spec), Arc::new(index.unwrap()), &gate).unwrap();
        let last = [source.len() - 1];
        probe::Probe::new(source.fields()).load(&mut *source, &last).unwrap();
        let len = fs::metadata(&path).unwrap().len() - lost;
        let error = source.get_into(&last, &mut Saboteur { path, len, room: vec![0; 8 * WIDTH] });
        let error = error.unwrap_err();
        let words = format!("{name}: the file was cut short");
        assert!(error.is_io() && error.to_string().contains(&words), "{error}");
    }
}
