//! The batch keys that shape the plan, and which batch keys go together.

use ringfeed_plan::{
    BatchRule, Batching, Chunks, Dynamic, Last, MAX_ROWS, MAX_STAND_IN, MAX_WINDOW, Outliers,
    Overlong, Packing, Rules, Strategy, to_millionths,
};

use super::{Entry, SpecError, Table};

const DEFAULT_WINDOW: u32 = 10_000;

/// A group of steps is planned whole before its first batch can go.
const MAX_ACCUMULATE: u64 = 1 << 10;

/// The most entries in `sizes` and in `pad_to`.
const MAX_SHAPES: usize = 4096;

/// Positions in a row, and offsets into a packed batch, are int32.
const MAX_LENGTH: usize = i32::MAX as usize;

const KEYS: &[&str] = &[
    "size",
    "last",
    "key",
    "max_elements",
    "min_elements",
    "max_samples",
    "window",
    "outliers",
    "lengths",
    "length_field",
    "pad",
    "concat",
    "axis",
    "sizes",
    "rules",
    "strategy",
    "pad_to",
    "pack",
    "pack_fields",
    "overlong",
    "format",
    "accumulate",
];

/// Keys that exclude each other, and what to do. `axis` counts only as `"last"`.
const CONFLICTS: &[(&str, &str, &str)] = &[
    ("length_field", "pack", "rows are filled by the samples' real lengths; remove one of the two"),
    ("length_field", "pad_to", "that needs the samples' real lengths; remove one of the two"),
    ("pack", "max_elements", "a packed batch has batch.size rows; remove one of the two"),
    ("size", "max_elements", "remove one, or cap a dynamic batch with batch.max_samples"),
    ("pad_to", "pack", "packed rows have one length already; remove batch.pad_to"),
    ("axis", "pack", "packed batches have their rows first; remove batch.axis"),
    ("axis", "format", "the model takes the rows first; remove batch.axis"),
    ("concat", "pack", "packing lays the samples end to end already; remove batch.concat"),
    ("concat", "sizes", "a concatenated field has no fixed shape; remove one of the two"),
    ("concat", "rules", "a concatenated field has no fixed shape; remove one of the two"),
    ("concat", "axis", "a concatenated field has no batch axis; remove one of the two"),
    ("concat", "format", "the model takes rows; use batch.pack to do without padding"),
];

/// Keys that have no effect without one of some others.
const NEEDS: &[(&str, &[&str])] = &[
    ("min_elements", &["max_elements"]),
    ("max_samples", &["max_elements"]),
    ("outliers", &["max_elements"]),
    ("length_field", &["max_elements"]),
    ("window", &["max_elements", "pack"]),
    ("pack_fields", &["pack"]),
    ("overlong", &["pack"]),
    ("strategy", &["sizes", "rules"]),
];

/// The rules that `batch` sets by itself. The others are at their defaults.
pub(super) fn rules(batch: &Table<'_>) -> Result<Rules, SpecError> {
    batch.allow(KEYS)?;
    check_company(batch)?;
    let batching = batching(batch)?;
    let lasts = [("keep", Last::Keep), ("drop", Last::Drop), ("pad", Last::Pad)];
    let last = batch.or("last", Last::Keep, |word| word.choice(&lasts))?;
    if last == Last::Pad && batching.size().is_none() {
        let why = "\"pad\" needs a fixed batch.size; batch.sizes pads the rows of dynamic batches";
        return Err(batch.key.child("last").error(why));
    }
    let rules = Rules {
        last,
        accumulate: batch.or("accumulate", 1, |n| n.int(1..=MAX_ACCUMULATE))?,
        chunks: chunks(batch)?,
        pad_to: batch.or("pad_to", Vec::new(), |list| ascending(list, MAX_LENGTH))?,
        stand_in: batch.get("length_field").is_some(),
        ..Rules::of(batching)
    };
    match (batching, rules.pad_to.first()) {
        (Batching::Dynamic(Dynamic { max_elements, .. }), Some(&least))
            if least as u64 > max_elements =>
        {
            Err(batch.key.child("pad_to").error(format!(
                "its least length ({least}) is more than batch.max_elements ({max_elements}), \
                 so every sample would be an outlier"
            )))
        }
        (Batching::Packed(Packing { length, size, .. }), _) => {
            let rows = rules.chunks.as_ref().map_or(size as usize, Chunks::largest);
            if rows * length > MAX_LENGTH {
                return Err(batch.key.child("pack").error(format!(
                    "{rows} rows of {length} are more than the {MAX_LENGTH} elements that \
                     cu_seqlens can count; use fewer or shorter rows"
                )));
            }
            Ok(rules)
        }
        _ => Ok(rules),
    }
}

pub(super) fn is_batch_last(batch: &Table<'_>) -> Result<bool, SpecError> {
    batch.or("axis", false, |word| word.choice(&[("first", false), ("last", true)]))
}

