//! A real daemon for Rust tests and benchmarks.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ringfeed::{Builder, Loader, Spec};
use serde_json::{Value, json};

const BINARY: &str = env!("CARGO_BIN_EXE_ringfeed");

pub struct Daemon {
    process: Child,
    folder: tempfile::TempDir,
}

impl Daemon {
    pub fn start() -> Daemon {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let mut serve = Command::new(BINARY);
        serve.args(["serve", "--workers=2", "--socket"]).arg(folder.path().join("socket"));
        serve.env("XDG_CACHE_HOME", folder.path()).stderr(Stdio::null());
        Daemon { process: serve.spawn().unwrap(), folder }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder().join("socket")
    }

    pub fn builder(&self, spec: &Value) -> Builder {
        Loader::builder(Spec::from_value(spec).unwrap()).rank(0, 1).socket(self.socket())
    }

    /// Writes `x.npy`, whose int32 elements count up from 0, and returns a source that reads it.
    pub fn numbered_rows(&self, rows: i32, width: i32) -> Value {
        let header =
            format!("{{'descr': '<i4', 'fortran_order': False, 'shape': ({rows}, {width})}}");
        let mut bytes = b"\x93NUMPY\x01\x00\x76\x00".to_vec();
        bytes.extend(format!("{header:<117}\n").bytes());
        bytes.extend((0..rows * width).flat_map(i32::to_le_bytes));
        let path = self.folder().join("x.npy");
        std::fs::write(&path, bytes).unwrap();
        json!({ "kind": "npy", "fields": { "x": path } })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let stop = Command::new(BINARY).args(["stop", "--socket"]).arg(self.socket()).status();
        if !stop.is_ok_and(|status| status.success()) {
            self.process.kill().unwrap();
        }
        self.process.wait().unwrap();
    }
}
