//! `batch.length_field`: a column of the source whose numbers stand in for the samples' lengths.
//!
//! It is read once, on all cores, and kept with the length indexes.

use std::ops::Range;

use half::{bf16, f16};
use ringfeed_array::{DType, Field};
use ringfeed_plan::{MAX_STAND_IN, to_millionths};
use ringfeed_protocol::outline::{Flaw, StandIns};
use ringfeed_protocol::spec::{Entry, Recipe, SpecError};
use ringfeed_source::{Index, SampleError, Source};

use super::{cache, is_too_large};
use crate::progress::Meter;
use crate::select::one_field::{self, OneField};
use crate::sources::gate::Gate;
use crate::sources::{self, parallel};

/// Fewer samples are not worth opening the source again for.
const MIN_STRETCH: u64 = 1 << 16;

/// The values of the field that `name` names. `index` is the source's own.
pub fn stand_ins(recipe: &Recipe, index: &Index, name: &Entry) -> Result<StandIns, SpecError> {
    let (spec, gate) = (recipe.source().table()?, Gate::of(recipe));
    let mut source = sources::open_table(&spec, index.clone(), &gate)?;
    let at = one_field::position(source.fields(), name, "the plan sees", "a duration")?;
    let (mut reader, len) = (Reader::new(source.fields(), at), source.len());
    if reader.field.dtype == DType::Bool {
        return Err(name.error(format!("{} holds bools; name a field of numbers", name.value)));
    }
    // A value takes two words, as the shape of such a field does, or its record with one axis.
    let like = |axes| [Field::array("", DType::U8, vec![None; axes])];
    if is_too_large(len, &like(2)) {
        return Err(name.error(format!("{len} lengths would take too much of the memory")));
    }
    let (label, folder) = (format!("column 1 {}", name.value), cache::folder());
    let read = || read_all(recipe, index, at, len);
    let words =
        cache::stored_or(recipe, &*source, None, (&label, &like(1)), folder.as_deref(), read);
    let words = words.map_err(|why| name.error(why))?;
    let join = |&[low, high]: &[u32; 2]| u64::from(high) << 32 | u64::from(low);
    let values: Vec<_> = words.as_chunks().0.iter().map(join).collect();

    let flawed = (0..len).filter(|&sample| values[sample as usize] == StandIns::NONE);
    let explain = |sample| {
        let why = reader.one(&mut *source, sample).err()?;
        Some(Flaw::new(sample, &source.name(sample), &why.to_string()))
    };
    let flaws = flawed.take(StandIns::MAX_FLAWS).filter_map(explain).collect();
    Ok(StandIns { values, flaws })
}

/// The low and the high word of every sample's value.
fn read_all(recipe: &Recipe, index: &Index, field: usize, len: u64) -> Result<Vec<u32>, String> {
    let stretch = len.div_ceil(parallel::cores() as u64).max(MIN_STRETCH);
    let starts: Vec<_> = (0..len).step_by(stretch as usize).collect();
    let meter = Meter::new("reading batch.length_field", len);
    let stretches = parallel::try_map(&starts, |&start| {
        let mut source = sources::open(recipe, index.clone()).map_err(|error| error.to_string())?;
        let samples = start..len.min(start + stretch);
        let words = Reader::new(source.fields(), field).stretch(&mut *source, samples, &meter);
        words.map_err(|error| error.to_string())
    });
    Ok(stretches?.concat())
}

struct Reader {
    rows: OneField,
    field: Field,
}

impl Reader {
    fn new(fields: &[Field], at: usize) -> Reader {
        Reader { rows: OneField::new(fields, at), field: fields[at].clone() }
    }

    /// Only an error that is not the data's ends it.
    fn stretch(
        &mut self,
        source: &mut dyn Source,
        samples: Range<u64>,
        meter: &Meter,
    ) -> Result<Vec<u32>, SampleError> {
        let (group, dtype) = (self.rows.group(), self.field.dtype);
        let mut words = Vec::with_capacity(2 * (samples.end - samples.start) as usize);
        let mut push = |value: Option<u64>| {
            let value = value.unwrap_or(StandIns::NONE);
            words.extend([value as u32, (value >> 32) as u32]);
        };
        for start in samples.clone().step_by(group) {
            let indices: Vec<_> = (start..samples.end).take(group).collect();
            if let Ok(values) = self.rows.read(source, &indices) {
                values.for_each(|bytes| push(to_millionths(number(dtype, bytes))));
            } else {
                for &sample in &indices {
                    match self.one(source, sample) {
                        Err(error) if error.is_io() => return Err(error),
                        outcome => push(outcome.ok()),
                    }
                }
            }
            meter.add(indices.len() as u64);
        }
        Ok(words)
    }

    fn one(&mut self, source: &mut dyn Source, sample: u64) -> Result<u64, SampleError> {
        let bytes = self.rows.read(source, &[sample])?.next();
        let length = bytes.map_or(f64::NAN, |bytes| number(self.field.dtype, bytes));
        to_millionths(length).ok_or_else(|| {
            SampleError::new(format!(
                "{} has {length:?} in \"{}\", but batch.length_field needs a number from 0 to \
                 {MAX_STAND_IN:e}",
                source.name(sample),
                self.field.name,
            ))
        })
    }
}

fn number(dtype: DType, bytes: &[u8]) -> f64 {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::F16 => read::<f16>(bytes).into(),
        DType::BF16 => read::<bf16>(bytes).into(),
        // As it prints. Widened, 40.2 would be a millionth more, and five would not fit in 201.
        DType::F32 => read::<f32>(bytes).to_string().parse().unwrap_or(f64::NAN),
        DType::F64 => read(bytes),
        DType::U64 => read::<u64>(bytes) as f64,
        _ => dtype.integer(bytes) as f64,
    }
}
