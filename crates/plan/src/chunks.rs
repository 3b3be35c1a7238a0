//! Cutting a batch into chunks of allowed row counts, for models that are compiled for each shape.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, iter};

/// The most rows that a batch or a chunk may have. Its indices alone then take 128 MiB.
pub const MAX_ROWS: u32 = 1 << 24;

/// Bounds the table that [`Strategy::Fewest`] builds: the number of sizes times the largest.
const MAX_SEARCH: usize = 1 << 22;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChunksError {
    #[error("expected a rule such as \"5:2,2,2\": a batch's rows, a colon, and its chunks' rows")]
    Syntax,
    #[error("each number of a rule must be an integer from 1 to {MAX_ROWS}")]
    Number,
    #[error("the chunks have {sum} rows, too few for a batch of {batch}")]
    Short { batch: usize, sum: usize },
    #[error("the padding ({padding}) must be less than the last size ({last}); drop a chunk")]
    Padding { padding: usize, last: usize },
    #[error("a chunk of {0} rows is not allowed; add {0} to batch.sizes")]
    NotAllowed(usize),
    #[error("expected at least one size, each from 1 to {MAX_ROWS}")]
    Sizes,
    #[error(
        "with strategy = \"fewest\", the number of sizes times the largest may be at most \
         {MAX_SEARCH}; list fewer or smaller sizes"
    )]
    Search,
}

/// The chunks for a batch of one size, written `5:2,2,2`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchRule {
    batch: usize,
    sizes: Vec<usize>,
}

impl BatchRule {
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The padding rows, which are all in the last chunk.
    pub fn padding(&self) -> usize {
        self.sizes.iter().sum::<usize>() - self.batch
    }
}

impl FromStr for BatchRule {
    type Err = ChunksError;

    fn from_str(text: &str) -> Result<BatchRule, ChunksError> {
        let number = |text: &str| {
            let digits = Some(text.trim()).filter(|text| !text.starts_with('+'));
            let number = digits.and_then(|digits| digits.parse().ok());
            number.filter(|n| (1..=MAX_ROWS as usize).contains(n)).ok_or(ChunksError::Number)
        };
        let halves = text.split_once(':').filter(|(_, sizes)| !sizes.is_empty());
        let (batch, sizes) = halves.ok_or(ChunksError::Syntax)?;
        let batch = number(batch)?;
        let sizes = sizes.split(',').map(number).collect::<Result<Vec<_>, _>>()?;
        let (sum, last) = (sizes.iter().sum::<usize>(), sizes[sizes.len() - 1]);
        match sum.checked_sub(batch) {
            None => Err(ChunksError::Short { batch, sum }),
            Some(padding) if padding >= last => Err(ChunksError::Padding { padding, last }),
            Some(_) => Ok(BatchRule { batch, sizes }),
        }
    }
}

impl fmt::Display for BatchRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let padding = self.padding();
        write!(f, "BatchRule(batchSize={}, sizes={sizes}, lastPadding={padding})", self.batch)
    }
}

/// How a batch is cut where no rule names its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// Its own size if that is allowed, else the smallest, repeated.
    #[default]
    Smallest,
    /// The fewest chunks, then the least padding, largest first.
    Fewest,
}

/// The allowed row counts, and how a batch of any size is made of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunks {
    /// Ascending, and not empty.
    sizes: Vec<usize>,
    rules: Arc<BTreeMap<usize, BatchRule>>,
    /// For [`Strategy::Fewest`]. Entry `n` is the least number of chunks that together fall `n`
    /// rows short of as many of the largest size, or `u32::MAX` if none do.
    shortfalls: Option<Arc<[u32]>>,
}

impl Chunks {
    pub fn new(mut sizes: Vec<usize>, strategy: Strategy) -> Result<Chunks, ChunksError> {
        sizes.sort_unstable();
        sizes.dedup();
        let largest = match (sizes.first(), sizes.last()) {
            (Some(1..), Some(&largest)) if largest <= MAX_ROWS as usize => largest,
            _ => return Err(ChunksError::Sizes),
        };
        let shortfalls = match strategy {
            Strategy::Smallest => None,
            Strategy::Fewest if sizes.len() * largest > MAX_SEARCH => {
                return Err(ChunksError::Search);
            }
            Strategy::Fewest => {
                let mut table = vec![u32::MAX; largest];
                table[0] = 0;
                for gap in sizes.iter().map(|size| largest - size) {
                    for short in gap..largest {
                        table[short] = table[short].min(table[short - gap].saturating_add(1));
                    }
                }
                Some(table.into())
            }
        };
        Ok(Chunks { sizes, rules: Arc::default(), shortfalls })
    }

    /// Sets the rule for a batch size, in place of any earlier one.
    pub fn add_rule(&mut self, rule: BatchRule) -> Result<(), ChunksError> {
        if let Some(&size) = rule.sizes.iter().find(|&&size| !self.allows(size)) {
            return Err(ChunksError::NotAllowed(size));
        }
        Arc::make_mut(&mut self.rules).insert(rule.batch, rule);
        Ok(())
    }

    fn allows(&self, size: usize) -> bool {
        self.sizes.binary_search(&size).is_ok()
    }

    pub(crate) fn smallest(&self) -> usize {
        self.sizes[0]
    }

    pub fn largest(&self) -> usize {
        self.sizes[self.sizes.len() - 1]
    }

    /// The length of [`cut`](Chunks::cut), without the search.
    pub fn count(&self, batch: usize) -> usize {
        match self.rules.get(&batch) {
            Some(rule) => rule.sizes.len(),
            None if batch == 0 || self.allows(batch) => 1,
            None if self.shortfalls.is_some() => batch.div_ceil(self.largest()),
            None => batch.div_ceil(self.smallest()),
        }
    }

    /// The rows of each chunk of a batch of `batch` real rows. An empty batch has one chunk.
    pub fn cut(&self, batch: usize) -> Vec<usize> {
        match (self.rules.get(&batch), &self.shortfalls) {
            (Some(rule), _) => rule.sizes.clone(),
            _ if self.allows(batch) => vec![batch],
            (_, Some(shortfalls)) if batch > 0 => self.fewest(batch, shortfalls),
            _ => iter::repeat_n(self.smallest(), self.count(batch)).collect(),
        }
    }

    /// Starts from chunks of the largest size alone, and takes away as many rows as can be spared.
    fn fewest(&self, batch: usize, shortfalls: &[u32]) -> Vec<usize> {
        let (largest, count) = (self.largest(), self.count(batch));
        let reachable = |short: usize, chunks: usize| shortfalls[short] as usize <= chunks;
        let spare = count * largest - batch;
        let mut short = (0..=spare).rfind(|&short| reachable(short, count)).unwrap_or(0);
        let chunk = |after: usize| {
            let mut gaps = self.sizes.iter().rev().map(|size| largest - size);
            let gap = gaps.find(|&gap| gap <= short && reachable(short - gap, after)).unwrap_or(0);
            short -= gap;
            largest - gap
        };
        (0..count).rev().map(chunk).collect()
    }
}
