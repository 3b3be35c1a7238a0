//! `decode_audio`: an audio file becomes float32, time first.

use std::cell::Cell;
use std::rc::Rc;

use ringfeed_array::{DType, Field, FieldKind};
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::convert::Lane;
use super::graph::{Fit, Graph, Value, Work};
use super::op::{Fault, Input, Op, Rate};
use super::store::Output;
use crate::audio::{Decoder, MAX_SAMPLES, Options, RATES, Span};
use crate::simd::Simd;

enum Seconds {
    Given(f64),
    /// In the step's further input at `position`.
    Field {
        position: usize,
        name: String,
        dtype: DType,
    },
}

struct DecodeAudio {
    decoder: Decoder,
    options: Options,
    offset: Seconds,
    duration: Seconds,
    rate: Rc<Cell<u32>>,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["sample_rate", "mono", "offset", "duration", "max_samples"];
    let needs = "the bytes of an audio file, which load_file reads from a path";
    let mut file = graph.choose(keys, &own, needs, |value| {
        if value.field.kind == FieldKind::Bytes { Fit::Usual } else { Fit::No }
    })?;
    let options = Options {
        rate: keys.maybe("sample_rate", |rate| rate.int(RATES))?,
        mono: keys.or("mono", true, Entry::bool)?,
        max_samples: keys.or("max_samples", MAX_SAMPLES, |n| n.int(1..=u32::MAX.into()))?,
    };
    let mut seconds = |entry: &Entry<'_>| {
        if !entry.value.is_string() {
            let given = entry.float().ok().filter(|&seconds| seconds >= 0.0);
            let expected = || entry.expected("seconds from 0 up, or the name of a field");
            return given.map(Seconds::Given).ok_or_else(expected);
        }
        let (name, id) = graph.fields[graph.find(entry)?].clone();
        let value = &graph.values[id];
        if !value.field.shape.is_empty() || value.field.dtype == DType::Bool {
            return Err(entry.error(format!("\"{name}\" is {}, not a number", value.describe())));
        }
        file.others.push(id);
        Ok(Seconds::Field { position: file.others.len() - 1, name, dtype: value.field.dtype })
    };
    let offset = keys.or("offset", Seconds::Given(0.0), &mut seconds)?;
    let duration = keys.or("duration", Seconds::Given(f64::INFINITY), &mut seconds)?;
    let shape = vec![None; if options.mono { 1 } else { 2 }];
    let field = Field::array(&file.value.field.name, DType::F32, shape);
    let op =
        DecodeAudio { decoder: Decoder::default(), options, offset, duration, rate: Rc::default() };
    graph.add(keys, file, Value { field, layout: None }, Work::Other(Box::new(op)))
}

impl Seconds {
    fn of(&self, input: &Input<'_>) -> Result<f64, String> {
        match *self {
            Seconds::Given(seconds) => Ok(seconds),
            Seconds::Field { position, ref name, dtype } => {
                let mut seconds = [0.0];
                f64::widen(Simd::detect(), dtype, input.others[position], &mut seconds);
                match seconds {
                    [seconds] if seconds >= 0.0 => Ok(seconds),
                    [other] => {
                        Err(format!("field \"{name}\" holds {other}, not seconds from 0 up"))
                    }
                }
            }
        }
    }
}

impl Op for DecodeAudio {
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let fault = |why| Fault::Data { verb: "decode", why };
        let [offset, duration] = [&self.offset, &self.duration].map(|seconds| seconds.of(&input));
        let span = Span { offset: offset.map_err(fault)?, duration: duration.map_err(fault)? };
        let mut refusal = None;
        let rate = self.decoder.decode(input.bytes, self.options, span, |shape| {
            let room = output.room(shape).map_err(|error| refusal.insert(error).to_string());
            room.map(bytemuck::cast_slice_mut)
        });
        self.rate.set(rate.map_err(|why| refusal.map_or(fault(why), Fault::Named))?);
        Ok(())
    }

    fn trim(&mut self) {
        self.decoder.trim();
    }

    fn rate(&self) -> Option<Rate> {
        Some(self.options.rate.map_or_else(|| Rate::OfFile(self.rate.clone()), Rate::Fixed))
    }
}
