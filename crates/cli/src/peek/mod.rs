//! `ringfeed peek`: showing one step of a job. A loader on a daemon of its own fetches it, so it is
//! a trainer's batch.

mod cells;
mod fetch;
mod listing;
mod sheet;
mod tones;

use std::path::PathBuf;
use std::sync::Arc;

use ringfeed::internal::Patience;
use ringfeed::{Error, Loader, Spec};
use ringfeed_coordinator::Means;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{JobFile, StreamSpec};
use ringfeed_shm::Blob;

use self::listing::Listing;
use crate::support::{Program, Resources, Result, ScratchDaemon, interrupt, say};
use crate::team::Team;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML job file
    file: PathBuf,
    /// The stream to look into [default: the only one]
    stream: Option<String>,
    #[arg(long, value_name = "E", default_value_t = 0)]
    epoch: u64,
    /// The step in that epoch, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    step: u64,
    /// The rank whose batch it is
    #[arg(long, value_name = "R", default_value_t = 0)]
    rank: u32,
    #[arg(long, value_name = "W", default_value_t = 1)]
    world_size: u32,
    /// Write a contact sheet of the batch's images
    #[arg(long, value_name = "OUT")]
    png: Option<PathBuf>,
}

#[derive(Clone, Copy)]
struct Place {
    epoch: u64,
    step: u64,
    rank: u32,
    world_size: u32,
}

fn warn(loader: &mut Loader) -> Result {
    loader.warnings().iter().try_for_each(|warning| say(format!("warning: {warning}")))
}

pub fn run(args: Args, program: &Program) -> Result {
    let Args { file: path, stream, epoch, step, rank, world_size, png } = args;
    let place = Place { epoch, step, rank, world_size };
    let file = JobFile::read(&path)?;
    let (name, written, origin) = file.stream(stream.as_deref())?;
    let locate = |error| origin.locate(&error);
    let recipe = StreamSpec::parse(written, file.folder().into()).map_err(locate)?.recipe;
    // Not by `--config`, with which a slip in another stream would keep the daemon from starting.
    let Means { workers, memory, .. } = Means::of_job(Some(&file))?;
    let resources = Resources { workers: workers.try_into().ok(), memory: Some(memory) };

    interrupt::catching(|| {
        let daemon = ScratchDaemon::start(program, &resources, |_| {})?;
        let builder = Loader::builder(Spec::from_file(&path, name)?).socket(daemon.socket());
        let mut python = None;
        let mut loader = builder.rank(place.rank, place.world_size).connect_with(
            &mut Patience::asking(&mut || interrupt::check().is_ok()),
            &mut |invitation| {
                let hired = program.hire_python(invitation);
                python = Some(hired.map_err(|why| Error::Spec(why.to_string()))?);
                Ok(())
            },
        )?;
        warn(&mut loader)?;
        let batches = fetch::step(&mut loader, place);
        warn(&mut loader)?;
        let (batches, index) = (batches?, Arc::new(Blob::seal(loader.index())?));
        loader.close();
        drop((python, daemon));

        // A batch numbers the samples of a mix within their own sources.
        let firsts = Vec::from_iter(loader.planning().order.sources().map(|(first, ..)| first));
        let samples =
            batches.iter().flat_map(|batch| batch.sources().into_iter().zip(batch.indices()));
        let samples =
            Vec::from_iter(samples.map(|(source, index)| firsts[source as usize] + index));
        let (keys, description) = Team::new(program, &recipe, &origin)?.names(&index, &samples)?;
        let detokenizer = ringfeed_data::detokenizer(&recipe).map_err(locate)?;
        let outputs = loader.outputs();
        let is_mix = loader.planning().order.is_mix();
        Listing { outputs, description: &description, detokenizer, is_mix }
            .print(&batches, &keys)?;
        let Some(png) = png else { return Ok(()) };
        let legend = sheet::write(&png, &batches, outputs, recipe.ops().value)?;
        say(printable(&format!("{}: {}", png.display(), legend.join("; "))))
    })
}
