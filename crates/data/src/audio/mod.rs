//! Audio: decoding, resampling and mel spectrograms.

mod flac;
pub mod mel;
mod mp3;
mod ogg;
mod packet;
mod resample;
mod sink;
mod tags;
mod track;
mod vorbis;
mod vorbis_setup;
mod wav;

use std::ops::{Range, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::resample::Resamplers;
use self::sink::{Format, Sink};
use self::track::Track;
use crate::buffer::Buffer;

pub const RATES: RangeInclusive<u32> = 1000..=768_000;
const CHANNELS: RangeInclusive<usize> = 1..=256;

/// The default limit, over all channels: 104 minutes of mono at 16 kHz, in 400 MB.
pub const MAX_SAMPLES: u64 = 100_000_000;

fn unsupported(what: &str) -> String {
    format!("it is {what}, which is not supported; WAV, FLAC, MP3 and Ogg Vorbis are")
}

#[derive(Clone, Copy)]
pub struct Options {
    /// `None` keeps the file's.
    pub rate: Option<u32>,
    pub mono: bool,
    pub max_samples: u64,
}

/// A part of a file, in seconds. Neither is negative or NaN.
#[derive(Clone, Copy)]
pub struct Span {
    pub offset: f64,
    pub duration: f64,
}

impl Span {
    /// Its samples among `len` at `rate`.
    fn samples(self, rate: u32, len: u64) -> Result<Range<u64>, String> {
        let [start, count] =
            [self.offset, self.duration].map(|s| (s * f64::from(rate)).round() as u64);
        if start >= len.max(1) {
            let end = len as f64 / f64::from(rate);
            return Err(format!("offset is {} s, but the audio ends at {end} s", self.offset));
        }
        Ok(start..start + count.min(len - start))
    }
}

/// It keeps memory and filters from file to file, but nothing that a result depends on.
#[derive(Default)]
pub struct Decoder {
    flac: flac::Scratch,
    resamplers: Resamplers,
    /// The samples at the file's own rate.
    original: Buffer,
}

impl Decoder {
    /// Decodes `span` of `file` into what `room` gives for a shape, and returns the sample rate.
    pub fn decode<'a>(
        &mut self,
        file: &[u8],
        options: Options,
        span: Span,
        room: impl FnOnce(&[usize]) -> Result<&'a mut [f32], String>,
    ) -> Result<u32, String> {
        catch_unwind(AssertUnwindSafe(|| self.try_decode(file, options, span, room)))
            .unwrap_or_else(|_| Err("the decoder gave up on damaged data".into()))
    }

    fn try_decode<'a>(
        &mut self,
        file: &[u8],
        Options { rate, mono, max_samples }: Options,
        span: Span,
        room: impl FnOnce(&[usize]) -> Result<&'a mut [f32], String>,
    ) -> Result<u32, String> {
        let mut unwrapped = Vec::new();
        let track = Track::open(file, &mut unwrapped, &mut self.flac)?;
        let Format { rate: own_rate, channels, len } = track.format();
        if !RATES.contains(&own_rate) {
            let (min, max) = RATES.into_inner();
            return Err(format!(
                "it claims a rate of {own_rate} Hz; the limits are {min} and {max}"
            ));
        } else if !CHANNELS.contains(&channels) {
            let (min, max) = CHANNELS.into_inner();
            return Err(format!("it claims {channels} channels; the limits are {min} and {max}"));
        } else if len >> 48 != 0 {
            return Err(format!("it claims {len} samples, far more than max_samples can allow"));
        }
        let (rate, kept) = (rate.unwrap_or(own_rate), if mono { 1 } else { channels });
        let span = span.samples(rate, resample::scaled(len, own_rate, rate))?;
        let count = span.end - span.start;
        let read = resample::scaled(count, rate, own_rate).saturating_mul(channels as u64);
        let most = read.max(count.saturating_mul(kept as u64));
        if most > max_samples {
            return Err(format!(
                "{:.0} s of it are {most} samples, and the limit is {max_samples}; take a part with \
                 offset and duration, or raise max_samples",
                count as f64 / f64::from(rate)
            ));
        }
        let out = room(&[count as usize, channels][..if mono { 1 } else { 2 }])?;
        if rate == own_rate {
            track.read(&mut self.flac, &mut Sink { span, channels, mixes: mono, out })?;
            return Ok(rate);
        }
        let resampler = self.resamplers.get(own_rate, rate)?;
        let needed = resampler.needs(&span, len);
        let original = self.original.room((needed.end - needed.start) as usize * kept);
        track.read(
            &mut self.flac,
            &mut Sink { span: needed, channels, mixes: mono, out: original },
        )?;
        resampler.run(original, &mut Sink { span, channels: kept, mixes: false, out })?;
        Ok(rate)
    }

    pub fn trim(&mut self) {
        self.original.trim();
    }
}
