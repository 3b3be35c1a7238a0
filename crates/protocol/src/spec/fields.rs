//! The batch keys that name fields, which can be checked only once the data is open.

use ringfeed_array::{Field, FieldKind, Number, Scalar};
use ringfeed_plan::{Batching, Rules};

use super::table::suggest;
use super::{Entry, Key, SpecError, Table};
use crate::form::{HF_LABELS, PACKED};

/// How each field is laid out in a batch. The lists have one entry for each field.
#[derive(Clone, Debug, PartialEq)]
pub struct LayoutKeys {
    /// The position of the key field.
    pub key: Option<usize>,
    pub pads: Vec<Scalar>,
    pub concat: Vec<Option<usize>>,
    /// With `pack`: the key and `pack_fields`, and under `format = "hf"` a source's own `labels`.
    pub packed: Vec<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct FieldKeys {
    pub key: Option<String>,
    /// A batch key that cannot do without a key field.
    pub key_needed_by: Option<&'static str>,
    pad: Vec<(String, Number)>,
    concat: Vec<(String, usize)>,
    pack_fields: Vec<String>,
}

fn batch_key(name: &str) -> Key {
    Key::of(&["batch", name])
}

/// A table with a value for each of some fields.
fn per_field<T>(
    batch: &Table<'_>,
    name: &str,
    read: impl Fn(&Entry<'_>) -> Result<T, SpecError>,
) -> Result<Vec<(String, T)>, SpecError> {
    batch.or(name, Vec::new(), |table| {
        table.table()?.entries().map(|(name, value)| Ok((name.into(), read(&value)?))).collect()
    })
}

/// The position of the array called `name`, which the spec names at `at` to have it `treated`.
fn array(fields: &[Field], name: &str, at: &Key, treated: &str) -> Result<usize, SpecError> {
    let Some(position) = fields.iter().position(|field| field.name == name) else {
        let names = fields.iter().map(|field| field.name.as_str());
        return Err(at.error(format!("no such field; {}", suggest(name, names))));
    };
    let (contents, verb) = match fields[position].kind {
        FieldKind::Array => return Ok(position),
        kind => (kind.contents(), if kind == FieldKind::Bytes { "are" } else { "is" }),
    };
    Err(at.error(format!("the field \"{name}\" holds {contents}, which {verb} never {treated}")))
}

/// Refuses a field that is not a plain sequence.
fn one_axis(field: &Field, at: &Key) -> Result<(), SpecError> {
    match (field.shape.len(), &field.name) {
        (1, _) => Ok(()),
        (rank, name) => {
            Err(at.error(format!("needs a field with one axis, but \"{name}\" has {rank}")))
        }
    }
}

impl FieldKeys {
    pub fn parse(batch: &Table<'_>) -> Result<FieldKeys, SpecError> {
        let name = |entry: &Entry<'_>| entry.str().map(String::from);
        let concat = per_field(batch, "concat", |axis| axis.int(0..=Field::MAX_RANK - 1))?;
        // A budget of stand-ins needs a key only to tell whether the samples are padded.
        let measures = batch.get("length_field").is_none() || !concat.is_empty();
        let needing = measures.then_some("max_elements").into_iter();
        let mut needing = needing.chain(["pack", "pad_to", "format"]);
        Ok(FieldKeys {
            key: batch.maybe("key", name)?,
            key_needed_by: needing.find(|name| batch.get(name).is_some()),
            pad: per_field(batch, "pad", |number| number.number())?,
            concat,
            pack_fields: batch
                .or("pack_fields", Vec::new(), |list| list.list()?.iter().map(name).collect())?,
        })
    }

    /// The key field's concat axis. A key with no name is taken to be concatenated like the first
    /// field that is, and [`resolve`](FieldKeys::resolve) sees that it is so.
    pub(super) fn key_concat(&self) -> Option<usize> {
        let entry = match &self.key {
            Some(key) => self.concat.iter().find(|(name, _)| name == key),
            None => self.key_needed_by.and(self.concat.first()),
        };
        entry.map(|&(_, axis)| axis)
    }

    pub fn resolve(
        &self,
        fields: &[Field],
        rules: &Rules,
        hf: bool,
    ) -> Result<LayoutKeys, SpecError> {
        let mut keys = LayoutKeys {
            key: self.find_key(fields)?,
            pads: self.pads(fields)?,
            concat: self.concat(fields)?,
            packed: vec![false; fields.len()],
        };
        let Some(key) = keys.key else { return Ok(keys) };
        let name = &fields[key].name;
        if keys.concat[key] != rules.concat {
            let why = format!("this key is required with this batch.concat; set it to \"{name}\"");
            return Err(batch_key("key").error(why));
        }
        if !rules.pad_to.is_empty() && (fields[key].shape.is_empty() || rules.concat.is_some()) {
            return Err(batch_key("pad_to").error(format!(
                "needs a key field that has an axis and is not in batch.concat, unlike \"{name}\""
            )));
        }
        let labels = fields.iter().position(|field| hf && field.name == HF_LABELS);
        for position in [hf.then_some(key), labels].into_iter().flatten() {
            token_ids(&fields[position])?;
        }
        if let Batching::Packed(_) = rules.batching {
            one_axis(&fields[key], &batch_key("pack"))?;
            for position in self.pack_fields(fields, key, hf)?.into_iter().chain(labels) {
                keys.packed[position] = true;
            }
        }
        Ok(keys)
    }

    fn find_key(&self, fields: &[Field]) -> Result<Option<usize>, SpecError> {
        let at = batch_key("key");
        let name = match (&self.key, self.key_needed_by) {
            (Some(name), _) => name,
            (None, None) => return Ok(None),
            (None, Some(needed_by)) => {
                let Some(only) = implied_key(fields) else {
                    let names: Vec<_> = fields.iter().map(|field| &*field.name).collect();
                    return Err(at.error(format!(
                        "batch.{needed_by} needs to know which field to measure; name one of {}",
                        names.join(", ")
                    )));
                };
                &fields[only].name
            }
        };
        array(fields, name, &at, "measured; decode or tokenize it first").map(Some)
    }

    fn pads(&self, fields: &[Field]) -> Result<Vec<Scalar>, SpecError> {
        let mut pads: Vec<_> = fields.iter().map(|field| Scalar::zero(field.dtype)).collect();
        for (name, number) in &self.pad {
            let at = batch_key("pad").child(name);
            let position = array(fields, name, &at, "padded")?;
            let dtype = fields[position].dtype;
            pads[position] = Scalar::new(dtype, *number)
                .ok_or_else(|| at.error(format!("{number} does not fit the field's {dtype}")))?;
        }
        Ok(pads)
    }

    fn concat(&self, fields: &[Field]) -> Result<Vec<Option<usize>>, SpecError> {
        let mut axes = vec![None; fields.len()];
        for &(ref name, axis) in &self.concat {
            let at = batch_key("concat").child(name);
            let position = array(fields, name, &at, "concatenated along an axis")?;
            let rank = fields[position].shape.len();
            if axis >= rank {
                let why = format!("there is no axis {axis}: a sample has {rank}, counted from 0");
                return Err(at.error(why));
            }
            axes[position] = Some(axis);
        }
        Ok(axes)
    }

    /// The positions of the key and of `pack_fields`.
    fn pack_fields(&self, fields: &[Field], key: usize, hf: bool) -> Result<Vec<usize>, SpecError> {
        let is_added = |field: &&Field| !hf && PACKED.iter().any(|(name, ..)| *name == field.name);
        if let Some(field) = fields.iter().find(is_added) {
            let why = format!("adds \"{}\", which is a field already; rename that", field.name);
            return Err(batch_key("pack").error(why));
        }
        let mut positions = vec![key];
        for (entry, name) in self.pack_fields.iter().enumerate() {
            let at = batch_key("pack_fields").item(entry);
            let position = array(fields, name, &at, "packed")?;
            one_axis(&fields[position], &at)?;
            if hf && position != key && name != HF_LABELS {
                let why = format!("format = \"hf\" does not deliver \"{name}\"; remove it here");
                return Err(at.error(why));
            }
            positions.push(position);
        }
        Ok(positions)
    }
}

/// The key where none is named: the only array whose shape varies, or else the only field.
pub fn implied_key(fields: &[Field]) -> Option<usize> {
    let varies = |&at: &usize| fields[at].kind == FieldKind::Array && !fields[at].is_fixed();
    match (0..fields.len()).filter(varies).collect::<Vec<_>>()[..] {
        [only] => Some(only),
        _ => (fields.len() == 1).then_some(0),
    }
}

/// Refuses a field that cannot be a language model's `input_ids` or `labels`.
fn token_ids(field: &Field) -> Result<(), SpecError> {
    let Field { name, kind, dtype, shape } = field;
    if *kind == FieldKind::Array && dtype.is_integer() && shape.len() == 1 {
        return Ok(());
    }
    let found = match kind {
        FieldKind::Array => format!("{dtype} with {} axes", shape.len()),
        _ => kind.contents().into(),
    };
    let why = format!("\"hf\" needs \"{name}\" to be integers with one axis, but it is {found}");
    Err(batch_key("format").error(why))
}
