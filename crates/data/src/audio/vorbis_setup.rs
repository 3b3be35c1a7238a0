//! Telling from a Vorbis stream's setup header whether symphonia 0.6 would garble it, with no error.
//!
//! It does in three cases, none of which arises for mono or for the usual, coupled stereo:
//! - A channel is in several couplings, which it undoes in the wrong order.
//! - Channels share a residue of type 0 or 1, whose last class word has places to spare. Those are
//!   written over the next channel's classes.
//! - Two channels share a residue of type 2, and neither is the stream's first.

use symphonia::core::io::{BitReaderRtl, ReadBitsRtl};

/// The packet's type and the codec's name.
const SIGNATURE: usize = 7;

struct Header<'a>(BitReaderRtl<'a>);

#[derive(Clone, Copy)]
struct Residue {
    kind: u32,
    begin: u32,
    end: u32,
    partition: u32,
    /// The partitions in a class word.
    per_word: u32,
}

struct Mapping {
    is_coupled_twice: bool,
    /// Each with a bit for each of its channels.
    residues: Vec<(Residue, u32)>,
}

/// `setup` has passed the decoder's checks. `blocks` is the byte with the exponents of the two block
/// sizes, and there are 8 `channels` at most.
pub fn is_decoded_right(setup: &[u8], channels: u32, blocks: u8) -> Option<bool> {
    let header = &mut Header(BitReaderRtl::new(setup.get(SIGNATURE..)?));
    let books = header.list(8, Header::book)?;
    header.list(6, |it| it.take(16))?;
    header.list(6, Header::floor)?;
    let residues = header.list(6, |it| it.residue(&books))?;
    let mappings = header.list(6, |it| it.mapping(channels, &residues))?;
    let modes = header.list(6, |it| {
        let [is_long, _, mapping] = it.several([1, 32, 8])?;
        let len = (1 << (blocks >> (4 * is_long) & 15)) / 2;
        let Mapping { is_coupled_twice, residues } = mappings.get(mapping as usize)?;
        Some(!is_coupled_twice && residues.iter().all(|(it, members)| it.is_right(*members, len)))
    })?;
    Some(!modes.contains(&false))
}

impl Residue {
    fn is_right(self, channels: u32, len: u32) -> bool {
        let partitions = self.end.min(len).saturating_sub(self.begin) / self.partition;
        match (self.kind, channels.count_ones()) {
            (2, 2) => channels & 1 == 1,
            (2, _) | (_, 0..2) => true,
            _ => partitions.is_multiple_of(self.per_word),
        }
    }
}

fn width(largest: u32) -> u32 {
    u32::BITS - largest.leading_zeros()
}

impl Header<'_> {
    fn take(&mut self, bits: u32) -> Option<u32> {
        self.0.read_bits_leq32(bits).ok()
    }

    fn several<const N: usize>(&mut self, bits: [u32; N]) -> Option<[u32; N]> {
        self.each(N as u32, |it, at| it.take(bits[at]))?.try_into().ok()
    }

    fn skip(&mut self, count: u32, bits: u32) -> Option<()> {
        self.0.ignore_bits(count.checked_mul(bits)?).ok()
    }

    fn each<T>(
        &mut self,
        count: u32,
        mut read: impl FnMut(&mut Self, usize) -> Option<T>,
    ) -> Option<Vec<T>> {
        (0..count as usize).map(|at| read(self, at)).collect()
    }

    /// A count less one in so many `bits`, and then the items.
    fn list<T>(&mut self, bits: u32, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let count = self.take(bits)? + 1;
        self.each(count, |it, _| read(it))
    }

    /// Returns its dimensions.
    fn book(&mut self) -> Option<u32> {
        let [_, dimensions, entries, is_ordered] = self.several([24, 16, 24, 1])?;
        if is_ordered == 1 {
            self.take(5)?;
            let mut left = entries;
            while left > 0 {
                left = left.checked_sub(self.take(width(left))?)?;
            }
        } else if self.take(1)? == 1 {
            (0..entries).try_for_each(|_| self.take(1).and_then(|used| self.skip(used, 5)))?;
        } else {
            self.skip(entries, 5)?;
        }
        let fits = |root: &u32| root.checked_pow(dimensions).is_some_and(|all| all <= entries);
        let values = match self.take(4)? {
            0 => return Some(dimensions),
            1 => (1..=entries).take_while(fits).count() as u32,
            _ => entries.checked_mul(dimensions)?,
        };
        let [_, _, bits, _] = self.several([32, 32, 4, 1])?;
        self.skip(values, bits + 1).map(|()| dimensions)
    }

    fn floor(&mut self) -> Option<()> {
        if self.take(16)? == 0 {
            let [.., books] = self.several([8, 16, 16, 6, 8, 4])?;
            return self.skip(books + 1, 8);
        }
        let count = self.take(5)?;
        let partitions = self.each(count, |it, _| it.take(4))?;
        let classes = self.each(partitions.iter().max().map_or(0, |last| last + 1), |it, _| {
            let [points, subclasses] = it.several([3, 2])?;
            it.skip(subclasses.min(1) + (1 << subclasses), 8).map(|()| points + 1)
        })?;
        let [_, bits] = self.several([2, 4])?;
        self.skip(partitions.iter().map(|&class| classes[class as usize]).sum(), bits)
    }

    fn residue(&mut self, books: &[u32]) -> Option<Residue> {
        let [kind, begin, end, partition, classes, book] = self.several([16, 24, 24, 24, 6, 8])?;
        let passes = self.each(classes + 1, |it, _| {
            let [low, has_high] = it.several([3, 1])?;
            Some(low.count_ones() + it.take(5 * has_high)?.count_ones())
        })?;
        self.skip(passes.iter().sum(), 8)?;
        let per_word = *books.get(book as usize)?;
        Some(Residue { kind, begin, end, partition: partition + 1, per_word })
    }

    fn mapping(&mut self, channels: u32, residues: &[Residue]) -> Option<Mapping> {
        let [_, has_submaps] = self.several([16, 1])?;
        let submaps = self.take(4 * has_submaps)? + 1;
        let couplings = if self.take(1)? == 1 { self.take(8)? + 1 } else { 0 };
        let coupled = self.each(2 * couplings, |it, _| it.take(width(channels - 1)))?;
        let distinct = coupled.iter().fold(0u32, |all, channel| all | 1 << channel).count_ones();
        self.take(2)?;
        let owners = self.each(channels, |it, _| it.take(if submaps > 1 { 4 } else { 0 }))?;
        let residues = self.each(submaps, |it, submap| {
            let [_, _, residue] = it.several([8; 3])?;
            let own = owners.iter().zip(0..).filter(|(owner, _)| **owner as usize == submap);
            Some((*residues.get(residue as usize)?, own.map(|(_, at)| 1u32 << at).sum()))
        })?;
        Some(Mapping { is_coupled_twice: distinct < 2 * couplings, residues })
    }
}
