//! A worker's side of a cache.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use ringfeed_protocol::message::{CacheNews, CacheSpan};
use ringfeed_shm::Shelf;
use ringfeed_source::Cache;

pub struct CacheFile {
    fd: OwnedFd,
    /// Mapped at its first task, which tells the number of samples. `Some(None)` if that failed.
    shelf: Option<Option<Rc<Shelf>>>,
    /// The size of the latest record that was offered.
    latest: Rc<Cell<usize>>,
}

/// The cache as one task may use it.
pub struct Visit {
    shelf: Rc<Shelf>,
    span: CacheSpan,
    latest: Rc<Cell<usize>>,
    wanted: Cell<usize>,
    hits: Cell<u32>,
    misses: Cell<u32>,
}

impl CacheFile {
    pub fn new(fd: OwnedFd) -> CacheFile {
        CacheFile { fd, shelf: None, latest: Rc::default() }
    }

    pub fn has(&self, sample: u64, span: &CacheSpan) -> bool {
        self.shelf.iter().flatten().any(|shelf| shelf.find(sample, span.records.start).is_some())
    }

    /// The visit must be dropped before the task is answered. Without one, samples are loaded.
    pub fn visit(&mut self, span: &CacheSpan, samples: u64) -> Option<Rc<Visit>> {
        let open = || Shelf::open(&self.fd, samples).ok().map(Rc::new);
        let shelf = self.shelf.get_or_insert_with(open).as_mut()?;
        Rc::get_mut(shelf).into_iter().for_each(Shelf::tidy);
        let (shelf, span, latest) = (Rc::clone(shelf), span.clone(), Rc::clone(&self.latest));
        let (wanted, hits, misses) = Default::default();
        Some(Rc::new(Visit { shelf, span, latest, wanted, hits, misses }))
    }
}

impl Visit {
    pub fn news(&self) -> CacheNews {
        let (wanted, hits, misses) = (self.wanted.get(), self.hits.get(), self.misses.get());
        CacheNews { segment: self.span.segment, end: self.shelf.end(), wanted, hits, misses }
    }
}

impl Cache for Visit {
    fn find(&self, sample: u64) -> Option<usize> {
        let found = self.shelf.find(sample, self.span.records.start);
        if found.is_some() { &self.hits } else { &self.misses }.update(|count| count + 1);
        found
    }

    fn record(&self, found: usize) -> &[u8] {
        let start = Some(found).filter(|&found| found > self.span.records.start + 7);
        // SAFETY: the start is above the span's floor. The coordinator evicts nothing there until
        // the task has been answered, and by then this visit is gone.
        start.and_then(|start| unsafe { self.shelf.record(start) }).unwrap_or_default()
    }

    fn has_room(&self) -> bool {
        let records = &self.span.records;
        self.shelf.end().max(records.start).saturating_add(self.latest.get()) < records.end
    }

    fn put(&self, sample: u64, parts: &[&[u8]]) {
        self.latest.set(Shelf::size_of(parts));
        self.wanted.update(|wanted| wanted + self.latest.get());
        self.shelf.put(sample, &self.span.records, parts);
    }
}
