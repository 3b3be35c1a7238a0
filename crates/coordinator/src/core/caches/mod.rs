//! `cache`: which streams use which cache, and how much of the budget each cache gets.
//!
//! Caches take only what rings leave. A full one keeps what it has, because replacing samples gains
//! nothing on shuffled epochs.

mod stock;

use std::collections::BTreeMap;
use std::ops::Range;

use ringfeed_protocol::message::{CacheNews, CacheSpan, StreamId};
use ringfeed_protocol::status;
pub use stock::Pass;
use stock::Stock;

use super::Command;
use super::budget::Budget;
use crate::access::User;

/// Room for each worker's next records. It is given back when no task is under way.
const HEADROOM: usize = 32 << 20;

/// A cache gets no headroom once this many tasks in a row have found all their samples in it.
const HITS_TO_REST: u32 = 64;

/// After an eviction no cache grows for this many tasks, so that the rings get the memory.
const TASKS_TO_YIELD: u32 = 64;

/// The most caches that are kept for later jobs.
const MAX_UNUSED: usize = 32;

/// What is to be done with a cache's file.
#[derive(Debug)]
pub enum CacheChore {
    /// Make it, sparse, with this length.
    Make(usize),
    Evict(Range<usize>),
    Free,
}

/// What a stream asks for.
pub struct Wish {
    /// Tells the data and the leading ops. With 0, no other stream can be known to have the same.
    pub stamp: u128,
    /// Whose workers write it.
    pub writer: User,
    pub samples: u64,
    pub bytes: u64,
    /// Who may see it in the status, besides the daemon's own user, and under what name.
    pub user: User,
    pub label: String,
}

struct Cache {
    wish: Wish,
    /// The size that each of its streams asks for.
    streams: BTreeMap<StreamId, usize>,
    /// Goes up with the time at which its last stream left.
    left: u64,
    stock: Option<Stock>,
    /// Set while it is to be given up whole, and so is in no new task.
    is_doomed: bool,
    /// The most that a task has wanted to add.
    appetite: usize,
    tasks_without_miss: u32,
    hits: u64,
    misses: u64,
}

/// A cache goes by the id of the stream that made it.
#[derive(Default)]
pub struct Caches {
    all: BTreeMap<StreamId, Cache>,
    of: BTreeMap<StreamId, StreamId>,
    departures: u64,
    yielding: u32,
}

impl Caches {
    /// Returns what the user should know.
    pub fn add(&mut self, id: StreamId, wish: Wish, budget: &Budget) -> Option<String> {
        let most = usize::try_from(wish.bytes).unwrap_or(usize::MAX);
        let table = CacheSpan::table_bytes(wish.samples);
        if table >= most.min(budget.total() / 2) {
            return Some(format!(
                "nothing is cached: at 8 bytes for each of {} samples, the cache's table alone would \
                 fill it, or half of the daemon's budget",
                wish.samples
            ));
        }
        let key = |wish: &Wish| (wish.stamp, wish.writer, wish.samples);
        let known = self.all.iter().find(|(_, it)| wish.stamp != 0 && key(&it.wish) == key(&wish));
        let name = known.map_or(id, |(&name, _)| name);
        let warning = (wish.stamp == 0).then(|| {
            "the cache is for this loader alone, since a change to its files could go unnoticed; \
             the daemon's log says why"
                .into()
        });
        let cache = self.all.entry(name).or_insert_with(|| Cache {
            wish,
            streams: BTreeMap::new(),
            left: 0,
            stock: None,
            is_doomed: false,
            appetite: 0,
            tasks_without_miss: 0,
            hits: 0,
            misses: 0,
        });
        cache.streams.insert(id, most);
        cache.tasks_without_miss = 0;
        self.of.insert(id, name);
        warning
    }

    /// The stream must have no task under way.
    pub fn remove(&mut self, id: StreamId, budget: &mut Budget, commands: &mut Vec<Command>) {
        let Some(name) = self.of.remove(&id) else { return };
        let Some(cache) = self.all.get_mut(&name) else { return };
        self.departures += 1;
        cache.left = self.departures;
        cache.streams.remove(&id);
        if cache.streams.is_empty() && (cache.wish.stamp == 0 || cache.stock.is_none()) {
            self.free(name, budget, commands);
        } else if self.all.values().filter(|cache| cache.streams.is_empty()).count() > MAX_UNUSED {
            self.free_unused(budget, commands);
        }
    }

    fn free(&mut self, name: StreamId, budget: &mut Budget, commands: &mut Vec<Command>) {
        let stock = self.all.remove(&name).and_then(|cache| cache.stock);
        stock.into_iter().for_each(|stock| stock.free(budget, commands));
    }

