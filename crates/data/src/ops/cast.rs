//! `cast`: another dtype, refusing any value that does not fit it.

use ringfeed_array::{DType, FieldKind, Number};
use ringfeed_protocol::spec::{SpecError, Table};

use super::convert::{Lane, TILE, misfit};
use super::graph::{Fit, Graph, Work};
use super::op::{Effect, Fault, Input, Op};
use super::store::Output;
use crate::simd::Simd;

struct Cast<L> {
    simd: Simd,
    field: String,
    from: DType,
    to: DType,
    tile: [L; TILE],
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let input = graph.choose(keys, &["dtype"], "an array", |value| {
        if value.field.kind == FieldKind::Array { Fit::Usual } else { Fit::No }
    })?;
    let (from, to) = (input.value.field.dtype, keys.require("dtype")?.dtype()?);
    if from == to {
        return graph.name(keys, input);
    }
    let is_float = |dtype| matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
    let cast = match from {
        DType::U64 => boxed::<u64>,
        DType::I64 => boxed::<i64>,
        _ if !is_float(from) && !is_float(to) => boxed::<i64>,
        DType::U32 | DType::I32 | DType::F64 => boxed::<f64>,
        _ => boxed::<f32>,
    };
    let op = cast(input.value.field.name.clone(), from, to);
    let mut result = input.value.clone();
    result.field.dtype = to;
    graph.add(keys, input, result, Work::Other(op))
}

fn boxed<L: Lane>(field: String, from: DType, to: DType) -> Box<dyn Op> {
    Box::new(Cast { simd: Simd::detect(), field, from, to, tile: [L::zeroed(); TILE] })
}

impl<L: Lane> Op for Cast<L> {
    fn effect(&self) -> Effect {
        Effect::Keeps
    }

    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let tiles = output.room(input.shape)?.chunks_mut(TILE * self.to.size());
        for (from, to) in input.bytes.chunks(TILE * self.from.size()).zip(tiles) {
            let tile = &mut self.tile[..from.len() / self.from.size()];
            L::widen(self.simd, self.from, from, tile);
            if !L::narrow(self.simd, tile, self.to, to) {
                let value = misfit(self.simd, tile, self.to).unwrap_or(Number::Float(f64::NAN));
                let why = format!(
                    "field \"{}\" holds {value}, which does not fit {}; choose a wider dtype",
                    self.field, self.to
                );
                return Err(Fault::Data { verb: "cast", why });
            }
        }
        Ok(())
    }
}
