//! `truncate`: at most so many entries of the first axis.

use ringfeed_array::{FieldKind, Shape};
use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Fit, Graph, Work};
use super::op::{Effect, Fault, Input, Op};
use super::store::Output;

struct Truncate {
    max_length: usize,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let input = graph.choose(keys, &["max_length"], "an array with an axis", |value| {
        match (value.field.kind, value.field.shape.first()) {
            (FieldKind::Array, Some(None)) => Fit::Usual,
            (FieldKind::Array, Some(_)) => Fit::Possible,
            _ => Fit::No,
        }
    })?;
    let max_length = keys.require("max_length")?.int(1..=usize::MAX)?;
    let mut result = input.value.clone();
    match &mut result.field.shape[0] {
        Some(length) if *length <= max_length => return graph.name(keys, input),
        Some(length) => *length = max_length,
        None => {}
    }
    graph.add(keys, input, result, Work::Other(Box::new(Truncate { max_length })))
}

impl Op for Truncate {
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let mut shape = Shape::from_slice(input.shape);
        shape[0] = shape[0].min(self.max_length);
        let (out, count) = (output.room(&shape)?, input.samples.len());
        let (from, to) = (input.bytes.len() / count, out.len() / count);
        for row in 0..count {
            out[row * to..][..to].copy_from_slice(&input.bytes[row * from..][..to]);
        }
        Ok(())
    }

    fn effect(&self) -> Effect {
        Effect::Cuts(self.max_length)
    }
}
