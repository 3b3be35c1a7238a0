//! Reading one version of an object.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use memmap2::Mmap;
use ringfeed_protocol::human_size;

use super::pieces::{Cuts, LARGE, MEDIUM, Piece, SMALL};
use super::store::has_len;
use super::{hints, lock, net, recent, transfer};
use crate::files::{Object, disk};
use crate::sources::gate::Gate;

/// After each so many reads that no hint foretold, larger pieces are fetched.
const SURPRISES: u32 = 4;

/// A reader that has to fetch a piece a third time within this time has too small a store.
const THRASHING: Duration = Duration::from_secs(10);

/// A server without ranges sends an object from its start for every read that the store cannot serve.
const MAX_UNSTORED: u64 = 64 << 20;

pub struct Reader {
    cuts: Cuts,
    misses: Mutex<Misses>,
}

#[derive(Default)]
struct Misses {
    surprises: u32,
    /// What this reader has had to fetch of late, oldest first.
    fetched: VecDeque<(Piece, Instant)>,
}

impl Reader {
    pub fn new(object: &Object, gate: &Gate) -> io::Result<Reader> {
        gate.admit_urls()?;
        let (cuts, limit) = (Cuts::of(object), disk::limit().map_err(io::Error::other)?);
        if cuts.fitting(0, 0).len() > limit.max(MAX_UNSTORED) {
            return Err(io::Error::other(format!(
                "the server sends no ranges, and all {} do not fit in the disk cache; raise {}",
                human_size(object.size),
                disk::LIMIT_VARIABLE
            )));
        }
        Ok(Reader { cuts, misses: Mutex::default() })
    }

    /// Fills `out` from `offset`. The bytes are inside the object.
    pub fn read_at(&self, object: &Object, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
        let len = out.len() as u64;
        if len > LARGE {
            hints::expect(object, offset..offset + len);
        }
        while !out.is_empty() {
            let count = match recent::copy(self.cuts, out, offset) {
                Some(count) => count,
                None => match self.stored(object, offset, len)? {
                    Some((piece, file)) => copy(piece, &file, out, offset)?,
                    None => self.unstored(object, out, offset)?,
                },
            };
            (out, offset) = (&mut out[count..], offset + count as u64);
        }
        Ok(())
    }

    /// A piece with the byte at `offset`, for a read of `len`. `None` if the store cannot have one.
    fn stored(&self, object: &Object, offset: u64, len: u64) -> io::Result<Option<(Piece, File)>> {
        let open = |piece: Piece| {
            let file = piece.spot().open().filter(|file| has_len(file, piece.len()))?;
            hints::cancel(piece);
            Some((piece, file))
        };
        let is_coming = |&piece: &Piece| hints::is_queued(piece) || piece.spot().is_being_made();
        if let Some(found) = self.cuts.around(offset).find_map(open) {
            return Ok(Some(found));
        }
        let coming = self.cuts.around(offset).find(is_coming);
        // One may have been finished between the two looks.
        if let Some(found) = self.cuts.around(offset).find_map(open) {
            return Ok(Some(found));
        }
        let piece = coming.unwrap_or_else(|| {
            let surprises = &mut lock(&self.misses).surprises;
            let least = [0, MEDIUM, LARGE][(*surprises / SURPRISES).min(2) as usize];
            *surprises = surprises.saturating_add(1);
            self.cuts.fitting(offset, len.max(least))
        });
        if self.is_thrashing(piece) {
            return Ok(None);
        }
        hints::cancel(piece);
        let fetch = |file: &File| {
            piece.fetch(object, file)?;
            lock(&self.misses).fetched.push_back((piece, Instant::now()));
            Ok(())
        };
        let get = |patience| piece.spot().get(piece.len(), patience, &fetch);
        let file = match get(net::patience())? {
            None if recent::unmap() => get(Duration::ZERO)?,
            file => file,
        };
        Ok(file.map(|file| (piece, file)))
    }

    fn is_thrashing(&self, piece: Piece) -> bool {
        let fetched = &mut lock(&self.misses).fetched;
        while fetched.pop_front_if(|(_, time)| time.elapsed() > THRASHING).is_some() {}
        fetched.iter().filter(|(earlier, _)| *earlier == piece).count() > 1
    }

    /// Fetches past the store: little more than is asked for, unless the reads follow each other.
    fn unstored(&self, object: &Object, out: &mut [u8], offset: u64) -> io::Result<usize> {
        static WARN: Once = Once::new();
        WARN.call_once(|| {
            tracing::warn!(
                "the disk cache has no room for the parts of {object} that are in use, which is \
                 slow; raise {}, or lower shuffle_blocks",
                disk::LIMIT_VARIABLE
            );
        });
        let is_just_before = |it: &Piece| (it.end..it.end + MEDIUM).contains(&offset);
        let before = recent::window(self.cuts.object).filter(is_just_before);
        let len = before.map_or(SMALL, |it| 8 * it.len()).max(out.len() as u64).min(LARGE);
        let end = object.size.min(offset + len);
        let room = Vec::with_capacity((end - offset) as usize);
        let bytes = transfer::fetch(object, offset..end, room)?;
        let window = Piece { object: self.cuts.object, start: offset, end };
        let count = recent::copy_from(window, &bytes, out, offset);
        recent::add_window(window, bytes);
        Ok(count)
    }
}

fn copy(piece: Piece, file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    if let Some(all) = out.get_mut(..piece.len() as usize).filter(|_| offset == piece.start) {
        return file.read_exact_at(all, 0).map(|()| all.len());
    }
    // SAFETY: the store changes no file that has a shared lock, which this mapping keeps up, and its
    // folder is this user's alone.
    let bytes = unsafe { Mmap::map(file) }?;
    let count = recent::copy_from(piece, &bytes, out, offset);
    recent::add_mapping(piece, bytes);
    Ok(count)
}

impl Drop for Reader {
    fn drop(&mut self) {
        recent::forget(self.cuts.object);
    }
}
