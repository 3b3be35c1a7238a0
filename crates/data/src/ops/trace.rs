//! Following shapes through the ops, without running them.

use std::ops::RangeInclusive;

use ringfeed_array::Field;

use super::graph::{Graph, Work};
use super::op::Effect;

/// Where the varying extents of a value come from: they are those of `root`, with the first at
/// most `cap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The position of a source's field, or a higher number for the result of an op whose shape
    /// only loading tells.
    pub root: usize,
    pub cap: usize,
}

pub struct Trace {
    /// The fields after the ops.
    pub fields: Vec<(Field, Origin)>,
    /// A sample is kept if each of these has its first extent within the bounds.
    pub filters: Vec<(Origin, RangeInclusive<usize>)>,
}

impl Trace {
    pub fn of(graph: &Graph) -> Trace {
        let own = |root| Origin { root, cap: usize::MAX };
        let mut origins: Vec<_> = (0..graph.values.len()).map(own).collect();
        let mut filters = Vec::new();
        for step in &graph.steps {
            let input = origins[step.input];
            match &step.work {
                Work::Filter(bounds) => filters.push((input, bounds.clone())),
                Work::Image(_) | Work::Load(_) => {}
                Work::Other(op) => match op.effect() {
                    Effect::Keeps => origins[step.output] = input,
                    Effect::Cuts(cap) => {
                        origins[step.output] = Origin { cap: cap.min(input.cap), ..input }
                    }
                    Effect::Unknown => {}
                },
            }
        }
        let field = |(name, id): &(String, usize)| {
            (Field { name: name.clone(), ..graph.values[*id].field.clone() }, origins[*id])
        };
        Trace { fields: graph.fields.iter().map(field).collect(), filters }
    }
}