fn check_company(batch: &Table<'_>) -> Result<(), SpecError> {
    let batch_last = is_batch_last(batch)?;
    let has = |name: &str| match batch.get(name) {
        Some(_) if name == "axis" => batch_last,
        Some(entry) if name == "concat" => entry.value.as_object().is_none_or(|t| !t.is_empty()),
        entry => entry.is_some(),
    };
    if let Some((name, other, advice)) = CONFLICTS.iter().find(|(a, b, _)| has(a) && has(b)) {
        let this = if *name == "axis" { "\"last\" " } else { "" };
        let value = if *other == "axis" { " = \"last\"" } else { "" };
        let why = format!("{this}cannot go with batch.{other}{value}: {advice}");
        return Err(batch.key.child(name).error(why));
    }
    match NEEDS.iter().find(|(name, others)| has(name) && !others.iter().any(|other| has(other))) {
        Some((name, others)) => {
            let others = others.join(" or batch.");
            let why = format!("has no effect without batch.{others}; set that, or remove this key");
            Err(batch.key.child(name).error(why))
        }
        None => Ok(()),
    }
}

fn batching(batch: &Table<'_>) -> Result<Batching, SpecError> {
    let window = batch.or("window", DEFAULT_WINDOW, |n| n.int(1..=MAX_WINDOW))?;
    if let Some(max) = batch.get("max_elements") {
        let elements = |n: &Entry<'_>| match batch.get("length_field") {
            Some(_) => millionths(n),
            // A cost that overflows stops at u64::MAX, which must be over every budget.
            None => n.int(1..=i64::MAX as u64),
        };
        let (max_elements, min_elements) =
            (elements(&max)?, batch.maybe("min_elements", elements)?);
        if let Some(min) = batch.get("min_elements").filter(|_| min_elements > Some(max_elements)) {
            let why = format!("{} is less than batch.min_elements ({})", max.value, min.value);
            return Err(max.error(why));
        }
        let outliers =
            [("keep", Outliers::Keep), ("drop", Outliers::Drop), ("error", Outliers::Error)];
        return Ok(Batching::Dynamic(Dynamic {
            max_elements,
            min_elements,
            max_samples: batch.or("max_samples", MAX_ROWS, |n| n.int(1..=MAX_ROWS))?,
            window,
            outliers: batch.or("outliers", Outliers::Keep, |word| word.choice(&outliers))?,
        }));
    }
    let pack = batch.maybe("pack", |n| n.int(1..=MAX_LENGTH))?;
    let Some(size) = batch.maybe("size", |n| n.int(1..=MAX_ROWS))? else {
        return Err(batch.key.child("size").error(match pack {
            Some(_) => "this key is required with batch.pack, and counts the rows of a batch",
            None => "this key is required, unless batch.max_elements is set",
        }));
    };
    let Some(length) = pack else { return Ok(Batching::Fixed { size }) };
    let choices =
        [("error", Overlong::Error), ("split", Overlong::Split), ("truncate", Overlong::Truncate)];
    let overlong = batch.or("overlong", Overlong::Error, |word| word.choice(&choices))?;
    Ok(Batching::Packed(Packing { length, size, window, overlong }))
}

/// A bound in the unit of `length_field`.
fn millionths(bound: &Entry<'_>) -> Result<u64, SpecError> {
    let parts = bound.value.as_f64().and_then(to_millionths).filter(|&parts| parts > 0);
    parts.ok_or_else(|| bound.expected(format!("a number from 0.000001 to {MAX_STAND_IN:e}")))
}

fn chunks(batch: &Table<'_>) -> Result<Option<Chunks>, SpecError> {
    let entries = batch.or("rules", Vec::new(), Entry::list)?;
    let rule = |entry: &Entry<'_>| {
        entry.str()?.parse::<BatchRule>().map_err(|why| {
            let text: String = entry.value.to_string().chars().take(64).collect();
            entry.error(format!("in {text}: {why}"))
        })
    };
    let rules = entries.iter().map(rule).collect::<Result<Vec<_>, _>>()?;
    let (origin, sizes) = match (batch.get("sizes"), batch.get("rules")) {
        (Some(list), _) => (list.key.clone(), ascending(&list, MAX_ROWS as usize)?),
        (None, Some(list)) => {
            (list.key, rules.iter().flat_map(BatchRule::sizes).copied().collect())
        }
        (None, None) => return Ok(None),
    };
    let strategies = [("smallest", Strategy::Smallest), ("fewest", Strategy::Fewest)];
    let strategy = batch.or("strategy", Strategy::Smallest, |word| word.choice(&strategies))?;
    let mut chunks = Chunks::new(sizes, strategy).map_err(|why| origin.error(why))?;
    for (rule, entry) in rules.into_iter().zip(&entries) {
        chunks.add_rule(rule).map_err(|why| entry.error(why))?;
    }
    Ok(Some(chunks))
}

/// A list of positive integers, sorted and without repeats.
fn ascending(list: &Entry<'_>, largest: usize) -> Result<Vec<usize>, SpecError> {
    let entries = list.list()?;
    if !(1..=MAX_SHAPES).contains(&entries.len()) {
        let found = entries.len();
        return Err(list.error(format!("expected 1 to {MAX_SHAPES} integers, found {found}")));
    }
    let mut numbers = entries.iter().map(|n| n.int(1..=largest)).collect::<Result<Vec<_>, _>>()?;
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}
