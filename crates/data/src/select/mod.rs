//! The `select` key: index views, applied to a source or to each source of a mix.

mod labels;
pub mod one_field;
#[cfg(test)]
mod tests;
mod view;

use ringfeed_plan::{Order, Selection};
use ringfeed_protocol::spec::{Entry, Key, SpecError, Table};
use ringfeed_source::Source;

use self::labels::Labels;
use self::view::View;

/// Each view costs a little at every position of every epoch.
const MAX_VIEWS: usize = 64;

/// A stream's views, checked as far as is possible without its data.
pub struct Views<'a> {
    key: Key,
    views: Vec<(Table<'a>, View<'a>)>,
}

impl<'a> Views<'a> {
    pub fn parse(select: &Entry<'a>) -> Result<Views<'a>, SpecError> {
        let example = "a list of views, such as [{ view = \"split\", fraction = 0.9, part = 0 }]";
        let entries = select.list().map_err(|_| select.expected(example))?;
        if entries.len() > MAX_VIEWS {
            let count = entries.len();
            return Err(select.error(format!("there are {count} views; the limit is {MAX_VIEWS}")));
        }
        let view = |entry: &Entry<'a>| Ok((entry.table()?, View::parse(&entry.table()?)?));
        let views = entries.iter().map(view).collect::<Result<_, _>>()?;
        Ok(Views { key: select.key.clone(), views })
    }

    /// The order of `source`, which has no ops yet. `mix` has the length and the weight of each of
    /// its sources, if it is a mix.
    pub fn order(
        &self,
        source: &mut dyn Source,
        mix: Option<Vec<(u64, f64)>>,
    ) -> Result<Order, SpecError> {
        let Some(shares) = mix else {
            let len = source.len();
            return self.select(source, 0, len).map(Order::selected);
        };
        let sources = Key::of(&["source", "sources"]);
        let (mut members, mut first) = (Vec::new(), 0);
        for (member, (len, weight)) in shares.into_iter().enumerate() {
            let name = sources.item(member);
            let selection = match len {
                0 => Selection::all(0),
                _ => self.select(source, first, len).map_err(
                    |SpecError { key, message, .. }| key.error(format!("in {name}, {message}")),
                )?,
            };
            // Passing over it would change the other sources' shares unnoticed.
            if selection.is_empty() && weight > 0.0 {
                return Err(self.key.error(format!(
                    "no sample of {name} is left to mix; select more, or give it the weight 0"
                )));
            }
            members.push((selection, weight));
            first += len;
        }
        Order::mix(members).ok_or_else(|| sources.error("together they have too many samples"))
    }

    /// What the views leave of the `len` samples from `first` on.
    fn select(
        &self,
        source: &mut dyn Source,
        first: u64,
        len: u64,
    ) -> Result<Selection, SpecError> {
        let mut labels = Labels { source, first };
        self.views.iter().try_fold(Selection::all(len), |selection, (table, view)| {
            view.apply(&table.key, selection, &mut labels)
        })
    }
}
