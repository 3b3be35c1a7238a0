//! Tests of the walk and the cache. The Python tests compare with torchvision itself.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use nix::sys::stat::Mode;
use nix::unistd::{Uid, mkfifo, setfsuid};
use ringfeed_source::Source;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::sources::testing::{load, table};

/// A temporary folder with the images under `data` and the cache under `cache`.
struct Tree(TempDir);

impl Tree {
    fn new(files: &[&str]) -> Tree {
        let tree = Tree(tempfile::tempdir().unwrap());
        files.iter().for_each(|file| tree.write(file));
        tree
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("data").join(name)
    }

    /// Makes a file that holds its own name.
    fn write(&self, name: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), name).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        symlink(target, self.path(name)).unwrap();
    }

    fn gate(&self) -> Gate {
        Gate::unconfined(self.0.path())
    }

    fn index(&self, source: &Value) -> Result<Vec<u8>, SpecError> {
        index_with_cache(&table(source), &self.gate(), Some(&self.0.path().join("cache")))
    }

    fn open(&self) -> Box<dyn Source> {
        let source = json!({"path": "data"});
        open(&table(&source), Arc::new(self.index(&source).unwrap()), &self.gate()).unwrap()
    }

    fn samples(&self) -> Vec<String> {
        let (source, root) = (self.open(), shown(self.path("")));
        (0..source.len()).map(|index| source.name(index).replace(&root, "")).collect()
    }

    fn warnings(&self) -> Vec<String> {
        self.open().warnings().iter().map(|line| line.replace(&shown(self.path("")), "")).collect()
    }

    fn cache_file(&self) -> PathBuf {
        let mut files = fs::read_dir(self.0.path().join("cache")).unwrap();
        let only = files.next().unwrap().unwrap().path();
        assert!(files.next().is_none());
        only
    }
}

#[test]
fn a_sample_is_a_files_bytes_and_its_label() {
    let tree = Tree::new(&["b/1.jpg", "a/x/2.PNG"]);
    let columns = load(&mut *tree.open(), &[1, 0]).unwrap();
    assert_eq!(columns, [&b"b/1.jpga/x/2.PNG"[..], bytemuck::cast_slice(&[1i64, 0])]);
}

#[test]
fn everything_passed_over_is_reported_from_the_cache_too() {
    let tree = Tree::new(&["a/1.jpg", "a/._1.jpg", "a/README", "__MACOSX/a/1.jpg", "2.jpg", "b/x"]);
    mkfifo(&tree.path("a/pipe.jpg"), Mode::S_IRWXU).unwrap();
    tree.link("a/above", "../..");
    tree.link("a/itself", ".");
    tree.link("a/lost.jpg", "nowhere");
    tree.link("c", "nowhere");
    for _ in 0..2 {
        assert_eq!(tree.samples(), ["a/1.jpg", "a/lost.jpg"]);
        let expected = [
            "passed over 2 files or folders that other programs left: __MACOSX, a/._1.jpg",
            "passed over 2 files with none of the `extensions`: a/README, b/x",
            "passed over 1 file of a special kind, such as a pipe: a/pipe.jpg",
            "passed over 1 link to nothing: c",
            "passed over 2 links leading in a circle: a/above, a/itself",
            "passed over 1 file outside the class folders: 2.jpg",
            "1 class has a label but no image: b",
            "1 image links to no file and will fail to load: a/lost.jpg",
        ];
        assert_eq!(tree.warnings(), expected);
    }
}

#[test]
fn folders_that_all_link_to_each_other_are_refused() {
    let tree = Tree::new(&[]);
    for from in 0..14 {
        tree.write(&format!("a/{from}/1.jpg"));
        (0..14).for_each(|to| tree.link(&format!("a/{from}/to{to}"), &format!("../{to}")));
    }
    let error = tree.index(&json!({"path": "data"})).unwrap_err().to_string();
    assert!(error.contains("in more than 1000 ways"), "{error}");
}

#[test]
fn a_folder_that_cannot_be_read_is_refused() {
    let tree = Tree::new(&["a/1.jpg", "a/locked/2.jpg"]);
    let chmod = |name, mode| fs::set_permissions(tree.path(name), Permissions::from_mode(mode));
    ["..", "", "a"].into_iter().try_for_each(|name| chmod(name, 0o755)).unwrap();
    tree.open();
    chmod("a/locked", 0).unwrap();
    // Root reads anything, so this thread and those it starts act as nobody. For any other user
    // the call does nothing.
    let user = setfsuid(Uid::from_raw(65_534));
    let refused = tree.index(&json!({"path": "data"}));
    setfsuid(user);
    chmod("a/locked", 0o755).unwrap();
    let error = refused.unwrap_err().to_string();
    assert!(error.contains("a/locked: Permission denied"), "{error}");
}

