//! How an object is cut into the pieces that are fetched and kept.
//!
//! A piece starts at a multiple of its size. Long stretches come in large pieces, and a footer or a
//! narrow column in small ones. A reader takes whichever is there.

use std::fs::File;
use std::io;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128;

use super::store::Spot;
use super::{s3, transfer};
use crate::files::{Mark, Object, Version};

pub const LARGE: u64 = 4 << 20;
pub const MEDIUM: u64 = 512 << 10;
pub const SMALL: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Piece {
    pub object: u128,
    pub start: u64,
    pub end: u64,
}

impl Piece {
    pub fn len(self) -> u64 {
        self.end - self.start
    }

    pub fn spot(self) -> Spot {
        Spot::new(bytemuck::bytes_of(&[self.object, self.start.into(), self.end.into()]))
    }

    pub fn fetch(self, object: &Object, file: &File) -> io::Result<()> {
        transfer::fetch(object, self.start..self.end, (file.try_clone()?, 0)).map(drop)
    }
}

/// The pieces of one version of an object.
#[derive(Clone, Copy)]
pub struct Cuts {
    pub object: u128,
    size: u64,
    /// Their sizes, largest first.
    sizes: &'static [u64],
}

impl Cuts {
    pub fn of(object: &Object) -> Cuts {
        let has_ranges = matches!(object.version, Version::Remote(Mark { has_ranges: true, .. }));
        let is_cut = has_ranges && object.size > 2 * MEDIUM;
        Cuts {
            object: xxh3_128(format!("{object:?} {:?}", s3::endpoint()).as_bytes()),
            size: object.size,
            sizes: if is_cut { &[LARGE, MEDIUM, SMALL] } else { &[u64::MAX] },
        }
    }

    pub fn whole(self) -> Piece {
        self.piece(u64::MAX, 0)
    }

    fn piece(self, size: u64, offset: u64) -> Piece {
        let start = offset - offset % size;
        Piece { object: self.object, start, end: start.saturating_add(size).min(self.size) }
    }

    /// Those that hold the byte at `offset`, largest first.
    pub fn around(self, offset: u64) -> impl Iterator<Item = Piece> {
        self.sizes.iter().map(move |&size| self.piece(size, offset))
    }

    /// The one to fetch for the byte at `offset`, which is in a stretch of `len` that is wanted.
    pub fn fitting(self, offset: u64, len: u64) -> Piece {
        let fits = |size: &&u64| self.size.min(**size) / 2 <= len;
        let size = self.sizes.iter().find(fits).or(self.sizes.last());
        self.piece(size.copied().unwrap_or(LARGE), offset)
    }

    pub fn covering(self, range: Range<u64>) -> impl Iterator<Item = Piece> {
        let end = range.end.min(self.size);
        let at = move |offset| (offset < end).then(|| self.fitting(offset, end - range.start));
        std::iter::successors(at(range.start), move |piece| at(piece.end))
    }
}

#[test]
fn a_stretch_is_covered_by_pieces_of_about_its_size() {
    let cuts = Cuts { object: 0, size: 2 * LARGE + 1, sizes: &[LARGE, MEDIUM, SMALL] };
    let lens = |range| Vec::from_iter(cuts.covering(range).map(Piece::len));
    assert_eq!(lens(1..u64::MAX), [LARGE, LARGE, 1]);
    assert_eq!(lens(1..MEDIUM + 1), [MEDIUM, MEDIUM]);
    assert_eq!(lens(SMALL - 1..SMALL + 1), [SMALL, SMALL]);
    assert_eq!(lens(7..7), [0; 0]);
}
