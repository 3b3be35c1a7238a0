//! A Rust trainer that finds no daemon starts the one on its `PATH`.

use std::env;
use std::path::Path;
use std::process::Command;

use ringfeed::{Error, Loader, Spec};
use serde_json::json;

const BINARY: &str = env!("CARGO_BIN_EXE_ringfeed");

/// It changes the environment, so it must stay the only test in this program.
#[test]
fn the_command_on_the_path_is_started_and_a_missing_one_explained() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let set = |name: &str, value: &Path| {
        // SAFETY: no other thread uses the environment.
        unsafe { env::set_var(name, value) }
    };
    set("RINGFEED_SOCKET", Path::new(""));
    set("RINGFEED_IDLE", Path::new("10"));
    set("XDG_RUNTIME_DIR", folder.path());
    set("XDG_CACHE_HOME", folder.path());
    env::set_current_dir(folder.path()).unwrap();
    std::fs::write("tokens.bin", Vec::from_iter(0..=255_u8)).unwrap();
    let source = json!({ "kind": "tokens", "path": "tokens.bin", "dtype": "uint8", "length": 4 });
    let spec = Spec::from_value(&json!({ "source": source, "batch": { "size": 8 } })).unwrap();
    let builder = Loader::builder(spec).rank(0, 1);

    // A folder called `ringfeed`, which the first try makes here, is no command.
    set("PATH", Path::new(".:bin"));
    let Err(Error::Daemon(why)) = builder.clone().connect() else { panic!("it found a daemon") };
    assert!(why.contains("no `ringfeed` command on PATH; install it"), "{why}");

    std::os::unix::fs::symlink(Path::new(BINARY).parent().unwrap(), "bin").unwrap();
    let mut tokens = Vec::<u8>::new();
    for batch in builder.connect().unwrap().next_epoch() {
        tokens.extend(batch.unwrap().array::<u8>("tokens").unwrap());
    }
    assert!(Command::new(BINARY).arg("stop").status().unwrap().success());
    assert_eq!(tokens, Vec::from_iter(0..=255));
}