#[test]
fn a_file_that_turns_into_a_pipe_does_not_block() {
    let tree = Tree::new(&["a/1.jpg"]);
    let mut source = tree.open();
    fs::remove_file(tree.path("a/1.jpg")).unwrap();
    let mut error = || load(&mut *source, &[0]).unwrap_err().to_string();
    assert!(error().ends_with("a/1.jpg: the file was removed after the loader attached"));
    mkfifo(&tree.path("a/1.jpg"), Mode::S_IRWXU).unwrap();
    assert!(error().ends_with("a/1.jpg: it is a pipe or a device, not a regular file"));
}

#[test]
fn an_oversized_file_is_a_fault_in_the_data_and_a_missing_one_is_not() {
    let tree = Tree::new(&["a/1.jpg", "a/2.jpg"]);
    let spec = json!({"path": "data", "max_file_size": 3});
    let mut source =
        open(&table(&spec), Arc::new(tree.index(&spec).unwrap()), &tree.gate()).unwrap();
    fs::remove_file(tree.path("a/2.jpg")).unwrap();
    assert_eq!([0, 1].map(|n| load(&mut *source, &[n]).unwrap_err().is_io()), [false, true]);
}

#[test]
fn a_new_link_mode_or_neighbour_is_no_change() {
    let tree = Tree::new(&["a/1.jpg", "b/2.jpg"]);
    let mut source = tree.open();
    // Past the tick of the file system's clock in which the loader attached.
    std::thread::sleep(std::time::Duration::from_millis(30));
    fs::hard_link(tree.path("a/1.jpg"), tree.path("../backup")).unwrap();
    fs::set_permissions(tree.path("a/1.jpg"), Permissions::from_mode(0o400)).unwrap();
    tree.write("b/3.jpg");
    assert_eq!(load(&mut *source, &[0, 1]).unwrap()[0], b"a/1.jpgb/2.jpg");
}

#[test]
fn an_unchanged_folder_is_listed_once() {
    let tree = Tree::new(&["a/1.jpg", "b/c/2.jpg"]);
    let first = tree.samples();
    let written = fs::metadata(tree.cache_file()).unwrap().ino();
    assert_eq!(tree.samples(), first);
    assert_eq!(fs::metadata(tree.cache_file()).unwrap().ino(), written);
}

#[test]
fn every_change_shows_in_the_next_listing() {
    let tree = Tree::new(&["a/x/1.jpg", "../one/5.jpg", "../two/6.jpg"]);
    tree.link("c", "../current");
    assert_eq!(tree.samples(), ["a/x/1.jpg"]);

    // Tools such as rsync put a folder's modification time back.
    let modified = fs::metadata(tree.path("a/x")).unwrap().modified().unwrap();
    fs::rename(tree.path("a/x/1.jpg"), tree.path("a/x/2.jpg")).unwrap();
    File::open(tree.path("a/x")).unwrap().set_modified(modified).unwrap();
    assert_eq!(tree.samples(), ["a/x/2.jpg"]);

    tree.write("b/3.jpg");
    assert_eq!(tree.samples(), ["a/x/2.jpg", "b/3.jpg"]);
    fs::remove_file(tree.path("a/x/2.jpg")).unwrap();
    assert_eq!(tree.samples(), ["b/3.jpg"]);

    // These change where `c` leads, and touch no folder of the listing.
    tree.link("../current", "one");
    assert_eq!(tree.samples(), ["b/3.jpg", "c/5.jpg"]);
    fs::remove_file(tree.path("../current")).unwrap();
    tree.link("../current", "two");
    assert_eq!(tree.samples(), ["b/3.jpg", "c/6.jpg"]);
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let tree = Tree::new(&["a/1.jpg"]);
    tree.open();
    let good = fs::read(tree.cache_file()).unwrap();
    for place in (0..good.len()).step_by(7) {
        let mut flipped = good.clone();
        flipped[place] ^= 1;
        for bad in [&flipped, &good[..place]] {
            fs::write(tree.cache_file(), bad).unwrap();
            assert_eq!(tree.samples(), ["a/1.jpg"]);
            assert_eq!(fs::read(tree.cache_file()).unwrap(), good);
        }
    }
}

#[test]
fn old_listings_are_removed() {
    let tree = Tree::new(&["a/1.jpg", "../cache/old"]);
    File::open(tree.cache_file()).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    tree.open();
    assert!(!tree.cache_file().ends_with("old"));
}

#[test]
fn a_cache_that_cannot_be_written_is_only_a_warning() {
    let tree = Tree::new(&["a/1.jpg", "../cache"]);
    assert_eq!(tree.samples(), ["a/1.jpg"]);
    assert!(matches!(&tree.warnings()[..], [only] if only.contains("set XDG_CACHE_HOME")));
}

#[test]
fn the_index_takes_eight_bytes_a_sample_besides_its_name() {
    let tree = Tree::new(&[]);
    (0..1000).for_each(|n| tree.write(&format!("a/{n:03}.jpg")));
    let size = tree.index(&json!({"path": "data"})).unwrap().len();
    assert!(size < 1000 * ("000.jpg".len() + 8) + 500, "{size}");
}
