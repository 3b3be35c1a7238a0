//! `normalize`: `(x - mean) / std` for each channel, after dividing uint8 by 255.

use std::ops::{Div, Sub};

use ringfeed_array::{DType, FieldKind, Number, index};
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::convert::{Lane, TILE, misfit};
use super::graph::{Fit, Graph, Layout, Value, Work};
use super::image_keys::one_or_more;
use super::op::{Effect, Fault, Input, Op};
use super::store::Output;
use crate::simd::Simd;

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

/// The precision of the arithmetic.
trait Real: Lane + Sub<Output = Self> + Div<Output = Self> + From<u8> {
    fn nearest(value: f64) -> Self;
}

impl Real for f32 {
    fn nearest(value: f64) -> f32 {
        value as f32
    }
}

impl Real for f64 {
    fn nearest(value: f64) -> f64 {
        value
    }
}

struct Settings {
    field: String,
    from: DType,
    to: DType,
    channels: usize,
    /// The channel axis, unless one mean serves for all.
    axis: Option<usize>,
}

struct Normalize<R> {
    simd: Simd,
    settings: Settings,
    /// The channels' values over and over, so that a tile can start at any channel.
    mean: Vec<R>,
    std: Vec<R>,
    tile: [R; TILE],
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let needs = "an array; put it after decode_image";
    let input =
        graph.choose(keys, &["mean", "std", "dtype"], needs, |Value { field, .. }| {
            let is_usual = field.dtype == DType::U8 || FLOATS.contains(&field.dtype);
            match field.kind {
                FieldKind::Array if is_usual && !field.shape.is_empty() => Fit::Usual,
                FieldKind::Array => Fit::Possible,
                _ => Fit::No,
            }
        })?;
    let floats = FLOATS.map(|dtype| (dtype.name(), dtype));
    let to = keys.or("dtype", DType::F32, |dtype| dtype.choice(&floats))?;
    let (mean, std) = (numbers(keys, "mean")?, numbers(keys, "std")?);
    let channels = mean.len().max(std.len());
    if mean.len().min(std.len()) > 1 && mean.len() != std.len() {
        let (means, stds) = (mean.len(), std.len());
        return Err(keys
            .key
            .child("std")
            .error(format!("has {stds} values, but mean has {means}")));
    }
    if std.iter().any(|&std| std as f32 == 0.0) {
        return Err(keys.key.child("std").error("cannot divide by a std of 0"));
    }
    let field = &input.value.field;
    let axis = match channels {
        1 => None,
        _ => Some(channel_axis(&input.value, channels).ok_or_else(|| {
            keys.key.child(if mean.len() > 1 { "mean" } else { "std" }).error(format!(
                "has {channels} values, but \"{}\" is {}; give one value, or one for each channel",
                field.name,
                input.value.describe()
            ))
        })?),
    };
    let settings = Settings { field: field.name.clone(), from: field.dtype, to, channels, axis };
    let needs_doubles = to == DType::F64 || field.dtype.size() >= 4 && field.dtype != DType::F32;
    let op = if needs_doubles { boxed::<f64> } else { boxed::<f32> }(settings, &mean, &std);
    let mut result = input.value.clone();
    result.field.dtype = to;
    graph.add(keys, input, result, Work::Other(op))
}

fn numbers(keys: &Table<'_>, name: &str) -> Result<Vec<f64>, SpecError> {
    let entry = keys.require(name)?;
    let single = |entry: &Entry<'_>| match entry.float()? {
        value if (value as f32).is_finite() => Ok(value),
        _ => Err(entry.expected("a number that fits float32")),
    };
    match &one_or_more(&entry)[..] {
        [] => Err(entry.error("give one value, or one for each channel")),
        values => values.iter().map(single).collect(),
    }
}

/// An image's channel axis; in another array the last axis if it fits, or else the only that does.
fn channel_axis(value: &Value, channels: usize) -> Option<usize> {
    let shape = &value.field.shape;
    let fitting: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis] == Some(channels)).collect();
    let axis = match (value.layout, &fitting[..]) {
        (Some(Layout::ChannelsFirst), _) => 0,
        (Some(Layout::ChannelsLast), _) => 2,
        (None, &[only]) => only,
        (None, _) => shape.len().checked_sub(1)?,
    };
    fitting.contains(&axis).then_some(axis)
}

fn boxed<R: Real>(settings: Settings, mean: &[f64], std: &[f64]) -> Box<dyn Op> {
    let repeat = |values: &[f64]| {
        values.iter().cycle().take(settings.channels + TILE).map(|&v| R::nearest(v)).collect()
    };
    let (mean, std) = (repeat(mean), repeat(std));
    Box::new(Normalize { simd: Simd::detect(), settings, mean, std, tile: [R::zeroed(); TILE] })
}

impl<R: Real> Op for Normalize<R> {
    fn effect(&self) -> Effect {
        Effect::Keeps
    }

    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let Settings { from, to, channels, axis, ref field } = self.settings;
        let fault = |why| Fault::Data { verb: "normalize", why };
        let strides = index::contiguous_strides(input.shape).map_err(|e| fault(e.to_string()))?;
        // This many neighbouring elements share a channel.
        let span = axis.map_or(1, |axis| strides[axis]);
        let tiles = output.room(input.shape)?.chunks_mut(TILE * to.size());
        for (n, (bytes, out)) in input.bytes.chunks(TILE * from.size()).zip(tiles).enumerate() {
            let tile = &mut self.tile[..bytes.len() / from.size()];
            R::widen(self.simd, from, bytes, tile);
            let (mean, std) = (&self.mean, &self.std);
            self.simd.run(
                #[inline(always)]
                || {
                    if from == DType::U8 {
                        tile.iter_mut().for_each(|x| *x = *x / R::from(255));
                    }
                    standardise(tile, n * TILE, span, channels, mean, std);
                },
            );
            if !R::narrow(self.simd, tile, to, out) {
                let value = misfit(self.simd, tile, to).unwrap_or(Number::Float(f64::NAN));
                return Err(fault(format!(
                    "field \"{field}\" would hold {value}, which does not fit {to}; choose a \
                     wider dtype"
                )));
            }
        }
        Ok(())
    }
}

/// Works on elements `first..` of an array whose channel changes every `span` elements.
#[inline(always)]
fn standardise<R: Real>(
    mut tile: &mut [R],
    mut first: usize,
    span: usize,
    channels: usize,
    mean: &[R],
    std: &[R],
) {
    if span == 1 {
        let (mean, std) = (&mean[first % channels..], &std[first % channels..]);
        for ((x, &mean), &std) in tile.iter_mut().zip(mean).zip(std) {
            *x = (*x - mean) / std;
        }
        return;
    }
    while !tile.is_empty() {
        let (run, rest) = tile.split_at_mut((span - first % span).min(tile.len()));
        let (mean, std) = (mean[first / span % channels], std[first / span % channels]);
        run.iter_mut().for_each(|x| *x = (*x - mean) / std);
        (first, tile) = (first + run.len(), rest);
    }
}
