//! What trainers and workers say: mostly what is due, so that streams get far, with lies among it.

use std::sync::Arc;
use std::time::Duration;

use ringfeed_array::{Field, index};
use ringfeed_fuzz::Input;
use ringfeed_plan::{Mark, Order, Selection};
use ringfeed_protocol::message::*;
use ringfeed_protocol::outline::{self, Extent, LengthTable, Outline};
use ringfeed_protocol::progress::Headway;
use serde_json::json;

pub fn attach(input: &mut Input<'_>) -> Attach {
    let spec = if input.below(8) == 7 {
        SpecText::Relay { depth: input.size(), hang_limit: Duration::from_millis(input.number()) }
    } else {
        let mut spec = input.spec();
        spec["ops"] = json!((!input.sometimes()).then(|| [json!({ "op": "python" })]));
        SpecText::Json { text: spec.to_string(), base: "/".into() }
    };
    let (rank, world_size) =
        input.pick(&[(0, 1), (0, 1), (0, 2), (1, 2), (2, 3), (7, 100), (1, 0)]);
    Attach { spec, rank, world_size, job: String::new(), numa_node: None }
}

pub fn from_trainer(input: &mut Input<'_>, held: &mut Vec<Lease>, seen: u64) -> FromTrainer {
    match input.below(16) {
        ..6 if !held.is_empty() => FromTrainer::Release(held.swap_remove(input.below(held.len()))),
        ..10 => FromTrainer::Waiting { seen: if input.rarely() { input.number() } else { seen } },
        10..13 => {
            let [epoch, step, offset, units, elements, dealt, left_out, chunks] =
                std::array::from_fn(|_| input.number());
            let check = input.rarely().then_some(0);
            let mark = Mark { step, offset, units, check, elements, dealt, left_out };
            FromTrainer::Seek { epoch, from: Progress { mark, chunks } }
        }
        13 if input.sometimes() => FromTrainer::Watch,
        13..15 => FromTrainer::Request { seat: input.pick(&[0, 1, u32::MAX]), payload: Vec::new() },
        _ => {
            FromTrainer::Release(Lease { slot: SlotId(input.number()), generation: input.number() })
        }
    }
}

fn failure() -> Failure {
    Failure::Sample("it is bad".into())
}

pub fn outline(input: &mut Input<'_>, fields: &[Field]) -> Result<Outline, Failure> {
    let len = |input: &mut Input<'_>| 5u64.wrapping_add(input.number());
    let mut order = Order::of(len(input));
    if input.sometimes() {
        let sources = input.list(3, |input| (Selection::all(len(input)), input.number() as f64));
        order = Order::mix(sources).ok_or_else(failure)?;
    }
    if input.rarely() && order.source_len() < 100 {
        order = order.in_blocks(&[2, 3], input.number()).map_err(|_| failure())?;
    }
    let samples = 0..order.source_len().min(100);
    let axes = |field: &Field| {
        let honest = field.shape.iter().map(|axis| axis.map_or(Extent::Column(0), Extent::Fixed));
        match input.rarely() {
            true => Some(input.list(3, |input| Extent::Fixed(input.size()))),
            false => (!field.is_fixed()).then(|| honest.collect()),
        }
    };
    let fields = fields.iter().map(axes).collect();
    let lengths: [u32; 4] = std::array::from_fn(|_| input.number() as u32);
    let table = LengthTable {
        columns: vec![samples.clone().map(|at| lengths[at as usize % 4]).collect()],
        fields,
        kept: input.rarely().then(|| samples.map(|at| lengths[at as usize % 4] > 2).collect()),
        stand_ins: None,
    };
    let mut blob =
        outline::write(&order, (!input.sometimes()).then_some(&table), Default::default(), &[]);
    if input.rarely() {
        input.damage(&mut blob);
    }
    Outline::read(Arc::new(blob)).ok_or_else(failure)
}

pub fn description(input: &mut Input<'_>, fields: &[Field]) -> Description {
    let mut fields = fields.to_vec();
    if input.rarely() {
        fields = input.fields();
        fields.truncate(input.below(4));
    }
    let (len, filters) = (input.number(), input.sometimes());
    let lookahead = (filters, len / 3);
    Description { len, fields, filters, classes: Vec::new(), warnings: Vec::new(), lookahead }
}

pub fn outcome(input: &mut Input<'_>, task: &Task, fields: &[Field]) -> Outcome {
    let (mut shapes, mut end) = (Vec::new(), 0usize);
    let lengths = if input.sometimes() { [input.size(), input.size()] } else { [1, 3] };
    for field in fields.iter().filter(|field| !field.is_fixed()) {
        for sample in &task.samples {
            let length = lengths[*sample as usize % 2];
            let shape: Vec<_> = field.shape.iter().map(|axis| axis.unwrap_or(length)).collect();
            shapes.extend([end].iter().chain(&shape));
            end = end.saturating_add(index::byte_size(&shape, field.dtype).unwrap_or(0));
        }
    }
    match input.below(16) {
        ..10 if end > task.heap.len() && matches!(task.target, Target::Ring { .. }) => {
            Outcome::Overflow(end)
        }
        ..10 => Outcome::Loaded { shapes, skipped: Vec::new() },
        10 => Outcome::Overflow(input.size()),
        11 => Outcome::Failed(failure()),
        12 | 13 => {
            Outcome::Bad { failure: failure(), key: "key".into(), in_data: !input.sometimes() }
        }
        _ => {
            let at = input.below(shapes.len() + 1);
            shapes.get_mut(at).into_iter().for_each(|word| *word = input.size());
            Outcome::Loaded { shapes, skipped: input.list(3, Input::size) }
        }
    }
}

/// Anything that needs no question before it.
pub fn from_worker(input: &mut Input<'_>) -> FromWorker {
    match input.below(8) {
        ..3 => FromWorker::Need(input.size()),
        3..6 => {
            FromWorker::Answered { len: input.size(), samples: u32::MAX, nanos: input.number() }
        }
        6 => {
            let headway = Headway { what: String::new(), done: input.number(), total: 1 };
            let indexing = FromWorker::Indexing(IndexId(input.number()), headway);
            input.pick(&[FromWorker::Alive, FromWorker::Hello(1), indexing])
        }
        _ => FromWorker::Described(StreamId(input.number()), Err(failure())),
    }
}
