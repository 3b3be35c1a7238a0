//! Changing the sample rate, by rubato's FFT resampler.
//!
//! Its blocks are counted from the start of the file, so a span has the very values that it has in
//! the whole.

use std::ops::Range;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

use super::sink::Sink;

/// The filter is at least so many samples long at the lower rate, which keeps 90% of the band flat.
const MIN_TAPS: usize = 256;

/// The largest term of the two rates' ratio in its lowest terms. A block is a multiple of it.
const MAX_TERM: u32 = 200_000;

/// So many resamplers are kept, as long as their blocks are no longer than this together.
const KEPT: usize = 8;
const KEPT_SAMPLES: usize = 256 << 10;

/// The length of `len` samples at another rate, to the nearest sample.
pub fn scaled(len: u64, from: u32, to: u32) -> u64 {
    let (from, to) = (u128::from(from), u128::from(to));
    ((2 * u128::from(len) * to + from) / (2 * from)).try_into().unwrap_or(u64::MAX)
}

pub struct Resampler {
    rates: (u32, u32),
    fft: Fft<f32>,
    input: Vec<f32>,
    output: Vec<f32>,
}

/// The latest resamplers, since making one takes longer than a short file does.
#[derive(Default)]
pub struct Resamplers(Vec<Resampler>);

impl Resamplers {
    pub fn get(&mut self, from: u32, to: u32) -> Result<&mut Resampler, String> {
        let kept = &mut self.0;
        if let Some(at) = kept.iter().position(|resampler| resampler.rates == (from, to)) {
            return Ok(&mut kept[at]);
        }
        let samples = kept.iter().map(|resampler| resampler.input.len() + resampler.output.len());
        if kept.len() == KEPT || samples.sum::<usize>() > KEPT_SAMPLES {
            kept.clear();
        }
        Ok(kept.push_mut(Resampler::new(from, to)?))
    }
}

impl Resampler {
    fn new(from: u32, to: u32) -> Result<Resampler, String> {
        let (mut divisor, mut rest) = (from, to);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let (down, up) = (from / divisor, to / divisor);
        if down.max(up) > MAX_TERM {
            return Err(format!(
                "{from} Hz to {to} Hz is a ratio of {down} to {up}, and the limit for each is \
                 {MAX_TERM}; choose another sample_rate"
            ));
        }
        // With even blocks, the delay is a whole number of samples at both rates.
        let times = MIN_TAPS.div_ceil(down.min(up) as usize).next_power_of_two().max(2);
        let (input, output) = (vec![0.0; times * down as usize], vec![0.0; times * up as usize]);
        let (window, fixed) = (WindowFunction::BlackmanHarris, FixedSync::Both);
        let fft = Fft::new_custom(from as usize, to as usize, input.len(), 1, 1, window, fixed);
        Ok(Resampler {
            rates: (from, to),
            fft: fft.map_err(|error| error.to_string())?,
            input,
            output,
        })
    }

    /// The blocks that decide `span` of the output.
    fn blocks(&self, span: &Range<u64>) -> Range<u64> {
        let (len, delay) = (self.output.len() as u64, self.output.len() as u64 / 2);
        ((span.start + delay) / len).saturating_sub(1)..(span.end + delay).div_ceil(len)
    }

    /// What `span` of the output needs of an input of `len` samples.
    pub fn needs(&self, span: &Range<u64>, len: u64) -> Range<u64> {
        let (blocks, each) = (self.blocks(span), self.input.len() as u64);
        len.min(blocks.start * each)..len.min(blocks.end * each)
    }

    /// Fills `sink` from `input`, which holds what its span [`needs`](Resampler::needs), time first.
    pub fn run(&mut self, input: &[f32], sink: &mut Sink<'_>) -> Result<(), String> {
        if !input.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err("it holds NaN or infinity, which cannot be resampled".into());
        }
        let (from, to, channels) = (self.input.len(), self.output.len(), sink.channels);
        for channel in 0..channels {
            self.fft.reset();
            let mut parts = input.chunks(from * channels);
            for block in self.blocks(&sink.span) {
                let part = parts.next().unwrap_or_default();
                let (given, silent) = self.input.split_at_mut(part.len() / channels);
                if channels == 1 {
                    given.copy_from_slice(part);
                } else {
                    given
                        .iter_mut()
                        .zip(part.chunks(channels))
                        .for_each(|(to, all)| *to = all[channel]);
                }
                silent.fill(0.0);
                let fits = "a buffer holds its own length";
                let input = InterleavedSlice::new(&self.input[..], 1, from).expect(fits);
                let mut output =
                    InterleavedSlice::new_mut(&mut self.output[..], 1, to).expect(fits);
                self.fft
                    .process_into_buffer(&input, &mut output, None)
                    .map_err(|error| error.to_string())?;
                sink.put(channel, (block * to as u64) as i64 - to as i64 / 2, &self.output, |x| x);
            }
        }
        Ok(())
    }
}
