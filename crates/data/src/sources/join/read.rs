//! Reading the samples of joined sources, each source's share of a group at once.

use std::iter::repeat_n;
use std::path::Path;

use ringfeed_plan::Digest;
use ringfeed_protocol::spec::Table;
use ringfeed_source::{Field, Index, Lookahead, Rows, SampleError, Source};

use super::fields;
use crate::buffer::Buffer;
use crate::files::Object;
use crate::sources::gate::Gate;
use crate::sources::npy::MAX_ROWS;
use crate::sources::probe::Probe;
use crate::sources::starts::Starts;
use crate::sources::{Builtin, CLASS_FIELD, Opened, open_table};

/// The most that is staged at a time, which the processor's cache holds until it is dealt out. A
/// sample over half of this is loaded alone, and so in place.
const STAGED_BYTES: usize = 256 << 10;

struct Member {
    source: Box<dyn Builtin>,
    /// One for each of its own fields.
    routes: Vec<Route>,
    /// Its samples in the group being read, and their rows.
    indices: Vec<u64>,
    rows: Vec<usize>,
}

/// How a source's field gets into the caller's rows.
struct Route {
    own: Field,
    /// Its position among the joined fields.
    to: usize,
    /// Whether the joined field has a fixed shape.
    has_column: bool,
    /// What each label becomes, if the classes are numbered anew.
    labels: Option<Vec<i64>>,
    staged: Buffer,
    is_staged: bool,
}

struct Joined {
    members: Vec<Member>,
    starts: Starts,
    fields: Vec<Field>,
    classes: Vec<String>,
    warnings: Vec<String>,
}

pub fn open(table: &Table, index: Index, gate: &Gate) -> Opened {
    let opened = super::members(table, &index)?.into_iter();
    let opened = opened.map(|(table, index)| Ok((open_table(&table, index, gate)?, table.key)));
    let (sources, keys): (Vec<_>, Vec<_>) = opened.collect::<Result<_, _>>()?;
    let mut fields = sources[0].fields().to_vec();
    let positions = sources
        .iter()
        .zip(&keys)
        .map(|(source, key)| fields::merge(&mut fields, &keys[0], source.fields(), key));
    let positions = positions.collect::<Result<Vec<_>, _>>()?;
    let starts = Starts::of(sources.iter().map(|source| source.len()));
    if starts.total() > MAX_ROWS {
        return Err(table.key.error(format!("the sources have more than {MAX_ROWS} samples")));
    }
    let classes = fields::classes(&sources.iter().map(|s| s.classes()).collect::<Vec<_>>());
    let mut warnings: Vec<_> = sources.iter().flat_map(|source| source.warnings()).collect();
    if sources.iter().any(|source| source.classes() != classes) {
        warnings.push(format!(
            "the sources' classes differ, so labels count through all {} in sorted order; give \
             every source the same list `classes` to choose the order",
            classes.len()
        ));
    }
    let member = |(source, positions): (Box<dyn Builtin>, Vec<usize>)| {
        let route = |(own, to): (&Field, usize)| Route {
            own: own.clone(),
            to,
            has_column: fields[to].is_fixed(),
            labels: fields::relabelling(source.classes(), &classes)
                .filter(|_| own.name == CLASS_FIELD),
            staged: Buffer::default(),
            is_staged: false,
        };
        let routes = source.fields().iter().zip(positions).map(route).collect();
        Member { source, routes, indices: Vec::new(), rows: Vec::new() }
    };
    let members = sources.into_iter().zip(positions).map(member).collect();
    Ok(Box::new(Joined { members, starts, fields, classes, warnings }))
}

impl Member {
    fn load(&mut self, outer: &mut dyn Rows) -> Result<(), SampleError> {
        let fixed = self.routes.iter().filter_map(|route| route.own.fixed_bytes());
        let most = (STAGED_BYTES / fixed.fold(1, usize::saturating_add)).max(1);
        for (indices, rows) in self.indices.chunks(most).zip(self.rows.chunks(most)) {
            self.routes.iter_mut().for_each(|route| route.is_staged = false);
            self.source.get_into(indices, &mut Share { outer, routes: &mut self.routes, rows })?;
            for route in self.routes.iter_mut().filter(|route| route.is_staged) {
                route.deal(rows, outer)?;
            }
        }
        Ok(())
    }
}

impl Route {
    fn size(&self) -> usize {
        self.own.fixed_bytes().expect("only a field of fixed shape has a column")
    }

    fn stage(&mut self, count: usize) -> &mut [u8] {
        self.is_staged = true;
        self.staged.room(count * self.size())
    }

    /// Copies what is staged into `rows` of `outer`.
    fn deal(&mut self, rows: &[usize], outer: &mut dyn Rows) -> Result<(), SampleError> {
        if let Some(labels) = &self.labels {
            let staged = self.staged.room::<i64>(rows.len());
            staged.iter_mut().for_each(|label| *label = labels[*label as usize]);
        }
        let (size, shape) = (self.size(), self.own.fixed_shape().unwrap_or_default());
        let staged = |position: usize| &self.staged.all::<u8>()[position * size..][..size];
        if self.has_column {
            let column = outer.column(self.to);
            for (position, row) in rows.iter().enumerate() {
                column[row * size..][..size].copy_from_slice(staged(position));
            }
        } else {
            for (position, &row) in rows.iter().enumerate() {
                outer.row(row, self.to, &shape)?.copy_from_slice(staged(position));
            }
        }
        self.staged.trim();
        Ok(())
    }
}

