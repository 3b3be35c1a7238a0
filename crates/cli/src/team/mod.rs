//! Workers that a command directs by itself, with no daemon between. They are the processes that
//! would load the stream for a trainer: the built-in ones, a `command`'s, or Python's. The command's
//! own process opens no data, so it outlives any decoder's crash.

mod crew;
mod hand;

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::sys::memfd::{MFdFlags, memfd_create};
use ringfeed::internal::Bar;
use ringfeed_protocol::message::{Description, Failure, FromWorker, IndexId, StreamId, ToWorker};
use ringfeed_protocol::spec::{Origin, Recipe};

use self::crew::Crew;
pub use self::hand::{Death, Hand};
use crate::support::Program;

/// The one stream that a team's workers have.
pub const STREAM: StreamId = StreamId(0);

/// Work is given up when this many workers have died on it, as the daemon gives it up.
pub const MAX_DEATHS: u8 = 3;

/// The samples that are named in one message.
const NAMES: usize = 1024;

pub struct Team<'a> {
    program: &'a Program,
    recipe: &'a Recipe,
    /// Set for a recipe with the user's own code.
    crew: Option<Crew>,
    /// The built-in workers' standard output, where they name the files that they passed over.
    bad_files: File,
}

pub fn trouble(error: impl std::fmt::Display) -> Failure {
    Failure::Daemon(format!("cannot run a worker: {error}"))
}

impl<'a> Team<'a> {
    pub fn new(program: &'a Program, recipe: &'a Recipe, origin: &Origin) -> Result<Self, String> {
        let crew = recipe.crew().map(|kind| Crew::hire(program, kind, recipe, origin));
        let bad_files = memfd_create(c"ringfeed-bad-files", MFdFlags::MFD_CLOEXEC);
        let bad_files = bad_files.map_err(|error| trouble(error).to_string())?.into();
        Ok(Team { program, recipe, crew: crew.transpose()?, bad_files })
    }

    /// Builds the index, with a progress bar, and passes over the files that cannot be indexed.
    pub fn index(&self) -> Result<Arc<OwnedFd>, Failure> {
        let mut bar = Bar::start();
        self.with_hand(&|| true, |mut hand| {
            hand.tell(&ToWorker::Index(IndexId(0), Box::new(self.recipe.clone())), None);
            loop {
                match hand.hear(None)? {
                    FromWorker::Indexing(_, headway) => bar.show(headway),
                    FromWorker::Indexed(_, Ok(())) => return Ok(Ok(Arc::new(hand.descriptor()?))),
                    FromWorker::Indexed(_, Err(failure)) => return Ok(Err(failure)),
                    _ => return Err(Death::out_of_turn()),
                }
            }
        })
    }

    /// What is wrong with each file that [`index`](Team::index) passed over. A crew does not tell.
    pub fn bad_files(&self) -> Vec<String> {
        let mut file = &self.bad_files;
        let lines = file.rewind().map(|()| BufReader::new(file).lines());
        lines.into_iter().flatten().map_while(Result::ok).collect()
    }

    /// A worker that has the stream open. One of a crew is waited for as long as it `is_wanted`. The
    /// worker ends with the calling thread, if not before.
    pub fn open(
        &self,
        index: &Arc<OwnedFd>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(Hand, Description), Failure> {
        self.with_hand(is_wanted, |mut hand| {
            let open = ToWorker::Open(STREAM, IndexId(0), Box::new(self.recipe.clone()));
            hand.tell(&open, Some(index));
            hand.tell(&ToWorker::Describe(STREAM), None);
            match hand.hear(None)? {
                FromWorker::Described(_, description) => Ok(description.map(|told| (hand, told))),
                _ => Err(Death::out_of_turn()),
            }
        })
    }

    /// What users call `samples`, and what the source is like.
    pub fn names(
        &self,
        index: &Arc<OwnedFd>,
        samples: &[u64],
    ) -> Result<(Vec<String>, Description), Failure> {
        let (mut hand, description) = self.open(index, &|| true)?;
        let mut names = Vec::new();
        for group in samples.chunks(NAMES) {
            hand.tell(&ToWorker::Name(STREAM, group.into()), None);
            match hand.hear(None) {
                Ok(FromWorker::Named(more)) if more.len() == group.len() => names.extend(more),
                other => {
                    let Death(how) = other.err().unwrap_or_else(Death::out_of_turn);
                    return Err(Failure::Daemon(format!("the worker that names samples {how}")));
                }
            }
        }
        Ok((names, description))
    }

    /// Gives `work` a new worker, and another if that dies.
    fn with_hand<T>(
        &self,
        is_wanted: &dyn Fn() -> bool,
        mut work: impl FnMut(Hand) -> Result<Result<T, Failure>, Death>,
    ) -> Result<T, Failure> {
        let mut last = String::new();
        for _ in 0..MAX_DEATHS {
            let hand = match &self.crew {
                Some(crew) => crew.next(is_wanted)?,
                None => {
                    let mut command = self.program.command("worker");
                    command.arg("--bad-files").stdout(self.bad_files.try_clone().map_err(trouble)?);
                    Hand::start(command).map_err(trouble)?
                }
            };
            match work(hand) {
                Ok(answer) => return answer,
                Err(Death(how)) => last = how,
            }
        }
        let why = format!("{MAX_DEATHS} workers died while opening the source; the last {last}");
        Err(Failure::Daemon(why))
    }
}
