//! What may lie around a file's content: gzip or zstd, and for text, UTF-16. The first bytes decide.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::GzDecoder;
use ringfeed_protocol::human_size;
use ringfeed_protocol::spec::{SpecError, Table};
use serde::{Deserialize, Serialize};

use super::disk;

const BUFFER: usize = 128 << 10;

/// Any compressed data may expand to this much, whatever its ratio.
const FREE_BYTES: u64 = 64 << 20;

const DEFAULT_RATIO: u64 = 200;

/// What a line adds to the index, which is in memory. For short lines that is more than their text.
const LINE_BYTES: u64 = 8;

/// The widest window that `zstd --long=31` writes, as some public corpora have it.
const ZSTD_WINDOW_LOG: u32 = 31;

const UNREAD: &[(&[u8], &str)] = &[
    (b"\xfd7zXZ\0", "it is compressed with xz; unpack it, or use gzip or zstd"),
    (b"\x04\x22\x4d\x18", "it is compressed with lz4; unpack it, or use gzip or zstd"),
    (b"PK\x03\x04", "it is a zip archive, or a spreadsheet such as .xlsx; unpack or export it"),
    (b"\xff\xfe\0\0", "it is UTF-32; save it as UTF-8"),
    (b"\0\0\xfe\xff", "it is UTF-32; save it as UTF-8"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrapping {
    pub is_compressed: bool,
    pub is_utf16: bool,
}

impl Wrapping {
    /// Whether offsets in the content are offsets in the file.
    pub fn is_plain(self) -> bool {
        self == Wrapping::default()
    }
}

/// How far compressed data may expand.
#[derive(Clone, Copy, Debug)]
pub struct Expansion {
    ratio: u64,
    most: u64,
}

impl Expansion {
    pub const KEY: &str = "max_expansion";

    pub fn of(source: &Table) -> Result<Expansion, SpecError> {
        let ratio = source.or(Expansion::KEY, DEFAULT_RATIO, |it| it.int(1..=u64::MAX))?;
        let most = disk::limit().map_err(|why| source.key.error(why))?;
        Ok(Expansion { ratio, most: most.max(FREE_BYTES) })
    }

    /// Whether `packed` bytes may become `unpacked` ones, in one block.
    pub fn admit(self, packed: u64, unpacked: u64) -> Result<(), String> {
        let Expansion { ratio, most } = self;
        if unpacked > packed.saturating_mul(ratio).saturating_add(FREE_BYTES) {
            Err(format!(
                "it expands to more than {ratio} times its size, which is the limit; raise \
                 source.{} if that is as it should be",
                Expansion::KEY
            ))
        } else if unpacked > most {
            Err(format!(
                "it expands to more than {}, which is the limit; split it, unpack it, or raise {} \
                 in the daemon's environment",
                human_size(most),
                disk::LIMIT_VARIABLE
            ))
        } else {
            Ok(())
        }
    }
}

/// The content of the file that `raw` reads from its start.
pub fn unwrap<'a>(
    raw: impl Read + 'a,
    is_text: bool,
    expansion: Expansion,
) -> io::Result<(Wrapping, Box<dyn BufRead + 'a>)> {
    let packed = Rc::new(Cell::new(0));
    let counted = Counted(raw, {
        let packed = Rc::clone(&packed);
        move |count| packed.set(packed.get() + count)
    });
    let mut raw = BufReader::with_capacity(BUFFER, counted);
    let limited = |inner| Limited { inner, packed, unpacked: 0, expansion, is_text };
    let (is_compressed, mut content): (_, Box<dyn BufRead>) = match raw.fill_buf()? {
        [0x1f, 0x8b, 0x08, ..] => {
            (true, buffered(limited(Box::new(Gzip(Some(GzDecoder::new(raw)))))))
        }
        // The second is a skippable frame, with which `pzstd` starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(raw)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            (true, buffered(limited(Box::new(decoder))))
        }
        _ => (false, Box::new(raw)),
    };
    let lead = content.fill_buf()?;
    if let Some((_, why)) = UNREAD.iter().find(|(magic, _)| lead.starts_with(magic)) {
        return Err(io::Error::other(*why));
    }
    if lead.starts_with(b"BZh") && lead.get(4..10) == Some(b"1AY&SY") {
        return Err(io::Error::other(
            "it is compressed with bzip2; unpack it, or use gzip or zstd",
        ));
    }
    let is_utf16 = is_text && matches!(lead, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    if is_utf16 {
        content = buffered(DecodeReaderBytes::new(content));
    }
    Ok((Wrapping { is_compressed, is_utf16 }, content))
}

fn buffered<'a>(inner: impl Read + 'a) -> Box<dyn BufRead + 'a> {
    Box::new(BufReader::with_capacity(BUFFER, inner))
}

/// gzip's members, end to end. Unlike `MultiGzDecoder`, it passes over the zeros with which BSD's tar
/// pads what it writes to a pipe.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            let goes_on = skip_zeros(member.get_mut())?;
            self.0 = self.0.take().filter(|_| goes_on).map(|it| GzDecoder::new(it.into_inner()));
        }
        Ok(0)
    }
}

/// Tells whether anything follows them.
fn skip_zeros(raw: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let ahead = raw.fill_buf()?;
        match ahead.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!ahead.is_empty()),
            zeros => raw.consume(zeros),
        }
    }
}

/// Tells how many bytes each read gave.
pub struct Counted<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(u64)> Read for Counted<R, F> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).inspect(|&count| self.1(count as u64))
    }
}

/// A decoder that is stopped as soon as what it has read so far expands too much.
struct Limited<'a> {
    inner: Box<dyn Read + 'a>,
    packed: Rc<Cell<u64>>,
    unpacked: u64,
    expansion: Expansion,
    is_text: bool,
}

impl Read for Limited<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let damaged = |why| io::Error::other(format!("it is damaged or cut short ({why})"));
        let count = self.inner.read(out).map_err(damaged)?;
        let ends = |byte| memchr::memchr_iter(byte, &out[..count]).count() as u64;
        let lines = if self.is_text { ends(b'\n').max(ends(b'\r')) } else { 0 };
        self.unpacked += count as u64 + lines * LINE_BYTES;
        self.expansion.admit(self.packed.get(), self.unpacked).map_err(io::Error::other)?;
        Ok(count)
    }
}
