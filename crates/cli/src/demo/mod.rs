//! `ringfeed demo`: a daemon and two trainer processes, and an account of every sample.

mod pictures;
pub mod trainer;

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Instant;

use indicatif::{ProgressBar, ProgressStyle};
use ringfeed_protocol::{human_size, printable};

use crate::support::{Program, Resources, Result, ScratchDaemon, interrupt, say};
use trainer::{Report, WORLD_SIZE};

#[derive(clap::Args)]
pub struct Args {
    /// A folder of images, with or without a subfolder for each class
    folder: Option<PathBuf>,
}

#[derive(Default)]
struct Account {
    /// Each delivered sample, with its epoch.
    seen: HashSet<(u64, u64)>,
    delivered: usize,
    batches: usize,
    copied: u64,
    failures: usize,
    finished_trainers: u32,
    /// Whether every epoch was read to its end.
    whole: bool,
}

pub fn run(args: Args, program: &Program) -> Result {
    interrupt::catching(|| {
        let scratch = tempfile::Builder::new().prefix("ringfeed-demo-").tempdir()?;
        let (folder, epochs) = match args.folder {
            Some(folder) if folder.to_str().is_none() => {
                return Err(
                    format!("{folder:?} is not UTF-8; give it through a link that is").into()
                );
            }
            Some(folder) => (folder, 2),
            None => {
                say(format!("Making {} JPEGs ...", pictures::COUNT))?;
                (pictures::make(&scratch.path().join("images"))?, 8)
            }
        };
        let daemon = ScratchDaemon::start(program, &Resources::default(), |serve| {
            serve.env("XDG_CACHE_HOME", scratch.path());
        })?;
        say(format!("{WORLD_SIZE} trainers take shuffled, cropped and flipped 224 x 224 images."))?;
        let start = Instant::now();
        let account = train(program, &daemon, &folder, epochs)?;
        summarise(&account, start.elapsed().as_secs_f64(), epochs, &daemon)
    })
}

fn train(program: &Program, daemon: &ScratchDaemon, folder: &Path, epochs: u64) -> Result<Account> {
    let (report, reports) = mpsc::channel();
    let mut trainers = Vec::new();
    for rank in 0..WORLD_SIZE {
        let mut command = program.child("demo-trainer");
        command.args([rank.to_string(), epochs.to_string(), "--".into()]);
        let mut child = command.args([daemon.socket(), folder]).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("a trainer has no output")?).lines();
        let report = report.clone();
        std::thread::spawn(move || {
            lines.map_while(|line| line.ok()).try_for_each(|l| report.send(l))
        });
        trainers.push(child);
    }
    drop(report);

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} batches, {msg}")?;
    let progress = ProgressBar::new(0).with_style(style);
    let (mut account, start) = (Account::default(), Instant::now());
    for line in reports {
        interrupt::check()?;
        match serde_json::from_str(&line)? {
            Report::Refused(why) => return Err(why.into()),
            Report::Note(note) => progress.suspend(|| say(printable(&note)))?,
            Report::Started { batches, whole } => {
                progress.inc_length(batches);
                account.whole = whole;
            }
            Report::Batch { epoch, indices } => {
                account.batches += 1;
                account.delivered += indices.len();
                account.seen.extend(indices.into_iter().map(|index| (epoch, index)));
                let rate = account.delivered as f64 / start.elapsed().as_secs_f64();
                progress.set_message(format!("{rate:.0} images/s"));
                progress.inc(1);
            }
            Report::Failed(why) => {
                account.failures += 1;
                progress.suspend(|| say(printable(&why)))?;
                progress.inc(1);
            }
            Report::Finished { copied } => {
                account.copied += copied;
                account.finished_trainers += 1;
            }
        }
    }
    progress.finish_and_clear();
    trainers.iter_mut().try_for_each(|trainer| trainer.wait().map(drop))?;
    if account.finished_trainers < WORLD_SIZE {
        return Err("a trainer ended early".into());
    }
    Ok(account)
}

fn summarise(account: &Account, seconds: f64, epochs: u64, daemon: &ScratchDaemon) -> Result {
    let Account { delivered, batches, copied, failures, .. } = *account;
    let status = daemon.status()?;
    let (workers, budget) = (status.workers.len(), human_size(status.memory.budget_bytes));
    say(format!("\ndaemon     {workers} workers, a budget of {budget}"))?;
    say(format!("delivered  {delivered} images in {batches} batches, {copied} of them copied"))?;
    say(format!("rate       {:.0} images/s over {seconds:.1} s", delivered as f64 / seconds))?;
    if failures > 0 {
        return Err(format!("{failures} batches failed, for the reasons above").into());
    }
    let samples = account.seen.iter().map(|(_, index)| index + 1).max().unwrap_or(0);
    if account.seen.len() != delivered || (account.whole && samples * epochs != delivered as u64) {
        return Err("an image was lost or delivered twice".into());
    }
    say(match account.whole {
        true => format!(
            "checked    each of {samples} images came exactly once in each of {epochs} epochs"
        ),
        false => {
            "checked    no image came twice (the demo reads only part of a large folder)".into()
        }
    })
}
