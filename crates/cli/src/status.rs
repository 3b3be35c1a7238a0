//! `ringfeed status`.

use ringfeed_protocol::socket::SocketPath;
use ringfeed_protocol::status::{Cache, State, Status};
use ringfeed_protocol::{human_size, printable};

use crate::support::{Result, SocketArg, control, say};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    socket: SocketArg,
}

pub fn run(args: Args) -> Result {
    let socket = SocketPath::find(args.socket.socket)?;
    let (status, cause) = control::status(&socket)?;
    if args.json {
        say(serde_json::to_string_pretty(&status)?)?;
    } else {
        show(&status)?;
    }
    match status.state {
        State::Dead => {
            let cause = cause.map(|cause| format!(", {cause}")).unwrap_or_default();
            Err(format!("the daemon at {socket} has died{cause}; this is its last status").into())
        }
        State::Running | State::Unresponsive => Ok(()),
    }
}

fn show(status: &Status) -> Result {
    let state = match status.state {
        State::Running => "running",
        State::Unresponsive => "not answering; this is from its status page",
        State::Dead => "dead",
    };
    let pids: Vec<_> = status.workers.iter().map(|worker| worker.pid.to_string()).collect();
    let [used, budget] = [status.memory.used_bytes, status.memory.budget_bytes].map(human_size);
    say(format!("daemon    pid {}, version {}, {state}", status.pid, printable(&status.version)))?;
    say(format!("workers   {} (pids {})", pids.len(), pids.join(" ")))?;
    say(format!("memory    {used} of {budget}"))?;
    say(format!("loaded    {} samples", status.samples_loaded))?;
    for cache in &status.caches {
        let (size, stream) = (human_size(cache.used_bytes), printable(&cache.stream));
        let Cache { hits, misses, .. } = cache;
        say(format!("cache     {size}, {hits} hits, {misses} misses: {stream}"))?;
    }
    say(format!("trainers  {}", status.trainers.len()))?;
    if !status.trainers.is_empty() {
        say(
            "\n     pid   rank  path       epoch      step  ready  filling      memory  padding  waits  job",
        )?;
    }
    status.trainers.iter().try_for_each(|trainer| {
        say(format!(
            "{:>8} {:>6}  {:<8} {:>7} {:>9} {:>6} {:>8} {:>11} {:>7.1}% {:>5.0}%  {}",
            trainer.pid,
            format!("{}/{}", trainer.rank, trainer.world_size),
            printable(&trainer.path),
            trainer.epoch,
            trainer.step,
            trainer.slots_ready,
            trainer.slots_filling,
            human_size(trainer.used_bytes),
            100.0 * trainer.padding_share,
            100.0 * trainer.wait_seconds / trainer.attached_seconds.max(f64::EPSILON),
            printable(&trainer.job),
        ))?;
        let sharers = status.trainers.iter().filter(|other| other.feed == trainer.feed).count();
        let shared = (sharers > 1).then(|| format!(", shared by {sharers} trainers"));
        say(format!(
            "{:17}stream {}{}",
            "",
            printable(&trainer.stream),
            shared.unwrap_or_default()
        ))?;
        if trainer.failed > 0 || !trainer.failed_keys.is_empty() {
            let keys = printable(&trainer.failed_keys.join(", "));
            say(format!("{:17}failed {}: {keys}", "", trainer.failed))?;
        }
        let reasons = serde_json::to_value(trainer.dropped_by)?;
        let mut reasons = reasons.as_object().into_iter().flatten().filter(|(_, n)| **n != 0);
        reasons.try_for_each(|(why, count)| say(format!("{:17}dropped {count}: {why}", "")))
    })
}
