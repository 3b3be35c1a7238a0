//! What `check` and `peek` do with a `python` op in the binary, which has no interpreter.

use std::fs;
use std::process::{Command, Output};

#[test]
fn the_binary_checks_up_to_a_python_op_and_says_so() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join("pets/cat")).unwrap();
    fs::write(folder.path().join("pets/cat/0.png"), "no image").unwrap();
    let run = |word: &str, ops: &str| {
        let job = format!(
            "[streams.train]\nsource = {{ kind = 'image_folder', path = 'pets' }}\n\
             batch = {{ size = 1 }}\nops = [{ops}{{ op = 'python', fn = 'steps:crop' }}]"
        );
        fs::write(folder.path().join("job.toml"), job).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringfeed"));
        command.args([word, "job.toml"]).current_dir(&folder).env("XDG_CACHE_HOME", folder.path());
        let Output { status, stdout, stderr } = command.output().unwrap();
        (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
    };
    let decode = "{ op = 'decode_image' }, ";
    for (word, ops, code, parts) in [
        ("check", "", 0, ["unchecked  ops[0] and later", "no fault in what was checked"]),
        ("check", decode, 1, ["unchecked  ops[1] and later", "cat/0.png"]),
        ("peek", "", 1, ["the op \"python\" needs", "python -m ringfeed"]),
    ] {
        let (found, text) = run(word, ops);
        assert!(found == code && parts.iter().all(|part| text.contains(part)), "{found}: {text}");
    }
}
