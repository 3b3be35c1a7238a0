//! The Ogg container, after RFC 3533. A page that is missing or damaged is an error, where a player
//! would go on with the next.

use std::borrow::Cow;

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use super::unsupported;

const CONTINUES: u8 = 1;
const BEGINS: u8 = 2;
const ENDS: u8 = 4;

const HEADER: usize = 27;

/// How the first packet of a stream starts.
pub const VORBIS: &[u8] = b"\x01vorbis";
pub const FLAC: &[u8] = b"\x7fFLAC";
const OTHERS: [(&[u8], &str); 3] =
    [(b"OpusHead", "Opus"), (b"Speex", "Speex"), (b"\x80theora", "Theora video")];

#[derive(Clone, Copy)]
pub struct Page<'a> {
    header: &'a [u8; HEADER],
    /// The sizes of the pieces of `body`. One under 255 ends a packet.
    lacing: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Page<'a> {
    /// Takes the page that `bytes` start with.
    fn take(bytes: &mut &'a [u8]) -> Option<Page<'a>> {
        let (header, rest) = bytes.split_first_chunk().filter(|_| bytes.starts_with(b"OggS\0"))?;
        let (lacing, rest) = rest.split_at_checked(usize::from(header[HEADER - 1]))?;
        let (body, rest) = rest.split_at_checked(lacing.iter().copied().map(usize::from).sum())?;
        *bytes = rest;
        Some(Page { header, lacing, body })
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|byte| self.header[at + byte]))
    }

    fn has(&self, flag: u8) -> bool {
        self.header[5] & flag != 0
    }

    pub fn is_last(&self) -> bool {
        self.has(ENDS)
    }

    /// The sample after the last packet that ends here, if one does.
    pub fn granule(&self) -> Option<i64> {
        let granule = i64::from(self.word(10)) << 32 | i64::from(self.word(6));
        (granule >= 0 && self.lacing.iter().any(|&size| size < 255)).then_some(granule)
    }

    fn serial(&self) -> u32 {
        self.word(14)
    }

    fn number(&self) -> u32 {
        self.word(18)
    }

    pub fn check(&self) -> Result<(), String> {
        let mut crc = Crc32::new(0);
        let parts = [&self.header[..22], &[0; 4], &self.header[26..], self.lacing, self.body];
        parts.iter().for_each(|part| crc.process_buf_bytes(part));
        if crc.crc() == self.word(22) { Ok(()) } else { Err(self.damaged()) }
    }

    pub fn damaged(&self) -> String {
        format!("the Ogg file is damaged in page {}", self.number())
    }
}

/// All the pages of the file's first Vorbis or FLAC stream. Their checksums are left to check.
pub fn pages(mut file: &[u8]) -> Result<Vec<Page<'_>>, String> {
    let (mut pages, mut other, mut is_past_starts) = (Vec::<Page<'_>>::new(), None, false);
    while let Some(page) = Page::take(&mut file) {
        if page.has(BEGINS) {
            page.check()?;
            if is_past_starts && !pages.is_empty() {
                return Err(unsupported("Ogg with several streams in a chain"));
            } else if pages.is_empty() && [VORBIS, FLAC].iter().any(|is| page.body.starts_with(is))
            {
                pages.push(page);
            }
            let known = OTHERS.iter().find(|(start, _)| page.body.starts_with(start));
            other = known.map(|(_, name)| *name).or(other).or(Some("Ogg with an unknown codec"));
            continue;
        }
        is_past_starts = true;
        if let Some(last) = pages.last().filter(|last| last.serial() == page.serial()) {
            if last.is_last() || page.number() != last.number().wrapping_add(1) {
                return Err(format!("the Ogg file is damaged after page {}", last.number()));
            }
            pages.push(page);
        }
    }
    match (pages.last(), other) {
        (Some(last), _) if last.is_last() && memchr::memmem::find(file, b"OggS").is_none() => {
            Ok(pages)
        }
        (Some(last), _) => {
            Err(format!("the Ogg file is truncated or damaged after page {}", last.number()))
        }
        (None, Some(codec)) => Err(unsupported(codec)),
        (None, None) => Err("the Ogg file is truncated or damaged in its first page".into()),
    }
}

pub struct Packet<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// The position of the page in which it ends, and whether it is the last to end there.
    pub page: usize,
    pub ends_page: bool,
}

/// The way through a stream's packets.
pub struct Packets<'a> {
    pub pages: Vec<Page<'a>>,
    next_page: usize,
    /// What is left of the page before it.
    lacing: &'a [u8],
    body: &'a [u8],
}

impl<'a> Packets<'a> {
    pub fn new(pages: Vec<Page<'a>>) -> Packets<'a> {
        Packets { pages, next_page: 0, lacing: &[], body: &[] }
    }

    /// Goes to the first packet that starts in the page at `position`, or later.
    pub fn seek(&mut self, position: usize) -> Result<(), String> {
        (self.next_page, self.lacing) = (position, &[]);
        if self.pages[position].has(CONTINUES) {
            self.take(true)?;
        }
        Ok(())
    }

    pub fn next(&mut self) -> Result<Option<Packet<'a>>, String> {
        self.take(false)
    }

    fn take(&mut self, mut is_begun: bool) -> Result<Option<Packet<'a>>, String> {
        let mut bytes = Cow::Borrowed(&[][..]);
        loop {
            while self.lacing.is_empty() {
                let Some(page) = self.pages.get(self.next_page) else { return Ok(None) };
                page.check()?;
                if page.has(CONTINUES) != is_begun && !page.lacing.is_empty() {
                    return Err(page.damaged());
                }
                (self.next_page, self.lacing, self.body) =
                    (self.next_page + 1, page.lacing, page.body);
            }
            let end = self.lacing.iter().position(|&size| size < 255);
            let (sizes, lacing) =
                self.lacing.split_at(end.map_or(self.lacing.len(), |end| end + 1));
            let (part, body) = self.body.split_at(sizes.iter().copied().map(usize::from).sum());
            (self.lacing, self.body, is_begun) = (lacing, body, true);
            if bytes.is_empty() {
                bytes = Cow::Borrowed(part);
            } else {
                bytes.to_mut().extend_from_slice(part);
            }
            if end.is_some() {
                let ends_page = lacing.iter().all(|&size| size == 255);
                return Ok(Some(Packet { bytes, page: self.next_page - 1, ends_page }));
            }
        }
    }
}

/// The FLAC file that `pages` hold.
pub fn flac(pages: &[Page<'_>]) -> Result<Vec<u8>, String> {
    let mut file = Vec::new();
    for page in pages {
        page.check()?;
        file.extend_from_slice(page.body);
    }
    // The mapping's name, its version and a count of packets.
    file.drain(..file.len().min(FLAC.len() + 4));
    Ok(file)
}
