//! Walking through a tar's members without reading their data.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;

use tar::{Archive, EntryType};

use super::record::MAX_SIZE;
use crate::files::Cursor;
use crate::sources::report::text;
use crate::sources::shards::{Fault, Input};

/// The most that may be read for one member: its headers, long names and padding before it.
const MAX_HEADERS: u64 = 4 << 20;

/// It holds a PAX header with the header after it, and a small member with those of the next.
const BUFFER: usize = 4 << 10;

const BLOCK: u64 = 512;

pub enum Kind<'a> {
    File {
        offset: u64,
        size: u64,
        data: &'a mut dyn Read,
    },
    /// Another name for the earlier member that it holds.
    HardLink(&'a [u8]),
    Other,
}

/// Visits each member but the folders, with its name. Returns whether the tar has its end mark.
pub fn walk(
    input: &mut Input<'_>,
    mut visit: impl FnMut(&[u8], Kind<'_>) -> Result<(), String>,
) -> Result<bool, Fault> {
    let (file, allowance) = (input.file, Cell::new(MAX_HEADERS));
    if file.object.size == 0 {
        return Err("it is empty".into());
    }
    let way = match input.wrapping.is_plain() {
        true => Way::Jump(BufReader::with_capacity(BUFFER, file.cursor().reading_ahead())),
        false => Way::Stream(input),
    };
    let size = matches!(way, Way::Jump(_)).then_some(file.object.size);
    let mut archive = Archive::new(Stepper { way, position: 0, size, allowance: &allowance });
    // Tars that were joined with `cat` have end marks in the middle.
    archive.set_ignore_zeros(true);
    let (mut name, mut end) = (Vec::new(), 0);
    for entry in archive.entries_with_seek()? {
        let after = |name: &[u8], why: io::Error| match name {
            [] => format!("it does not start as a tar file does ({why})"),
            _ => format!("at or after the member {}, {why}", text(OsStr::from_bytes(name))),
        };
        let mut entry = entry.map_err(|why| after(&name, why))?;
        name = entry.path_bytes().into_owned();
        let (offset, size) = (entry.raw_file_position(), entry.size());
        end = offset.saturating_add(size);
        let mut keys = entry.pax_extensions().ok().flatten().into_iter().flatten().flatten();
        let is_sparse = keys.any(|key| key.key_bytes().starts_with(b"GNU.sparse."));
        let refuse = |why: &str| after(&name, io::Error::other(why));
        match entry.header().entry_type() {
            kind if is_sparse || kind == EntryType::GNUSparse => {
                Err(refuse("the data is stored sparsely; pack it without --sparse"))
            }
            EntryType::Directory | EntryType::XGlobalHeader => Ok(()),
            _ if name.ends_with(b"/") => Ok(()),
            _ if size > MAX_SIZE => Err(refuse("a size is claimed that no file has")),
            EntryType::Regular | EntryType::Continuous => {
                visit(&name, Kind::File { offset, size, data: &mut entry })
            }
            EntryType::Link => {
                visit(&name, Kind::HardLink(&entry.link_name_bytes().unwrap_or_default()))
            }
            _ => visit(&name, Kind::Other),
        }?;
        allowance.set(MAX_HEADERS);
    }
    Ok(archive.into_inner().position.saturating_sub(end) >= BLOCK)
}

enum Way<'a, 'b> {
    Jump(BufReader<Cursor>),
    Stream(&'a mut Input<'b>),
}

/// The content, in which the archive only ever seeks forward.
struct Stepper<'a, 'b> {
    way: Way<'a, 'b>,
    position: u64,
    /// The content's, if it is known.
    size: Option<u64>,
    /// The `tar` crate takes a long name into memory, whatever its length.
    allowance: &'a Cell<u64>,
}

impl Read for Stepper<'_, '_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = match &mut self.way {
            Way::Jump(file) => file.read(out),
            Way::Stream(input) => input.read(out),
        }?;
        self.position += count as u64;
        let left = self.allowance.get().checked_sub(count as u64).ok_or_else(|| {
            io::Error::other(format!("headers or zeros run past the limit of {MAX_HEADERS} bytes"))
        })?;
        self.allowance.set(left);
        Ok(count)
    }
}

impl Seek for Stepper<'_, '_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step @ 0..) = to else {
            return Err(io::Error::other("a header leads backwards"));
        };
        let wanted = step as u64;
        let moved = match &mut self.way {
            Way::Jump(file) => {
                file.seek_relative(step)?;
                wanted.min(self.size.unwrap_or(0).saturating_sub(self.position))
            }
            Way::Stream(input) => io::copy(&mut input.take(wanted), &mut io::sink())?,
        };
        if moved < wanted {
            return Err(io::Error::other("it is cut short; copy or write it again"));
        }
        self.position += moved;
        Ok(self.position)
    }
}
