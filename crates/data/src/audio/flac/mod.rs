//! FLAC, after RFC 9639.
//!
//! Each frame that is read must have the right checksums and the next number, so no sample is lost
//! or changed unnoticed.

mod bits;
mod crc;
mod frame;
mod predict;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::bits::Bits;
use self::frame::{Coupling, Header, Info};
use self::predict::{LANES, Lane};
use super::sink::{Format, Sink};
use super::tags;
use crate::simd::Simd;

/// A search gives up after so many sound headers with no sound frame behind them.
const MAX_FALSE_STARTS: usize = 16;

/// A seek ends within so many bytes of its goal.
const NEAR: usize = 8 << 10;

/// Memory that is reused from file to file.
#[derive(Default)]
pub struct Scratch {
    simd: Simd,
    lanes: [Lane; LANES],
}

pub struct Flac<'a> {
    pub format: Format,
    info: Info,
    /// From the first frame to the end of the file.
    frames: &'a [u8],
    /// The number in the first frame, and the samples that one more stands for.
    numbering: (u64, u64),
}

/// Where a sound frame lies.
struct Place {
    bytes: Range<usize>,
    samples: Range<u64>,
}

impl<'a> Flac<'a> {
    /// `file` starts with the signature.
    pub fn open(file: &'a [u8], scratch: &mut Scratch) -> Result<Flac<'a>, String> {
        let (mut frames, mut is_last) = (file.get(4..).unwrap_or_default(), false);
        if !matches!(frames, [0 | 0x80, 0, 0, 34, ..]) {
            return Err("the FLAC file is truncated or damaged: it has no stream header".into());
        }
        let mut bits = Bits::new(frames, 8 * 14);
        let [rate, channels, depth, high, low] = [20, 3, 5, 4, 32].map(|count| bits.take(count));
        while !is_last {
            let mut block = Bits::new(frames, 0);
            let [last, _, size] = [1, 7, 24].map(|count| block.take(count) as usize);
            frames = frames.get(4 + size..).ok_or("the FLAC file is truncated in its metadata")?;
            is_last = last == 1;
        }
        let info = Info { rate, channels: channels as usize + 1, bits: depth + 1 };
        if info.bits > 24 {
            return Err(format!("FLAC of {} bits is not supported; the limit is 24", info.bits));
        }
        let numbering = Header::read(frames, info).map_or((0, 1), |first| {
            (first.number, if first.counts_samples { 1 } else { first.len as u64 })
        });
        let len = u64::from(high) << 32 | u64::from(low);
        let format = Format { rate, channels: info.channels, len };
        let mut flac = Flac { format, info, frames, numbering };
        // An encoder that writes to a pipe cannot go back to give the length.
        if len == 0 && !tags::is_end(frames) {
            let last = flac.last(scratch).filter(|last| tags::is_end(&frames[last.bytes.end..]));
            flac.format.len =
                last.ok_or("the FLAC file is truncated in its last frame")?.samples.end;
        }
        Ok(flac)
    }

    pub fn read(&self, scratch: &mut Scratch, sink: &mut Sink<'_>) -> Result<(), String> {
        let (at, first) = self.seek(scratch, sink.span.start);
        let (mut at, mut end) = scratch.simd.run(
            #[inline(always)]
            || self.decode(scratch, at, first, sink),
        )?;
        if end < self.format.len {
            // A span must not hide that the file was cut short.
            (at, end) =
                self.last(scratch).map_or((0, 0), |last| (last.bytes.end, last.samples.end));
        }
        let (rest, len) = (&self.frames[at..], self.format.len);
        if end < len {
            Err(format!("the FLAC file is truncated or damaged after sample {end} of {len}"))
        } else if end > len || self.header(at).is_some() || rest.starts_with(b"fLaC") {
            Err(format!("the FLAC file holds more than the {len} samples that it declares"))
        } else {
            Ok(())
        }
    }

    /// Decodes from the frame at the byte `at` and the sample `next` to the end of the sink's span.
    /// Returns the byte and the sample after the last frame.
    #[inline(always)]
    fn decode(
        &self,
        Scratch { simd, lanes }: &mut Scratch,
        mut at: usize,
        mut next: u64,
        sink: &mut Sink<'_>,
    ) -> Result<(usize, u64), String> {
        let Info { channels, bits, .. } = self.info;
        let scale = 1.0 / (1 << (bits - 1)) as f32;
        while next < sink.span.end {
            let (mut frames, mut count) = ([(0, Coupling::None); LANES], 0);
            for lanes in lanes.chunks_exact_mut(channels) {
                let fault = || {
                    let len = self.format.len;
                    format!("the FLAC file is truncated or damaged after sample {next} of {len}")
                };
                let (header, _) =
                    self.header(at).filter(|(_, first)| *first == next).ok_or_else(fault)?;
                at += header.read_frame(&self.frames[at..], self.info, lanes).ok_or_else(fault)?;
                frames[count] = (next, header.coupling);
                (count, next) = (count + 1, next + header.len as u64);
                if next >= sink.span.end {
                    break;
                }
            }
            predict::restore(*simd, lanes, count * channels);
            for (&(first, coupling), lanes) in
                frames[..count].iter().zip(lanes.chunks_mut(channels))
            {
                uncouple(coupling, lanes);
                for (channel, Lane { samples, len, wasted, .. }) in lanes.iter().enumerate() {
                    let scale = scale * (1 << wasted) as f32;
                    sink.put(channel, first as i64, &samples[..*len], |value| value as f32 * scale);
                }
            }
        }
        Ok((at, next))
    }

    /// The header at the byte `at`, and its first sample.
    fn header(&self, at: usize) -> Option<(Header, u64)> {
        let header = Header::read(&self.frames[at..], self.info)?;
        Some((header, header.number.checked_sub(self.numbering.0)? * self.numbering.1))
    }

    /// The first sound frame that starts at one of `starts`.
    fn find(&self, scratch: &mut Scratch, starts: impl Iterator<Item = usize>) -> Option<Place> {
        let headers = starts.filter_map(|at| Some((at, self.header(at)?)));
        headers.take(MAX_FALSE_STARTS).find_map(|(at, (header, first))| {
            let lanes = &mut scratch.lanes[..self.info.channels];
            let size = header.read_frame(&self.frames[at..], self.info, lanes)?;
            Some(Place { bytes: at..at + size, samples: first..first + header.len as u64 })
        })
    }

    fn last(&self, scratch: &mut Scratch) -> Option<Place> {
        self.find(scratch, memchr::memrchr_iter(0xff, self.frames))
    }

    /// The byte and the sample at which a frame starts, at or shortly before the sample `goal`.
    fn seek(&self, scratch: &mut Scratch, goal: u64) -> (usize, u64) {
        let (mut best, mut limit) = ((0, 0), self.frames.len());
        while best.1 < goal && best.0 + NEAR < limit {
            let middle = best.0.midpoint(limit);
            let starts = memchr::memchr_iter(0xff, &self.frames[middle..limit]);
            match self.find(scratch, starts.map(|at| middle + at)) {
                Some(found) if found.samples.start <= goal => {
                    best = (found.bytes.start, found.samples.start);
                    if goal < found.samples.end {
                        break;
                    }
                }
                _ => limit = middle,
            }
        }
        best
    }
}

/// Makes a frame's channels the left and the right.
#[inline(always)]
fn uncouple(coupling: Coupling, lanes: &mut [Lane]) {
    let ([a, b], false) = (lanes, coupling == Coupling::None) else { return };
    let wasted = (std::mem::take(&mut a.wasted), std::mem::take(&mut b.wasted));
    for (left, right) in a.samples[..a.len].iter_mut().zip(&mut b.samples) {
        let (a, b) = (*left << wasted.0, *right << wasted.1);
        (*left, *right) = match coupling {
            Coupling::LeftSide => (a, a.wrapping_sub(b)),
            Coupling::SideRight => (a.wrapping_add(b), b),
            _ => {
                let sum = a << 1 | b & 1;
                (sum.wrapping_add(b) >> 1, sum.wrapping_sub(b) >> 1)
            }
        };
    }
}
