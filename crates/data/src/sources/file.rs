//! Opening data files without blocking, and telling whether one has changed.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// What tells one state of a file from another. The change time is left out, because `chmod` or
/// a backup's hard link moves it and should not end a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    inode: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Stamp {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Stamp { size: metadata.len(), inode: metadata.ino(), modified }
    }

    /// What has happened to the file since `earlier`, if anything.
    pub fn change_since(&self, earlier: &Stamp) -> Option<&'static str> {
        if self.inode != earlier.inode {
            Some("replaced")
        } else if self.size < earlier.size {
            Some("cut short")
        } else {
            (self != earlier).then_some("changed")
        }
    }
}

/// Opens a regular file for reading, and refuses anything else.
pub fn open(path: &Path) -> io::Result<(File, Stamp)> {
    // Without `O_NONBLOCK`, opening a FIFO waits for a writer. Regular files ignore the flag.
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        Err(io::Error::other("it is a folder, not a file"))
    } else if !metadata.is_file() {
        Err(io::Error::other("it is a pipe or a device, not a regular file"))
    } else {
        Ok((file, Stamp::of(&metadata)))
    }
}
