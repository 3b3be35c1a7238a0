//! What a scan finds in each column, and the type that follows from that.

use ringfeed_source::DType;
use serde::{Deserialize, Serialize};

use super::scalar::Scalar;
use crate::sources::report::Tally;
use crate::sources::widen;

/// Up to one value in this many, or a single one, is taken for a fault and not for a mixed column.
const STRAY_SHARE: u64 = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    /// The rows whose values were counted.
    pub rows: u64,
    pub columns: Vec<Seen>,
    /// The columns that the spec leaves out.
    pub others: Tally,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Seen {
    pub name: String,
    /// Its place in a file with a header.
    pub position: usize,
    pub counts: Vec<Count>,
}

/// In the order in which one gives way to the next within a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Element {
    Bool,
    Int,
    /// An integer with leading zeros.
    Padded,
    Big,
    Float,
    /// A number with another decimal mark, or with marks between its thousands.
    Marked,
}

impl Element {
    #[inline(always)]
    pub fn of(scalar: Scalar<'_>) -> Element {
        match scalar {
            Scalar::Bool(_) => Element::Bool,
            Scalar::Int(_) => Element::Int,
            Scalar::Big(_) => Element::Big,
            Scalar::Float(_) => Element::Float,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Class {
    Null,
    Text,
    Nested,
    EmptyList,
    /// With the number of axes.
    Grid(Element, u8),
    /// The same with nulls in it, until [`Seen::settled`] makes it another.
    Holed(Element, u8),
}

/// The values of one class in a column.
#[derive(Clone, Serialize, Deserialize)]
pub struct Count {
    pub class: Class,
    pub rows: u64,
    /// The shard and the line of the first.
    pub first: (usize, u64),
    /// The extents in which they all agree.
    pub shape: Vec<Option<usize>>,
}

impl Seen {
    #[inline]
    pub fn add(&mut self, class: Class, shape: &[usize], line: u64) {
        let shape = shape.iter().copied().map(Some);
        match self.counts.iter_mut().find(|count| count.class == class) {
            Some(count) => {
                count.rows += 1;
                widen(&mut count.shape, shape);
            }
            None => {
                self.counts.push(Count { class, rows: 1, first: (0, line), shape: shape.collect() })
            }
        }
    }

    fn absorb(&mut self, new: Count) {
        match self.counts.iter_mut().find(|count| count.class == new.class) {
            Some(count) => {
                count.rows += new.rows;
                widen(&mut count.shape, new.shape);
            }
            None => self.counts.push(new),
        }
    }

    /// Takes in the same column of a later shard.
    pub fn merge(&mut self, other: &Seen, shard: usize) {
        for new in &other.counts {
            self.absorb(Count { first: (shard, new.first.1), ..new.clone() });
        }
    }

    /// Lists with nulls in them are arrays if something stands in for those, and else nested data.
    pub fn settled(mut self, fills_items: bool) -> Seen {
        for count in std::mem::take(&mut self.counts) {
            let class = match count.class {
                Class::Holed(element, rank) if fills_items => Class::Grid(element, rank),
                Class::Holed(..) => Class::Nested,
                class => class,
            };
            self.absorb(Count { class, ..count });
        }
        self
    }

    pub fn rows(&self, is_counted: impl Fn(Class) -> bool) -> u64 {
        self.counts.iter().filter(|count| is_counted(count.class)).map(|count| count.rows).sum()
    }

    /// The count of such values and where the first is, if there are any.
    pub fn find(&self, is_counted: impl Fn(Class) -> bool) -> Option<(u64, (usize, u64))> {
        let first = self.counts.iter().find(|count| is_counted(count.class))?.first;
        Some((self.rows(is_counted), first))
    }

    /// The type that a value calls for. Integers give way to any floats among them.
    fn type_of(&self, class: Class) -> Option<Type> {
        let has = |element, rank| self.rows(|class| class == Class::Grid(element, rank)) > 0;
        Some(match class {
            Class::Null | Class::EmptyList => return None,
            Class::Text => Type::Text,
            Class::Grid(Element::Bool, rank) => Type::Numbers(DType::Bool, rank),
            Class::Grid(_, rank) if has(Element::Float, rank) => Type::Numbers(DType::F64, rank),
            Class::Nested | Class::Holed(..) | Class::Grid(Element::Big, _) => Type::Json,
            Class::Grid(_, rank) => Type::Numbers(DType::I64, rank),
        })
    }

    /// Whether a value is of the type `kind`.
    pub fn agrees(&self, class: Class, kind: Type) -> bool {
        match class {
            Class::EmptyList => matches!(kind, Type::Json | Type::Numbers(_, 1..)),
            _ => self.type_of(class) == Some(kind),
        }
    }

    /// The type that the most values have, unless all are nulls and empty lists.
    pub fn commonest(&self) -> Option<Type> {
        let types = self.counts.iter().filter_map(|count| self.type_of(count.class));
        types.max_by_key(|&kind| self.rows(|class| self.agrees(class, kind)))
    }

    /// Whether so many of the column's values are few enough to be faults.
    pub fn are_strays(&self, rows: u64) -> bool {
        let all = self.rows(|class| class != Class::Null);
        2 * rows < all && rows <= (all / STRAY_SHARE).max(1)
    }
}

/// What a column is read as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Type {
    Text,
    Json,
    /// bool, int64 or float64, and the number of axes.
    Numbers(DType, u8),
}

impl std::fmt::Display for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Type::Text => f.write_str("text"),
            Type::Json => f.write_str("json"),
            Type::Numbers(dtype, 0) => write!(f, "{dtype}"),
            Type::Numbers(dtype, 1) => write!(f, "a list of {dtype}"),
            Type::Numbers(dtype, rank) => write!(f, "an array of {dtype} on {rank} axes"),
        }
    }
}
