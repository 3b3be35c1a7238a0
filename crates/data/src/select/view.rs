//! The keys of each view, and what it does with them.

use ringfeed_plan::{Part, Selection};
use ringfeed_protocol::spec::{Entry, Key, SpecError, Table};

use super::labels::Labels;

/// A view's own seed is not the stream's, so that streams with different seeds agree on a split.
const DEFAULT_SEED: u64 = 0;

pub enum View<'a> {
    Split { fraction: f64, part: Part, shuffle: Option<u64>, stratify: Option<Entry<'a>> },
    Fold { k: u64, index: u64, part: Part, shuffle: Option<u64> },
    Oversample { field: Entry<'a>, seed: u64 },
    Undersample { field: Entry<'a>, seed: u64 },
    Filter { field: Entry<'a>, values: Option<Vec<Entry<'a>>>, bounds: [Option<Entry<'a>>; 2] },
    Range { start: u64, stop: Option<u64> },
    Indices(Vec<u64>),
}

type Parse = for<'a> fn(&Table<'a>) -> Result<View<'a>, SpecError>;

const VIEWS: &[(&str, Parse)] = &[
    ("filter", filter),
    ("fold", fold),
    ("indices", indices),
    ("oversample", oversample),
    ("range", range),
    ("split", split),
    ("undersample", undersample),
];

fn split<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "fraction", "part", "shuffle", "stratify", "seed"])?;
    let entry = table.require("fraction")?;
    let fraction = entry.float().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
    Ok(View::Split {
        fraction: fraction.ok_or_else(|| entry.expected("a number from 0 to 1"))?,
        part: part(table)?,
        shuffle: shuffle(table)?,
        stratify: table.get("stratify").map(field_name).transpose()?,
    })
}

fn fold<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "k", "index", "part", "shuffle", "seed"])?;
    let k = table.require("k")?.int(2..=u64::from(u32::MAX))?;
    let index = table.require("index")?.int(0..=k - 1)?;
    Ok(View::Fold { k, index, part: part(table)?, shuffle: shuffle(table)? })
}

fn oversample<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "field", "seed"])?;
    Ok(View::Oversample { field: field_name(table.require("field")?)?, seed: seed(table)? })
}

fn undersample<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "field", "seed"])?;
    Ok(View::Undersample { field: field_name(table.require("field")?)?, seed: seed(table)? })
}

fn filter<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "field", "values", "min", "max"])?;
    let field = field_name(table.require("field")?)?;
    let values = table.maybe("values", Entry::list)?;
    let bounds = [table.get("min"), table.get("max")];
    if values.is_none() && bounds.iter().all(Option::is_none) {
        return Err(table.key.error("say which samples to keep, with values, min or max"));
    }
    Ok(View::Filter { field, values, bounds })
}

fn range<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "start", "stop"])?;
    let start = table.or("start", 0, |start| start.int(0..=u64::MAX))?;
    let stop = table.maybe("stop", |stop| stop.int(start..=u64::MAX))?;
    Ok(View::Range { start, stop })
}

fn indices<'a>(table: &Table<'a>) -> Result<View<'a>, SpecError> {
    table.allow(&["view", "indices"])?;
    let entries = table.require("indices")?.list()?;
    entries.iter().map(|entry| entry.int(0..=u64::MAX)).collect::<Result<_, _>>().map(View::Indices)
}

fn part(table: &Table) -> Result<Part, SpecError> {
    let entry = table.require("part")?;
    match entry.value.as_u64() {
        Some(0) => Ok(Part::Training),
        Some(1) => Ok(Part::Validation),
        _ => Err(entry.expected("0 for the training part or 1 for the validation part")),
    }
}

fn seed(table: &Table) -> Result<u64, SpecError> {
    table.or("seed", DEFAULT_SEED, |seed| seed.int(0..=u64::MAX))
}

/// The seed, if the view shuffles first.
fn shuffle(table: &Table) -> Result<Option<u64>, SpecError> {
    if let (None, Some(seed)) = (table.get("shuffle"), table.get("seed")) {
        return Err(seed.error("a seed does nothing here unless the view has shuffle = true"));
    }
    Ok(table.or("shuffle", false, Entry::bool)?.then_some(seed(table)?))
}

fn field_name(entry: Entry) -> Result<Entry, SpecError> {
    entry.str().map_err(|_| entry.expected("the name of a field"))?;
    Ok(entry)
}

impl<'a> View<'a> {
    pub fn parse(table: &Table<'a>) -> Result<View<'a>, SpecError> {
        table.require("view")?.choice(VIEWS)?(table)
    }

    /// `key` is where the view stands in the spec.
    pub fn apply(
        &self,
        key: &Key,
        selection: Selection,
        labels: &mut Labels,
    ) -> Result<Selection, SpecError> {
        let len = selection.len();
        let too_large = |key: Key, value: u64| {
            key.error(format!("{value} is too large for the {len} samples that this view is given"))
        };
        let shuffled = |seed: &Option<u64>| match *seed {
            Some(seed) => selection.clone().shuffled(seed),
            None => selection.clone(),
        };
        match self {
            View::Split { fraction, part, shuffle, stratify: None } => {
                Ok(shuffled(shuffle).split(*fraction, *part))
            }
            View::Split { fraction, part, shuffle, stratify: Some(field) } => {
                let selection = shuffled(shuffle);
                Ok(selection.stratified(&labels.read(field, &selection)?, *fraction, *part))
            }
            View::Fold { k, .. } if *k > len => Err(too_large(key.child("k"), *k)),
            View::Fold { k, index, part, shuffle } => Ok(shuffled(shuffle).fold(*k, *index, *part)),
            View::Oversample { field, seed } => {
                let filled = selection.oversample(&labels.read(field, &selection)?, *seed);
                filled
                    .map_err(|many| field.error(format!("{many}; name a field with fewer classes")))
            }
            View::Undersample { field, seed } => {
                Ok(selection.undersample(&labels.read(field, &selection)?, *seed))
            }
            View::Filter { field, values, bounds } => {
                let keeps = labels.test(field, values.as_deref(), bounds)?;
                Ok(selection.filter(labels.read(field, &selection)?.into_iter().map(keeps)))
            }
            View::Range { start, stop } => {
                let (name, largest) = stop.map_or(("start", *start), |stop| ("stop", stop));
                let range = selection.range(*start..stop.unwrap_or(len));
                range.ok_or_else(|| too_large(key.child(name), largest))
            }
            View::Indices(places) => selection.indices(places.clone()).ok_or_else(|| {
                let item = places.iter().position(|&place| place >= len).unwrap_or_default();
                too_large(key.child("indices").item(item), places[item])
            }),
        }
    }
}
