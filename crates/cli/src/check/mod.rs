//! `ringfeed check`: finding all that is wrong with a job, and what it would do.

mod read;
mod report;
mod stream;

use std::path::PathBuf;

use ringfeed_coordinator::Means;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::JobFile;

use self::report::Report;
use crate::support::{Program, Result, counted, say};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML job file
    file: PathBuf,
    /// The stream to check [default: all]
    stream: Option<String>,
}

/// Prints a report on each stream, or on the one that is named. Any fault makes it an error.
pub fn run(args: Args, program: &Program) -> Result {
    let (file, named) = (JobFile::read(&args.file)?, args.stream.as_deref());
    let mut names = file.stream_names()?;
    // A file with no stream may be a daemon's config. `stream` words the other refusals.
    if named.is_some()
        || (names.is_empty() && !file.with_root(|root| Ok(root.get("daemon").is_some()))?)
    {
        names = vec![file.stream(named)?.0];
    }
    // Python's workers are forked from this process, and take this over.
    ringfeed_data::tolerate_bad_files();

    let (mut faults, mut is_partial) = (0, false);
    let mut show = |title: String, report: Report| {
        (faults, is_partial) = (faults + report.faults(), is_partial || report.is_partial());
        say(printable(&title)).and_then(|()| report.print())
    };
    let means = match Means::of_job(Some(&file)) {
        Ok(means) => means,
        Err(why) => {
            let mut report = Report::default();
            report.fault(why);
            show("daemon".into(), report)?;
            Means::of_job(None)?
        }
    };
    for name in names {
        show(format!("stream {name}"), stream::check(&file, name, means, program))?;
    }
    match (faults, is_partial) {
        (0, false) => say("no fault"),
        (0, true) => say("no fault in what was checked"),
        _ => Err(counted(faults, "fault").into()),
    }
}
