//! An audio file of any format, which its content decides.

use super::flac::{self, Flac};
use super::mp3::Mp3;
use super::sink::{Format, Sink};
use super::vorbis::Vorbis;
use super::wav::{self, Content, Wav};
use super::{ogg, tags, unsupported};

/// Formats that are known only to be named: where their signature lies, and what it is.
const OTHERS: [(usize, &[u8], &str); 12] = [
    (4, b"ftyp", "MP4 (AAC or ALAC)"),
    (0, b"\x1a\x45\xdf\xa3", "WebM or Matroska"),
    (8, b"AIF", "AIFF"),
    (0, b"NIST_1A", "NIST SPHERE"),
    (0, b".snd", "Sun AU"),
    (0, b"caff", "CAF"),
    (0, b"riff", "Wave64"),
    (0, b"#!AMR", "AMR"),
    (0, b"\x30\x26\xb2\x75", "WMA"),
    (0, b"wvpk", "WavPack"),
    (0, b"MAC ", "Monkey's Audio"),
    (0, b"version https://git-lfs", "a Git LFS pointer in place of the audio"),
];

pub enum Track<'a> {
    Wav(Wav<'a>),
    Flac(Flac<'a>),
    Mp3(Mp3<'a>),
    Vorbis(Vorbis<'a>),
}

impl<'a> Track<'a> {
    /// `unwrapped` is room for a stream that has to be taken out of its container.
    pub fn open(
        file: &'a [u8],
        unwrapped: &'a mut Vec<u8>,
        scratch: &mut flac::Scratch,
    ) -> Result<Track<'a>, String> {
        if file.is_empty() {
            return Err("the file is empty".into());
        }
        let mut file = tags::after_id3(file);
        let has = |at: usize, text: &[u8]| file.get(at..at + text.len()) == Some(text);
        if has(0, b"fLaC") {
            return Flac::open(file, scratch).map(Track::Flac);
        } else if has(0, b"OggS") {
            let pages = ogg::pages(file)?;
            if pages[0].body.starts_with(ogg::VORBIS) {
                return Vorbis::open(pages).map(Track::Vorbis);
            }
            *unwrapped = ogg::flac(&pages)?;
            return Flac::open(unwrapped, scratch).map(Track::Flac);
        } else if let Some((_, _, name)) = OTHERS.iter().find(|(at, text, _)| has(*at, text)) {
            return Err(unsupported(name));
        } else if has(8, b"WAVE")
            && [b"RIFF", b"RIFX", b"RF64", b"BW64"].iter().any(|&is| has(0, is))
        {
            match wav::open(file)? {
                Content::Samples(wav) => return Ok(Track::Wav(wav)),
                Content::Mp3(frames) => file = frames,
            }
        }
        Mp3::open(file).ok_or("it is not a WAV, FLAC, MP3 or Ogg file")?.map(Track::Mp3)
    }

    pub fn format(&self) -> Format {
        match self {
            Track::Wav(wav) => wav.format,
            Track::Flac(flac) => flac.format,
            Track::Mp3(mp3) => mp3.format,
            Track::Vorbis(vorbis) => vorbis.format,
        }
    }

    /// Fills all of `sink`, whose span lies within the track.
    pub fn read(self, scratch: &mut flac::Scratch, sink: &mut Sink<'_>) -> Result<(), String> {
        match self {
            Track::Wav(wav) => wav.read(sink),
            Track::Flac(flac) => flac.read(scratch, sink)?,
            Track::Mp3(mp3) => mp3.read(sink)?,
            Track::Vorbis(mut vorbis) => vorbis.read(sink)?,
        }
        Ok(())
    }
}
