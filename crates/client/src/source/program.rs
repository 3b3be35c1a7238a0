//! The worker's side: what runs in the user's program.

use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::{iter, process, thread};

use ringfeed_protocol::outline;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::Index;
use ringfeed_source::sequential::{self, Indexed};
use ringfeed_worker::Sources;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::guard::{Guard, Opened, catch};
use super::keys::{self, Keys};
use super::{Field, SampleError, Sequential, Source, greeting, recipe};

/// Runs this process as a worker for the trainer that has started it, and then exits.
///
/// `open` gets the spec's `source.args`, and runs in the spec's folder. Every worker calls it, some
/// more than once, and each call must give the same samples.
///
/// Run by hand, the program says what it is for and exits with code 2.
pub fn serve<A: DeserializeOwned, S: Source + 'static>(
    open: impl Fn(A) -> Result<S, SampleError> + Send + Sync + 'static,
) -> ! {
    run(Program {
        count: Box::new(|_| Ok(Vec::new())),
        open: Box::new(move |recipe, _| Ok(Box::new(call(&open, recipe)?))),
    })
}

/// [`serve`], for data with no index. When a loader connects, every part is read once to count its
/// records.
pub fn serve_sequential<A: DeserializeOwned, S: Sequential + 'static>(
    open: impl Fn(A) -> Result<S, SampleError> + Send + Sync + 'static,
) -> ! {
    let open = Arc::new(move |recipe: &Recipe| call(&open, recipe));
    let again = Arc::clone(&open);
    run(Program {
        count: Box::new(move |recipe| count(recipe, &*open)),
        open: Box::new(move |recipe, counts| {
            let indexed = Indexed::new(again(recipe)?, counts, recipe.shuffle_blocks());
            Ok(Box::new(indexed.map_err(|error| recipe.source().error(error))?))
        }),
    })
}

type Count = dyn Fn(&Recipe) -> Result<Vec<u64>, SpecError> + Send + Sync;
type Open = dyn Fn(&Recipe, &[u64]) -> Opened + Send + Sync;

struct Program {
    /// The records in each part, if the data is sequential.
    count: Box<Count>,
    /// Takes those counts.
    open: Box<Open>,
}

/// The worker loop takes plain functions.
static PROGRAM: OnceLock<Program> = OnceLock::new();

/// The source's own index: what the first worker found, which all others must find too.
#[derive(Serialize, Deserialize)]
struct Summary {
    counts: Vec<u64>,
    len: u64,
    fields: Vec<Field>,
}

fn run(program: Program) -> ! {
    let name = std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned();
    if PROGRAM.set(program).is_err() || greeting::send().is_none() {
        eprintln!(
            "This program is a ringfeed worker: it loads samples for a trainer, which starts it.\n\
             Name it in the trainer's spec:\n\n    \
             source = {{ kind = \"command\", command = [{name:?}] }}"
        );
        process::exit(2);
    }
    let work = || -> Result<(), Box<dyn std::error::Error>> {
        let socket = ringfeed_worker::enlist()?;
        // Or the user's code, or a child of it, could read the daemon's messages.
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        Ok(ringfeed_worker::run(socket, Sources { index, open })?)
    };
    process::exit(work().inspect_err(|error| eprintln!("{name}: {error}")).map_or(1, |()| 0))
}

fn program() -> &'static Program {
    PROGRAM.get().expect("`run` sets it first")
}

/// Runs a step that has the user's code in it.
fn guarded<T>(
    recipe: &Recipe,
    step: impl FnOnce() -> Result<T, SpecError>,
) -> Result<T, SpecError> {
    catch(step).unwrap_or_else(|why| Err(cannot_open(recipe, why)))
}

fn cannot_open(recipe: &Recipe, why: impl std::fmt::Display) -> SpecError {
    let program = recipe.source().value["command"][0].as_str().unwrap_or_default();
    recipe.source().error(format!("{program} cannot open its source: {why}"))
}

fn call<A: DeserializeOwned, S>(
    open: impl Fn(A) -> Result<S, SampleError>,
    recipe: &Recipe,
) -> Result<S, SpecError> {
    open(keys::args(recipe)?).map_err(|error| cannot_open(recipe, error))
}

/// Counts on as many threads as there are workers, since those have nothing to do yet.
fn count<S: Sequential>(
    recipe: &Recipe,
    open: &(impl Fn(&Recipe) -> Result<S, SpecError> + Sync),
) -> Result<Vec<u64>, SpecError> {
    let mut first = open(recipe)?;
    let (parts, next) = (first.parts(), AtomicUsize::new(0));
    let drain = |source: &mut S| -> Result<Vec<_>, SpecError> {
        let taken = iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let count = |part| Ok((part, sequential::count(source, part)?));
        let counts: Result<_, SampleError> =
            taken.take_while(|&part| part < parts).map(count).collect();
        counts
            .inspect_err(|_| next.store(parts, Ordering::Relaxed))
            .map_err(|error| recipe.source().error(error))
    };
    let threads = parts.min(Keys::parse(recipe)?.workers as usize);
    let mut counts = thread::scope(|scope| {
        let work = || guarded(recipe, || drain(&mut open(recipe)?));
        // This thread works too, so a limit on threads only slows it down.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let others: Vec<_> = (1..threads).filter_map(spawn).collect();
        let mut counts = drain(&mut first)?;
        for other in others {
            counts.extend(other.join().expect("its panics are caught")?);
        }
        Ok::<_, SpecError>(counts)
    })?;
    counts.sort_unstable();
    Ok(counts.into_iter().map(|(_, count)| count).collect())
}

fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    // First, so that a slip in the spec does not wait for the data to be counted.
    recipe::check(recipe)?;
    guarded(recipe, || {
        let counts = (program().count)(recipe)?;
        let (owned, copy) = (recipe.clone(), counts.clone());
        let mut source = Guard::open(move || (program().open)(&owned, &copy))?;
        let summary = Summary { counts, len: source.len(), fields: source.fields().into() };
        if summary.fields.is_empty() {
            return Err(cannot_open(recipe, "it has no field"));
        }
        let own = serde_json::to_vec(&summary).expect("it holds only numbers, strings and lists");
        recipe::index(recipe, &mut source, &own)
    })
}

fn open(recipe: &Recipe, index: Index) -> Opened {
    let own = outline::source_index(index);
    let summary = own.and_then(|own| serde_json::from_slice((*own).as_ref()).ok());
    let Summary { counts, len, fields } =
        summary.ok_or_else(|| recipe.source().error("the index is damaged"))?;
    let owned = recipe.clone();
    let agreed = move || {
        let source = (program().open)(&owned, &counts)?;
        let change = match source.len() {
            now if now != len => format!("it has {now} samples, but had {len}"),
            _ if source.fields() != fields => "it has other fields than it had".into(),
            _ => return Ok(source),
        };
        Err(cannot_open(&owned, format!("{change} when the loader connected; make a new loader")))
    };
    let owned = recipe.clone();
    let source = guarded(recipe, || Guard::open(move || guarded(&owned, &agreed)))?;
    recipe::apply(recipe, Box::new(source))
}
