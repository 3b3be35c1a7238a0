//! The keys of a `python` op.

use ringfeed_protocol::message::MAX_SEATS;
use ringfeed_protocol::spec::{Entry, Recipe, SpecError, Table};

const MAX_WORKERS: usize = MAX_SEATS as usize;

const KEYS: &[&str] =
    &["op", "fn", "args", "deterministic", "version", "workers", "field", "output"];

pub struct Keys<'a> {
    /// The op's place in the list.
    pub position: usize,
    /// `module:name`. For a callable in a dict, it is only a label.
    pub function: &'a str,
    /// A table, as JSON. Those of a dict stay in the trainer.
    pub args: Option<String>,
    pub workers: Option<usize>,
    pub(super) table: Table<'a>,
    pub(super) is_deterministic: bool,
    pub(super) has_version: bool,
}

/// The `python` ops of `recipe`.
pub fn keys(recipe: &Recipe) -> Result<Vec<Keys<'_>>, SpecError> {
    let ops = recipe.ops().list()?;
    let is_python = |(_, op): &(usize, &Entry<'_>)| op.value["op"] == "python";
    ops.iter().enumerate().filter(is_python).map(|(at, op)| Keys::parse(at, op.table()?)).collect()
}

impl<'a> Keys<'a> {
    fn parse(position: usize, table: Table<'a>) -> Result<Keys<'a>, SpecError> {
        table.allow(KEYS)?;
        let function = table.require("fn")?;
        let name = function.str().ok().filter(|name| {
            name.split_once(':')
                .is_some_and(|(module, name)| !module.is_empty() && !name.is_empty())
        });
        let version = table.get("version");
        if let Some(odd) = version.as_ref().filter(|v| !v.value.is_string() && !v.value.is_number())
        {
            return Err(odd.expected("a string or a number"));
        }
        Ok(Keys {
            position,
            function: name.ok_or_else(|| function.expected("a callable or \"module:name\""))?,
            args: table.maybe("args", |args| args.table().map(|_| args.value.to_string()))?,
            workers: table.maybe("workers", |count| count.int(1..=MAX_WORKERS))?,
            is_deterministic: table.or("deterministic", false, Entry::bool)?,
            has_version: version.is_some(),
            table,
        })
    }
}

/// How many workers a stream with these ops has: the most that one asks for, or else this rank's
/// part of the cores.
pub fn workers(ops: &[Keys<'_>]) -> usize {
    ops.iter().filter_map(|op| op.workers).max().unwrap_or_else(|| {
        let cores = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).map_or(1, |set| {
            (0..nix::sched::CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count()
        });
        let ranks = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok());
        ranks.and_then(|ranks| cores.checked_div(ranks)).unwrap_or(cores).clamp(1, MAX_WORKERS)
    })
}
