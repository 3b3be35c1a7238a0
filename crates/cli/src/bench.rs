//! `ringfeed bench`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfeed::{Loader, Spec};
use ringfeed_protocol::spec::{JobFile, StreamSpec};
use ringfeed_protocol::{human_size, printable};

use crate::support::{Program, Resources, Result, ScratchDaemon, interrupt, say};

/// Stages are timed on about this much work, and on this many samples at the most.
const PROFILE_SECONDS: f64 = 0.5;
const PROFILE_SAMPLES: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML job file
    file: PathBuf,
    /// The stream to measure [default: the only one]
    stream: Option<String>,
    /// How long to take batches for
    #[arg(long, default_value = "5", value_parser = seconds)]
    seconds: Duration,
    #[command(flatten)]
    resources: Resources,
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("expected a positive number of seconds")
}

pub fn run(args: Args, program: &Program) -> Result {
    interrupt::catching(|| {
        let samples = measure_rate(&args, program)?;
        measure_stages(&args.file, args.stream.as_deref(), &samples)
    })
}

/// Takes batches as fast as they come, and returns some samples on which to time the stages.
fn measure_rate(args: &Args, program: &Program) -> Result<Vec<u64>> {
    let spec = Spec::from_file(&args.file, args.stream.as_deref())?;
    let daemon = ScratchDaemon::start(program, &args.resources, |serve| {
        serve.arg("--config").arg(&args.file);
    })?;
    let attached = Instant::now();
    let mut loader = Loader::builder(spec).rank(0, 1).socket(daemon.socket()).connect()?;
    let (mut first, mut samples) = (None, Vec::new());
    let (mut count, mut batches) = (0, 0);
    // The first batch starts the clock, and is not counted.
    let elapsed = 'timing: loop {
        for batch in loader.next_epoch() {
            interrupt::check()?;
            let batch = batch?;
            // Only the first source of a mix has the same indices as the whole.
            let own =
                batch.indices().iter().zip(batch.sources()).filter(|(_, source)| *source == 0);
            samples.extend(own.map(|(index, _)| index).take(PROFILE_SAMPLES - samples.len()));
            let Some(start) = first else {
                first = Some(Instant::now());
                continue;
            };
            (count, batches) = (count + batch.indices().len(), batches + 1);
            if start.elapsed() >= args.seconds {
                break 'timing start.elapsed().as_secs_f64();
            }
        }
        if first.is_none() {
            return Err("the stream has no batch".into());
        }
    };
    let status = daemon.status()?;
    let stream = status.trainers.first().ok_or("the daemon has lost the stream")?;
    let to_first = first.unwrap_or(attached) - attached;
    let each = |seconds: f64| seconds / stream.samples_loaded as f64;
    let (rate, batch_rate) = (count as f64 / elapsed, batches as f64 / elapsed);
    say(format!(
        "rate         {rate:.0} samples/s, {batch_rate:.1} batches/s over {elapsed:.1} s"
    ))?;
    say(format!("first batch  {:.3} s", to_first.as_secs_f64()))?;
    let workers = if stream.workers.is_empty() { &status.workers } else { &stream.workers };
    say(format!("path         {}, on {} workers", stream.path, workers.len()))?;
    say(format!("padding      {:.1}%", 100.0 * loader.stats().padding_share()))?;
    say(format!("rings        {}", human_size(stream.used_bytes)))?;
    say(format!("workers      {:.2} us a sample", each(stream.load_seconds) * 1e6))?;
    say(format!("collation    {:.2} us a sample", each(stream.collate_seconds) * 1e6))?;
    samples.truncate((PROFILE_SECONDS / each(stream.load_seconds)).ceil() as usize);
    Ok(samples)
}

/// Loads `samples` in this process, with nothing else running.
fn measure_stages(path: &Path, stream: Option<&str>, samples: &[u64]) -> Result {
    let file = JobFile::read(path)?;
    let (_, spec, origin) = file.stream(stream)?;
    let locate = |error| origin.locate(&error);
    let recipe = StreamSpec::parse(spec, file.folder().into()).map_err(locate)?.recipe;
    // Only the user's own workers can run the user's code.
    if recipe.crew().is_some() {
        return Ok(());
    }
    let index = ringfeed_data::index(&recipe).map_err(locate)?;
    let stages = ringfeed_data::profile(&recipe, Arc::new(index), samples)?;
    let total: Duration = stages.iter().map(|(_, time)| *time).sum();
    say(format!("\n us a sample  share  stage, timed on {} samples on one core", samples.len()))?;
    stages.iter().try_for_each(|(name, time)| {
        let each = time.as_secs_f64() * 1e6 / samples.len() as f64;
        let share = 100.0 * time.div_duration_f64(total);
        say(format!("{each:>12.2} {share:>5.0}%  {}", printable(name)))
    })
}
