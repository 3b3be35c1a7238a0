//! Working out shapes after the ops from what the source and its sizes tell.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem;

use ringfeed_array::Field;
use ringfeed_protocol::outline::LengthTable;
use ringfeed_protocol::spec::{Key, SpecError};
use ringfeed_source::Source;

use super::sizes::Sizes;
use super::{add_field, varying};
use crate::ops::{Origin, Trace};

pub struct Facts<'a> {
    source: &'a mut dyn Source,
    key: Key,
    /// By root and axis, once asked for; `None` if only loading can tell.
    columns: HashMap<(usize, usize), Option<Vec<u32>>>,
    /// A root whose first extent is known only up to the cap.
    capped: Option<Origin>,
}

impl<'a> Facts<'a> {
    pub fn new(source: &'a mut dyn Source, key: Key) -> Facts<'a> {
        Facts { source, key, columns: HashMap::new(), capped: None }
    }

    /// Checks `sizes` against what is known of the key field, and takes from them what is not.
    pub fn learn(
        &mut self,
        sizes: &Sizes,
        (key, origin): &(Field, Origin),
    ) -> Result<(), SpecError> {
        if sizes.is_empty() {
            return Ok(());
        }
        let given = self.source.fields().get(origin.root).cloned();
        if given.is_none() {
            self.capped = Some(*origin);
        }
        let field = given.as_ref().unwrap_or(key);
        sizes.check_rank(field)?;
        for (axis, fixed) in field.shape.iter().enumerate() {
            if fixed.is_none() {
                self.column(origin.root, axis)?;
            }
            let known = self.columns.get(&(origin.root, axis)).and_then(Option::as_ref);
            if fixed.is_some() || known.is_some() {
                let actual = |sample: usize| fixed.or_else(|| Some(known?[sample] as usize));
                sizes.check(field, axis, usize::MAX, actual, self.source)?;
            } else {
                self.columns.insert((origin.root, axis), sizes.column(axis, self.source.len())?);
            }
        }
        Ok(())
    }

    pub fn table(mut self, trace: &Trace) -> Result<LengthTable, SpecError> {
        let mut table = LengthTable { kept: self.kept(trace)?, ..LengthTable::default() };
        for (position, (field, origin)) in trace.fields.iter().enumerate() {
            let later = &trace.fields[position + 1..];
            let is_shared = later.iter().any(|(_, other)| other.root == origin.root);
            let columns = varying(field).map(|axis| {
                // The last field to need a column takes it, since fresh memory is the main cost.
                let Some(column) = self.uncut(*origin, axis)? else { return Ok(None) };
                let mut column = if is_shared { column.clone() } else { mem::take(column) };
                if let (0, Ok(cap)) = (axis, u32::try_from(origin.cap)) {
                    column.iter_mut().for_each(|extent| *extent = cap.min(*extent));
                }
                Ok(Some(column))
            });
            add_field(&mut table, field, columns.collect::<Result<_, SpecError>>()?);
        }
        Ok(table)
    }

    fn kept(&mut self, trace: &Trace) -> Result<Option<Vec<bool>>, SpecError> {
        let mut kept = None;
        for (origin, bounds) in &trace.filters {
            let Some(lengths) = self.uncut(*origin, 0)? else { return Ok(None) };
            let kept = kept.get_or_insert_with(|| vec![true; lengths.len()]);
            for (kept, &length) in kept.iter_mut().zip(&*lengths) {
                *kept &= bounds.contains(&origin.cap.min(length as usize));
            }
        }
        Ok(kept)
    }

    /// The extents of `origin`'s root on `axis`, if cutting them gives those of `origin`.
    fn uncut(&mut self, origin: Origin, axis: usize) -> Result<Option<&mut Vec<u32>>, SpecError> {
        let is_beyond = |known: Origin| known.root == origin.root && origin.cap > known.cap;
        if axis == 0 && self.capped.is_some_and(is_beyond) {
            return Ok(None);
        }
        self.column(origin.root, axis)
    }

    fn column(&mut self, root: usize, axis: usize) -> Result<Option<&mut Vec<u32>>, SpecError> {
        Ok(match self.columns.entry((root, axis)) {
            Entry::Occupied(entry) => entry.into_mut().as_mut(),
            Entry::Vacant(_) if root >= self.source.fields().len() => None,
            Entry::Vacant(entry) => {
                let column = self.source.extents(root, axis);
                entry.insert(column.map_err(|error| self.key.error(error))?).as_mut()
            }
        })
    }
}
