//! `log_mel`: a waveform becomes frames x `n_mels`.

use bytemuck::{cast_slice, cast_slice_mut};
use ringfeed_array::{DType, Field};
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::{Fit, Graph, Value, Work};
use super::op::{Fault, Input, Op, Rate};
use super::store::Output;
use crate::audio::RATES;
use crate::audio::mel::Mel;

const MAX_MELS: usize = 1024;
const MAX_FFT: usize = 1 << 16;

/// The most values in a result, which then takes 1 GiB.
const MAX_VALUES: usize = 1 << 28;

struct LogMel {
    mel: Mel,
    mels: usize,
    hop: usize,
    frames: Option<usize>,
    dynamic_range: Option<f32>,
    rate: Rate,
    /// The key `sample_rate`, which each file must then have.
    stated_rate: Option<u32>,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["n_mels", "n_fft", "hop_length", "sample_rate", "frames", "dynamic_range"];
    let needs = "float32 with one axis, as decode_audio makes with mono = true";
    let input = graph.choose(keys, &own, needs, |Value { field, .. }| {
        match (field.dtype, &field.shape[..]) {
            (DType::F32, [None]) => Fit::Usual,
            (DType::F32, [_]) => Fit::Possible,
            _ => Fit::No,
        }
    })?;
    let mels = keys.or("n_mels", 80, |n| n.int(1..=MAX_MELS))?;
    let size = keys.or("n_fft", 400, |n| n.int(2..=MAX_FFT))?;
    let hop = keys.or("hop_length", 160, |n| n.int(1..=MAX_FFT))?;
    let frames = keys.maybe("frames", |n| n.int(1..=MAX_VALUES / mels))?;
    let dynamic_range = keys.maybe("dynamic_range", |range: &Entry<'_>| {
        let positive = Some(range.float()? as f32).filter(|&range| range > 0.0);
        positive.ok_or_else(|| range.expected("a number above 0"))
    })?;
    let stated_rate = keys.maybe("sample_rate", |rate| rate.int(RATES))?;
    let key = keys.key.child("sample_rate");
    let rate = match (graph.rate(&input), stated_rate) {
        (Some(Rate::Fixed(made)), Some(stated)) if made != stated => {
            return Err(
                key.error(format!("it is {stated}, but decode_audio makes {made}; leave it out"))
            );
        }
        (Some(rate), _) => rate,
        (None, Some(stated)) => Rate::Fixed(stated),
        (None, None) => {
            let name = &input.value.field.name;
            return Err(key.error(format!(
                "log_mel needs this key, since \"{name}\" does not come straight from decode_audio"
            )));
        }
    };
    let mel = Mel::new(mels, size, hop);
    let extent = frames.or(input.value.field.shape[0].map(|len| mel.frames(len)));
    extent.map_or(Ok(()), |frames| check(frames, mels)).map_err(|why| keys.key.error(why))?;
    let field = Field::array(&input.value.field.name, DType::F32, vec![extent, Some(mels)]);
    let op = LogMel { mel, mels, hop, frames, dynamic_range, rate, stated_rate };
    graph.add(keys, input, Value { field, layout: None }, Work::Other(Box::new(op)))
}

fn check(frames: usize, mels: usize) -> Result<(), String> {
    if frames > MAX_VALUES / mels {
        return Err(format!(
            "{frames} frames of {mels} are over the limit of {MAX_VALUES} values; raise hop_length, \
             or set frames"
        ));
    }
    Ok(())
}

impl Op for LogMel {
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let fault = |why| Fault::Data { verb: "take log_mel of", why };
        let rate = match &self.rate {
            Rate::Fixed(rate) => *rate,
            Rate::OfFile(rate) => rate.get(),
        };
        if let Some(stated) = self.stated_rate.filter(|&stated| stated != rate) {
            return Err(fault(format!(
                "its rate is {rate}, not {stated}; give decode_audio the sample_rate, to resample it"
            )));
        }
        let given = input.shape[0];
        let (frames, len) =
            self.frames.map_or((self.mel.frames(given), given), |n| (n, n * self.hop));
        check(frames, self.mels).map_err(fault)?;
        let signals: &[f32] = cast_slice(input.bytes);
        let out: &mut [f32] = cast_slice_mut(output.room(&[frames, self.mels])?);
        for (row, out) in out.chunks_exact_mut(frames * self.mels).enumerate() {
            self.mel.run(&signals[row * given..][..given], len, rate, out);
            if let Some(range) = self.dynamic_range {
                let least = out.iter().copied().fold(f32::MIN, f32::max) - range;
                out.iter_mut()
                    .for_each(|level| *level = if *level < least { least } else { *level });
            }
        }
        Ok(())
    }
}
