//! A file as a format scans it.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use super::Shell;
use crate::files::File;
use crate::files::wrapping::{self, Counted, Expansion, Wrapping};

/// Reads the content from its start, with gzip, zstd and UTF-16 undone.
pub struct Input<'a> {
    /// The file as it lies, for formats that jump about.
    pub file: &'a Arc<File>,
    pub expansion: Expansion,
    pub wrapping: Wrapping,
    content: Box<dyn BufRead + 'a>,
}

impl<'a> Input<'a> {
    /// `advance` is told of the bytes that are read from the file.
    pub(super) fn new(
        file: &'a Arc<File>,
        shell: Shell,
        expansion: Expansion,
        advance: impl FnMut(u64) + 'a,
    ) -> io::Result<Input<'a>> {
        let raw = Counted(file.cursor().reading_ahead(), advance);
        let (wrapping, content) = match shell {
            Shell::Nothing => (Wrapping::default(), Box::new(io::BufReader::new(raw)) as _),
            _ => wrapping::unwrap(raw, shell == Shell::Text, expansion)?,
        };
        Ok(Input { file, expansion, wrapping, content })
    }
}

impl Read for Input<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.content.read(out)
    }
}

impl BufRead for Input<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.content.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.content.consume(count);
    }
}
