//! Finding the files that `load_file` will read, without reading them.

use std::path::PathBuf;

use ringfeed_array::Field;
use ringfeed_array::index::byte_size;
use ringfeed_protocol::spec::Recipe;
use ringfeed_source::{Index, Rows, SampleError, Source};

use super::graph::{Step, Work};
use super::load_file::LoadFile;
use crate::buffer::Buffer;
use crate::sources;

/// The samples that are read at a time.
const GROUP: usize = 256;

/// Each `load_file` among `steps`, and the source's field that it reads: no step makes text.
pub fn loads(steps: &[Step]) -> impl Iterator<Item = (&LoadFile, usize)> {
    steps.iter().filter_map(|step| match &step.work {
        Work::Load(load) => Some((&**load, step.input)),
        _ => None,
    })
}

/// Visits the files that `steps` read for `samples`.
pub fn visit(
    source: &mut dyn Source,
    steps: &[Step],
    samples: &[u64],
    mut visit: impl FnMut(&LoadFile, PathBuf),
) -> Result<(), SampleError> {
    for (load, wanted) in loads(steps) {
        let (fields, (texts, others)) = (source.fields().into(), Default::default());
        let mut rows = Texts { fields, wanted, texts, others };
        for samples in samples.chunks(GROUP) {
            rows.texts.resize(samples.len(), Vec::new());
            source.get_into(samples, &mut rows)?;
            let locate = |(text, &sample): (&Vec<u8>, _)| load.locate(text, source.origin(sample));
            rows.texts.iter().zip(samples).filter_map(locate).for_each(|path| visit(load, path));
        }
    }
    Ok(())
}

/// Visits every file that `recipe`'s ops read, or says why that cannot be done. `index` is the source's
/// own.
pub fn visit_all(
    recipe: &Recipe,
    index: &Index,
    mut each: impl FnMut(PathBuf),
) -> Result<(), String> {
    let ops = recipe.ops().list().map_err(|error| error.to_string())?;
    let Some(last) = ops.iter().rposition(|op| op.value["op"] == "load_file") else {
        return Ok(());
    };
    if ops[..last].iter().any(|op| op.value["op"] == "python") {
        return Err(format!("ops[{last}] loads files that only a python op can name"));
    }
    let mut source = sources::open(recipe, index.clone()).map_err(|error| error.to_string())?;
    let graph =
        super::graph(recipe, source.fields(), 0..last + 1).map_err(|error| error.to_string())?;
    let len = source.len();
    (0..len).step_by(GROUP).try_for_each(|first| {
        let samples = Vec::from_iter((first..len).take(GROUP));
        let visited = visit(&mut *source, &graph.steps, &samples, |_, path| each(path));
        visited.map_err(|error| error.to_string())
    })
}

/// Rows that keep one text field.
struct Texts {
    fields: Vec<Field>,
    wanted: usize,
    texts: Vec<Vec<u8>>,
    /// For a source that writes the other fields all the same.
    others: Buffer,
}

impl Rows for Texts {
    fn column(&mut self, field: usize) -> &mut [u8] {
        let bytes = self.fields[field].fixed_bytes().expect("only a fixed field has a column");
        self.others.room(bytes * self.texts.len())
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let size = byte_size(shape, self.fields[field].dtype)?;
        if field != self.wanted {
            return Ok(self.others.room(size));
        }
        self.texts[row].resize(size, 0);
        Ok(&mut self.texts[row])
    }

    fn wants(&self, field: usize) -> bool {
        field == self.wanted
    }
}