    /// Frees the cache that has gone longest without a stream, if there is one.
    fn free_unused(&mut self, budget: &mut Budget, commands: &mut Vec<Command>) -> bool {
        let unused = self.all.iter().filter(|(_, cache)| cache.streams.is_empty());
        let oldest = unused.min_by_key(|(_, cache)| cache.left).map(|(&name, _)| name);
        oldest.map(|name| self.free(name, budget, commands)).is_some()
    }

    /// The part of its cache that a stream's next task may use.
    pub fn lend(
        &mut self,
        id: StreamId,
        workers: usize,
        budget: &mut Budget,
        commands: &mut Vec<Command>,
    ) -> Option<(CacheSpan, Pass)> {
        let name = *self.of.get(&id)?;
        self.yielding = self.yielding.saturating_sub(1);
        if self.yielding == 0 && budget.wanted == 0 {
            self.grow(name, workers, budget, commands);
        }
        let cache = self.all.get(&name).filter(|cache| !cache.is_doomed)?;
        cache.stock.as_ref().map(Stock::lend)
    }

    fn grow(
        &mut self,
        name: StreamId,
        workers: usize,
        budget: &mut Budget,
        commands: &mut Vec<Command>,
    ) -> Option<()> {
        let cache = self.all.get(&name).filter(|it| it.tasks_without_miss < HITS_TO_REST)?;
        let (most, table) =
            (*cache.streams.values().max()?, CacheSpan::table_bytes(cache.wish.samples));
        // Each worker has a few tasks whose growth has not been told yet.
        let needed = cache.appetite.saturating_mul(4 * workers);
        let least = cache.stock.as_ref().map_or(table + HEADROOM, |it| it.lacks(needed, most));
        let least =
            least.min(most).min(budget.total() / 8).max(table * usize::from(cache.stock.is_none()));
        while budget.spare() < least && self.free_unused(budget, commands) {}
        let cache = self.all.get_mut(&name).filter(|cache| !cache.is_doomed)?;
        if cache.stock.is_none() && table < budget.spare() {
            cache.stock = Some(Stock::new(table, budget, commands));
        }
        let stock = cache.stock.as_mut()?;
        stock.grow(stock.lacks(needed.max(HEADROOM * workers), most).min(budget.spare()), budget);
        Some(())
    }

    /// Takes a worker's word, which only decides how much memory is set aside.
    pub fn told(&mut self, id: StreamId, news: CacheNews) {
        let Some(cache) = self.of.get(&id).and_then(|name| self.all.get_mut(name)) else { return };
        let CacheNews { segment, end, wanted, hits, misses } = news;
        cache.stock.iter_mut().filter(|it| it.segment == segment).for_each(|it| it.told(end));
        cache.appetite = cache.appetite.max(wanted);
        cache.tasks_without_miss =
            if misses > 0 { 0 } else { cache.tasks_without_miss.saturating_add(1) };
        cache.hits = cache.hits.saturating_add(hits.into());
        cache.misses = cache.misses.saturating_add(misses.into());
    }

    /// Frees what can be freed, and sets about what the rings want. Returns whether they should ask
    /// again now.
    pub fn settle(&mut self, budget: &mut Budget, commands: &mut Vec<Command>) -> bool {
        let (wanted, before) = (budget.wanted, budget.cached);
        let is_under_way = |it: &Cache| it.is_doomed || it.stock.iter().any(Stock::is_shrinking);
        if wanted > 0 && !self.all.values().any(is_under_way) && !self.free_unused(budget, commands)
        {
            let stocked = self.all.values_mut().filter(|cache| cache.stock.is_some());
            if let Some(cache) = stocked.max_by_key(|it| it.stock.as_ref().map(Stock::bytes)) {
                cache.is_doomed = cache.stock.iter().all(Stock::is_empty);
                cache.stock.iter_mut().for_each(|stock| stock.shrink(wanted));
            }
        }
        for cache in self.all.values_mut() {
            let Some(stock) = &mut cache.stock else { continue };
            if stock.is_unused() {
                stock.shrink(0);
            }
            stock.settle(budget, commands);
            if let Some(stock) = cache.stock.take_if(|stock| cache.is_doomed && stock.is_unused()) {
                stock.free(budget, commands);
                cache.is_doomed = false;
            }
        }
        let is_over = budget.cached < before || !self.all.values().any(is_under_way);
        if wanted > 0 && is_over {
            (budget.wanted, self.yielding) = (0, TASKS_TO_YIELD);
        }
        wanted > 0 && is_over
    }

    pub fn status(&self, user: User) -> Vec<status::Cache> {
        let seen = self.all.iter().filter(|(_, it)| user == User::Owner || it.wish.user == user);
        let status = |(id, cache): (&StreamId, &Cache)| status::Cache {
            id: id.0,
            stream: cache.wish.label.clone(),
            trainers: cache.streams.len(),
            used_bytes: cache.stock.as_ref().map_or(0, Stock::bytes) as u64,
            hits: cache.hits,
            misses: cache.misses,
        };
        seen.map(status).collect()
    }
}
