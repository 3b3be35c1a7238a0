//! MP3. The frames are found here, which gives the exact length and the way to any sample without
//! decoding, and shows a gap that a player would step over.

use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoderOptions};
use symphonia::default::codecs::MpaDecoder;

use super::packet;
use super::sink::{Format, Sink};
use super::{tags, unsupported};

/// The samples by which every decoder's output lags.
const LAG: u64 = 529;

/// How far before its own frame a frame's data may start, and the most that a frame's other parts take.
const RESERVOIR: usize = 511;
const OVERHEAD: usize = 38;

/// So many frames in a row are taken to be no accident.
const RUN: usize = 4;

/// The most bytes that may come before the first frame, apart from tags.
const MAX_JUNK: usize = 16 << 10;

/// In kbit/s, for MPEG-1 and for the later versions.
const BITRATES: [[usize; 14]; 2] = [
    [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
    [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
];

#[derive(Clone, Copy)]
struct Header {
    /// Its `len` is that of the frame.
    format: Format,
    size: usize,
}

impl Header {
    fn read(bytes: &[u8]) -> Option<Header> {
        let word = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
        // The sync bits, and layer III.
        if word & 0xffe6_0000 != 0xffe2_0000 {
            return None;
        }
        let halvings = [Some(2), None, Some(1), Some(0)][word >> 19 & 3]?;
        let rate: usize = [44_100, 48_000, 32_000].get(word >> 10 & 3)? >> halvings;
        let bitrate = BITRATES[halvings.min(1)].get((word >> 12 & 15).checked_sub(1)?)?;
        let (len, channels) = (1152 >> halvings.min(1), if word >> 6 & 3 == 3 { 1 } else { 2 });
        let format = Format { rate: rate as u32, channels, len: len as u64 };
        Some(Header { format, size: len * 125 * bitrate / rate + (word >> 9 & 1) })
    }

    /// The header that starts `bytes`, if it leads through a run of frames or to the very end.
    fn of_run(bytes: &[u8]) -> Option<Header> {
        let (first, mut rest) = (Header::read(bytes)?, bytes);
        for _ in 0..RUN {
            rest =
                rest.get(Header::read(rest).filter(|next| next.format == first.format)?.size..)?;
            if tags::is_end(rest) {
                break;
            }
        }
        Some(first)
    }
}

/// Where the first run of frames starts, within `reach` bytes.
fn find_run(bytes: &[u8], reach: usize) -> Option<(usize, Header)> {
    let mut starts = memchr::memchr_iter(0xff, &bytes[..reach.min(bytes.len())]);
    starts.find_map(|at| Some((at, Header::of_run(&bytes[at..])?)))
}

/// What an encoder tells in a first frame that holds no sound.
#[derive(Default)]
struct Note {
    frames: Option<u32>,
    bytes: Option<u32>,
    /// The samples at the start and at the end that the encoder did not get.
    skipped: (u64, u64),
}

impl Note {
    fn read(frame: &[u8], format: Format) -> Option<Note> {
        let side = match (format.len, format.channels) {
            (1152, 2) => 32,
            (576, 1) => 9,
            _ => 17,
        };
        if frame.get(36..40) == Some(b"VBRI") {
            return Some(Note::default());
        }
        let note = frame.get(4 + side..)?;
        let note = note.strip_prefix(b"Xing").or(note.strip_prefix(b"Info"))?;
        let (flags, mut rest) = note.split_first_chunk::<4>()?;
        let [frames, bytes, ..] = [(1, 4), (2, 4), (4, 100), (8, 4)].map(|(flag, len)| {
            let part = rest.split_off(..if flags[3] & flag == 0 { 0 } else { len })?;
            part.first_chunk().map(|word| u32::from_be_bytes(*word))
        });
        // LAME's part, which starts with the encoder's name.
        let gaps = rest.get(21..24).filter(|_| rest[0] != 0).unwrap_or_default();
        let gaps = gaps.iter().fold(0, |gaps, &byte| gaps << 8 | u64::from(byte));
        Some(Note {
            frames,
            bytes,
            skipped: (LAG + (gaps >> 12), (gaps & 0xfff).saturating_sub(LAG)),
        })
    }
}

pub struct Mp3<'a> {
    pub format: Format,
    frames: Vec<&'a [u8]>,
    frame_len: u64,
    /// The decoded samples that come before the first real one.
    skipped: u64,
}

impl<'a> Mp3<'a> {
    /// `None` if `file` is no MPEG audio at all.
    pub fn open(file: &'a [u8]) -> Option<Result<Mp3<'a>, String>> {
        let Some((start, first)) = find_run(file, MAX_JUNK) else {
            let why = match *file {
                [0xff, next, ..] if next & 0xf6 == 0xf0 => unsupported("AAC"),
                [0xff, next, ..] if next & 0xe4 == 0xe4 && next < 0xfe => unsupported("MP2"),
                [0xff, next, 0..16, ..] if next & 0xe6 == 0xe2 => unsupported("free-format MP3"),
                _ => Header::read(file).map(|_| "the MP3 file is truncated or damaged".into())?,
            };
            return Some(Err(why));
        };
        // After a sound first header, what comes before the run is damage and no junk.
        let (start, first) = Header::read(file).map_or((start, first), |own| (0, own));
        Some(Mp3::list(&file[start..], first.format))
    }

    fn list(file: &'a [u8], each: Format) -> Result<Mp3<'a>, String> {
        let (mut frames, mut rest) = (Vec::new(), file);
        while let Some(header) = Header::read(rest).filter(|header| header.format == each) {
            let Some(frame) = rest.split_off(..header.size) else { break };
            frames.push(frame);
            rest = tags::after_id3(
                rest.get(128..).filter(|_| rest.starts_with(b"TAG")).unwrap_or(rest),
            );
        }
        if let Some((_, next)) = find_run(rest, rest.len()) {
            let what =
                if next.format == each { "is damaged" } else { "changes its rate or channels" };
            return Err(format!("the MP3 file {what} after frame {}", frames.len()));
        }
        let note = frames.first().and_then(|first| Note::read(first, each));
        frames.drain(..usize::from(note.is_some()));
        let Note { frames: declared, bytes, skipped } = note.unwrap_or_default();
        // Some encoders count the note's frame too, so the size has the last word.
        let is_whole = bytes.is_some_and(|bytes| bytes as usize <= file.len() - rest.len());
        if let Some(declared) = declared.filter(|&count| count as usize > frames.len() && !is_whole)
        {
            let found = frames.len();
            return Err(format!(
                "the MP3 file is truncated or damaged after frame {found} of {declared}"
            ));
        }
        let len = (frames.len() as u64 * each.len).saturating_sub(skipped.0 + skipped.1);
        Ok(Mp3 { format: Format { len, ..each }, frames, frame_len: each.len, skipped: skipped.0 })
    }

    pub fn read(&self, sink: &mut Sink<'_>) -> Result<(), String> {
        // The filters reach two frames back, and those frames' data further still.
        let mut first =
            ((sink.span.start + self.skipped) / self.frame_len).saturating_sub(2) as usize;
        let end = ((sink.span.end + self.skipped).div_ceil(self.frame_len) as usize)
            .min(self.frames.len());
        first = first.min(end);
        let mut reservoir = 0;
        while first > 0 && reservoir < RESERVOIR {
            first -= 1;
            reservoir += self.frames[first].len().saturating_sub(OVERHEAD);
        }
        let mut parameters = AudioCodecParameters::new();
        let options = AudioDecoderOptions::default();
        let decoder = MpaDecoder::try_new(parameters.for_codec(CODEC_ID_MP3), &options);
        let mut decoder = decoder.map_err(|error| error.to_string())?;
        for (frame, at) in self.frames[first..end].iter().zip(first as u64..) {
            let block = packet::decode(&mut decoder, frame)
                .map_err(|why| format!("the MP3 file is damaged in frame {at} ({why})"))?;
            let start = (at * self.frame_len) as i64 - self.skipped as i64;
            packet::planes(block)
                .enumerate()
                .for_each(|(at, plane)| sink.put(at, start, plane, |x| x));
        }
        Ok(())
    }
}