/// Some of the caller's rows, in ascending order, as one source sees them.
struct Share<'a> {
    outer: &'a mut dyn Rows,
    routes: &'a mut [Route],
    rows: &'a [usize],
}

impl Rows for Share<'_> {
    fn column(&mut self, field: usize) -> &mut [u8] {
        let (route, first, count) = (&mut self.routes[field], self.rows[0], self.rows.len());
        let is_run = self.rows[count - 1] - first == count - 1;
        if is_run && route.has_column && route.labels.is_none() {
            let size = route.size();
            return &mut self.outer.column(route.to)[first * size..][..count * size];
        }
        route.stage(count)
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let route = &mut self.routes[field];
        if route.labels.is_some() {
            let size = route.size();
            return Ok(&mut route.stage(self.rows.len())[row * size..][..size]);
        }
        self.outer.row(self.rows[row], route.to, shape)
    }

    fn wants(&self, field: usize) -> bool {
        self.outer.wants(self.routes[field].to)
    }
}

impl Joined {
    /// The error of the first of `indices` that cannot be loaded alone.
    fn first_error(&mut self, indices: &[u64]) -> Option<SampleError> {
        indices.iter().find_map(|&index| {
            let (member, index) = self.starts.locate(index);
            let source = &mut *self.members[member].source;
            Probe::new(source.fields()).load(source, &[index]).err()
        })
    }
}

impl Source for Joined {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.starts.total()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for member in &mut self.members {
            member.indices.clear();
            member.rows.clear();
        }
        for (row, &index) in indices.iter().enumerate() {
            let (member, index) = self.starts.locate(index);
            self.members[member].indices.push(index);
            self.members[member].rows.push(row);
        }
        let mut busy = self.members.iter_mut().filter(|member| !member.rows.is_empty());
        let outcome = busy.try_for_each(|member| member.load(rows));
        // A later source may have an earlier sample that fails too.
        outcome.map_err(|error| self.first_error(indices).unwrap_or(error))
    }

    fn name(&self, index: u64) -> String {
        let (member, index) = self.starts.locate(index);
        self.members[member].source.name(index)
    }

    fn origin(&self, index: u64) -> Option<&Path> {
        let (member, index) = self.starts.locate(index);
        self.members[member].source.origin(index)
    }

    fn lookahead(&self) -> Lookahead {
        let all = self.members.iter().map(|member| member.source.lookahead());
        let block_rows = all.clone().map(|own| own.block_rows).filter(|&rows| rows > 0).min();
        Lookahead { each: all.clone().any(|own| own.each), block_rows: block_rows.unwrap_or(0) }
    }

    fn expect(&mut self, indices: &[u64]) {
        for &index in indices {
            let (member, index) = self.starts.locate(index);
            self.members[member].source.expect(&[index]);
        }
    }

    fn request(&mut self, index: u64) {
        let (member, index) = self.starts.locate(index);
        self.members[member].source.request(index);
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn blocks(&self) -> Vec<u64> {
        let own = |Member { source, .. }: &Member| match source.blocks() {
            none if none.is_empty() => vec![source.len()],
            blocks => blocks,
        };
        self.members.iter().flat_map(own).collect()
    }

    fn shuffle_blocks(&self) -> u64 {
        self.members.iter().map(|member| member.source.shuffle_blocks()).max().unwrap_or(0)
    }

    fn extents(&mut self, field: usize, axis: usize) -> Result<Option<Vec<u32>>, SampleError> {
        let mut out = Vec::with_capacity(self.len() as usize);
        for Member { source, routes, .. } in &mut self.members {
            let own = routes.iter().position(|route| route.to == field);
            let own = own.expect("every source has every field");
            match routes[own].own.shape[axis].map(u32::try_from) {
                Some(Ok(extent)) => out.extend(repeat_n(extent, source.len() as usize)),
                None if let Some(extents) = source.extents(own, axis)? => out.extend(extents),
                _ => return Ok(None),
            }
        }
        Ok(Some(out))
    }
}

impl Builtin for Joined {
    fn files(&self, visit: &mut dyn FnMut(&Path)) {
        self.members.iter().for_each(|member| member.source.files(visit));
    }

    fn remote_objects(&self, visit: &mut dyn FnMut(&Object)) {
        self.members.iter().for_each(|member| member.source.remote_objects(visit));
    }

    fn fingerprint(&self, digest: &mut Digest) {
        self.members.iter().for_each(|member| member.source.fingerprint(digest));
    }

    fn is_probed(&self, index: u64) -> bool {
        let (member, index) = self.starts.locate(index);
        self.members[member].source.is_probed(index)
    }
}
