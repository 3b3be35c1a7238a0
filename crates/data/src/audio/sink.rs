//! What a decoder tells of a file, and where it puts the samples.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub rate: u32,
    pub channels: usize,
    /// The samples in each channel.
    pub len: u64,
}

/// Room for a span of a file, time first. Decoders hand it whole blocks, and it keeps what lies in
/// the span.
pub struct Sink<'a> {
    pub span: Range<u64>,
    pub channels: usize,
    /// Whether `out` takes the mean of the channels.
    pub mixes: bool,
    pub out: &'a mut [f32],
}

impl Sink<'_> {
    /// Takes one channel of a block that starts at sample `first`. A block's channels must come in
    /// their order.
    #[inline(always)]
    pub fn put<T: Copy>(&mut self, channel: usize, first: i64, block: &[T], to: impl Fn(T) -> f32) {
        let (start, end) = (self.span.start as i64, self.span.end as i64);
        let (from, until) = (first.max(start), first.saturating_add(block.len() as i64).min(end));
        if from >= until {
            return;
        }
        let block = &block[(from - first) as usize..(until - first) as usize];
        let (at, channels) = ((from - start) as usize, self.channels);
        if channels > 1 && !self.mixes {
            let out = self.out[at * channels..].chunks_exact_mut(channels);
            return out.zip(block).for_each(|(out, &value)| out[channel] = to(value));
        }
        let pairs = self.out[at..][..block.len()].iter_mut().zip(block);
        if channel == 0 {
            pairs.for_each(|(out, &value)| *out = to(value));
        } else if channel + 1 < channels {
            pairs.for_each(|(out, &value)| *out += to(value));
        } else {
            pairs.for_each(|(out, &value)| *out = (*out + to(value)) / channels as f32);
        }
    }
}
