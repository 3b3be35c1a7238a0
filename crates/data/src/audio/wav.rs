//! WAV, with its forms RIFX (big-endian) and RF64 (over 4 GiB).

use super::sink::{Format, Sink};

/// The values that are converted at a time where channels are mixed.
const TILE: usize = 4096;

const EXTENSIBLE: u16 = 0xfffe;

/// Fills its second argument from as many samples.
type Convert = fn(&[u8], &mut [f32]);

pub struct Wav<'a> {
    pub format: Format,
    data: &'a [u8],
    /// The bytes in a sample of one channel.
    width: usize,
    convert: Convert,
}

pub enum Content<'a> {
    Samples(Wav<'a>),
    Mp3(&'a [u8]),
}

fn number(bytes: &[u8], is_big: bool) -> u64 {
    let push = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
    if is_big { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
}

/// `file` starts with the twelve bytes that name the format.
pub fn open(file: &[u8]) -> Result<Content<'_>, String> {
    let is_big = file.starts_with(b"RIFX");
    let (header, data) = chunks(file, is_big)?;
    if header.len() < 16 {
        return Err("the WAV file is damaged: its format chunk is too short".into());
    }
    let field = |at: usize, len: usize| number(&header[at..at + len], is_big);
    let (channels, rate, bits) = (field(2, 2) as usize, field(4, 4) as u32, field(14, 2) as usize);
    let codec = match field(0, 2) as u16 {
        EXTENSIBLE if header.len() >= 40 => field(24, 4) as u16,
        codec => codec,
    };
    // Some writers keep 24 bits in four bytes, which only the size of a block shows.
    let width = match (bits, field(12, 2) as usize) {
        (24, block) if block == 4 * channels => {
            return Err("WAV with 24 bits in four bytes needs an extensible header".into());
        }
        _ => bits.div_ceil(8),
    };
    let convert = if is_big { converter::<true> } else { converter::<false> }(codec, width);
    let Some(convert) = convert else {
        let name = match codec {
            0x55 => return Ok(Content::Mp3(data)),
            1 | 3 | 6 | 7 => format!("samples of {bits} bits"),
            2 => "Microsoft ADPCM".into(),
            0x11 => "IMA ADPCM".into(),
            0x31 => "GSM 6.10".into(),
            0x38 => "NMS ADPCM".into(),
            0x40 => "G.721 ADPCM".into(),
            _ => format!("the codec {codec:#06x}"),
        };
        return Err(super::unsupported(&format!("WAV with {name}")));
    };
    let len = data.len().checked_div(width * channels).unwrap_or(0) as u64;
    Ok(Content::Samples(Wav { format: Format { rate, channels, len }, data, width, convert }))
}

/// The format chunk, and as much of the data chunk as is there.
fn chunks(file: &[u8], is_big: bool) -> Result<(&[u8], &[u8]), String> {
    let (mut header, mut data, mut long_size) = (None, None, None);
    let mut rest = &file[12..];
    while let Some((head, body)) = rest.split_first_chunk::<8>() {
        let (name, mut size) = (&head[..4], number(&head[4..], is_big));
        if name == b"data" {
            // A writer that cannot seek leaves the largest size, or 0.
            if size == u64::from(u32::MAX) {
                size = long_size.unwrap_or(u64::MAX);
            }
            if size == 0 && !is_chunk(body, is_big) {
                size = u64::MAX;
            }
        }
        let (body, after) = body.split_at(size.min(body.len() as u64) as usize);
        match name {
            b"fmt " => header = Some(body),
            b"data" => data = Some(body),
            b"ds64" => long_size = body.get(8..16).map(|size| number(size, false)),
            _ => {}
        }
        if let Some(both) = header.zip(data) {
            return Ok(both);
        }
        // A byte should follow an odd chunk, but not every writer knows.
        let is_padded = size % 2 == 1 && !is_chunk(after, is_big);
        rest = after.get(usize::from(is_padded)..).unwrap_or_default();
    }
    let missing = if header.is_none() { "format" } else { "data" };
    Err(format!("the WAV file is truncated or damaged: it has no {missing} chunk"))
}

fn is_chunk(bytes: &[u8], is_big: bool) -> bool {
    let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || b" _".contains(byte);
    bytes.len() >= 8
        && bytes[..4].iter().all(is_letter)
        && number(&bytes[4..8], is_big) <= bytes.len() as u64 - 8
}

fn converter<const IS_BIG: bool>(codec: u16, width: usize) -> Option<Convert> {
    /// `to` gets a sample's bytes, the least significant first.
    #[inline(always)]
    fn each<const N: usize>(is_big: bool, from: &[u8], out: &mut [f32], to: fn([u8; N]) -> f32) {
        for (out, &(mut bytes)) in out.iter_mut().zip(from.as_chunks::<N>().0) {
            if is_big {
                bytes.reverse();
            }
            *out = to(bytes);
        }
    }
    fn scaled(bytes: [u8; 4]) -> f32 {
        i32::from_le_bytes(bytes) as f32 / (1u32 << 31) as f32
    }
    Some(match (codec, width) {
        (1, 1) => |from, out| each(IS_BIG, from, out, |[a]| scaled([0, 0, 0, a ^ 0x80])),
        (1, 2) => |from, out| each(IS_BIG, from, out, |[a, b]| scaled([0, 0, a, b])),
        (1, 3) => |from, out| each(IS_BIG, from, out, |[a, b, c]| scaled([0, a, b, c])),
        (1, 4) => |from, out| each(IS_BIG, from, out, scaled),
        (3, 4) => |from, out| each(IS_BIG, from, out, f32::from_le_bytes),
        (3, 8) => |from, out| each(IS_BIG, from, out, |bytes| f64::from_le_bytes(bytes) as f32),
        (6, 1) => |from, out| each(IS_BIG, from, out, |[code]| a_law(code)),
        (7, 1) => |from, out| each(IS_BIG, from, out, |[code]| mu_law(code)),
        _ => return None,
    })
}

/// After G.711, as is the next.
fn a_law(code: u8) -> f32 {
    let code = i32::from(code ^ 0x55);
    let (segment, step) = (code >> 4 & 7, 16 * (code & 15) + 8);
    let size = if segment == 0 { step } else { (step + 256) << (segment - 1) };
    (if code & 0x80 == 0 { -size } else { size }) as f32 / 32768.0
}

fn mu_law(code: u8) -> f32 {
    let code = i32::from(!code);
    let size = ((8 * (code & 15) + 132) << (code >> 4 & 7)) - 132;
    (if code & 0x80 == 0 { size } else { -size }) as f32 / 32768.0
}

impl Wav<'_> {
    pub fn read(&self, sink: &mut Sink<'_>) {
        let channels = self.format.channels;
        let data = &self.data[sink.span.start as usize * channels * self.width..];
        if channels == 1 || !sink.mixes {
            return (self.convert)(data, sink.out);
        }
        let (mut tile, len) = ([0.0; TILE], TILE / channels);
        for (out, data) in sink.out.chunks_mut(len).zip(data.chunks(len * channels * self.width)) {
            (self.convert)(data, &mut tile[..out.len() * channels]);
            for (out, values) in out.iter_mut().zip(tile.chunks_exact(channels)) {
                *out = values.iter().sum::<f32>() / channels as f32;
            }
        }
    }
}
