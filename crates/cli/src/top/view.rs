//! A reading as lines of text. What matters most comes first, for small screens.

use std::collections::BTreeMap;

use ringfeed_protocol::human_size;
use ringfeed_protocol::status::{self, State};
use unicode_width::UnicodeWidthStr;

use super::reading::{Reading, Stream, Trainer, ratio};
use super::text::Tone::{self, Bad, Faint, Good, Heading, Plain};
use super::text::{Line, align, paragraph, percent, rate, shorten, time};
use super::verdict::{Bottleneck, Verdict, WAITING};
use crate::support::counted;

const BAR: usize = 8;
const NAME: usize = 60;

struct Page {
    lines: Vec<Line>,
    width: usize,
}

/// A title, how early it is left out on a narrow screen, and its cell.
type Column = (&'static str, u8, fn(&Trainer<'_>, usize) -> String);

const COLUMNS: [Column; 10] = [
    ("pid", 1, |it, _| it.status.pid.to_string()),
    ("rank", 3, |it, _| format!("{}/{}", it.status.rank, it.status.world_size)),
    ("samples/s", 0, |it, _| rate(it.rate)),
    ("waits", 0, |it, _| percent(it.waits)),
    ("epoch", 5, |it, _| it.status.epoch.to_string()),
    ("step", 5, |it, _| it.status.step.to_string()),
    ("node", 7, |it, _| it.status.numa_node.map(|node| node.to_string()).unwrap_or_default()),
    ("ring", 2, |it, _| ring(it.status)),
    ("stream", 4, |it, width| shorten(&it.status.stream, (width / 4).clamp(12, NAME))),
    ("job", 6, |it, width| shorten(&it.status.job, (width / 5).clamp(12, NAME))),
];
/// From this column on, cells are aligned left.
const FIRST_LEFT: usize = 7;

/// `#` is ready or held, and `+` is being filled.
fn ring(trainer: &status::Trainer) -> String {
    let (ready, filling) = (trainer.slots_ready, trainer.slots_filling);
    let slots = trainer.slots.max(ready.saturating_add(filling));
    let cells = |count: usize| (BAR as f64 * ratio(count as f64, slots as f64)).round() as usize;
    let bar = "#".repeat(cells(ready));
    format!(
        "[{:.<BAR$}] {ready}/{slots}",
        format!("{bar:+<0$}", cells(ready.saturating_add(filling)))
    )
}

impl Page {
    fn say(&mut self, tone: Tone, label: &str, text: impl AsRef<str>) {
        self.lines.extend(paragraph(tone, &format!("{label:<11}"), text.as_ref(), self.width));
    }

    fn gap(&mut self) {
        self.lines.push(Line::new(Plain, ""));
    }

    fn name(&self, name: &str) -> String {
        shorten(name, self.width.saturating_sub(12).clamp(12, NAME))
    }

    fn verdict(&mut self, verdict: &Verdict, stream: Option<&str>) {
        let stream = stream.map(|name| format!(" The stream is {}", self.name(name)));
        let tone = if verdict.is_bad() { Bad } else { Good };
        self.say(tone, "bottleneck", verdict.why.clone() + &stream.unwrap_or_default());
        if !verdict.advice.is_empty() {
            self.say(Plain, "try", verdict.advice);
        }
    }

    fn daemon(&mut self, reading: &Reading<'_>) {
        let status::Status { pid, version, memory, workers, uptime_seconds, .. } = reading.status;
        let span = reading.seconds.map_or("averages since the start".into(), |seconds| {
            format!("over the last {}", time(seconds))
        });
        let up = time(*uptime_seconds);
        self.say(Plain, "daemon", format!("pid {pid}, version {version}, up {up}; {span}"));
        let mut nodes = BTreeMap::<u32, usize>::new();
        workers
            .iter()
            .filter_map(|it| it.numa_node)
            .for_each(|n| *nodes.entry(n).or_default() += 1);
        let nodes =
            String::from_iter(nodes.iter().map(|(node, n)| format!(", {n} on node {node}")));
        let (count, busy, rate) = (workers.len(), percent(reading.pool.busy), rate(reading.rate));
        self.say(Plain, "workers", format!("{count}{nodes}, {busy} busy; {rate} samples/s loaded"));
        let [used, budget] = [memory.used_bytes, memory.budget_bytes].map(human_size);
        self.say(Plain, "memory", format!("{used} of {budget}"));
        for (cache, hits) in &reading.caches {
            let hits = hits.map_or("not read".into(), |hits| format!("{} hits", percent(hits)));
            let (size, trainers) =
                (human_size(cache.used_bytes), counted(cache.trainers, "trainer"));
            self.say(
                Plain,
                "cache",
                format!("{size}, {hits}, {trainers}: {}", self.name(&cache.stream)),
            );
        }
    }

    fn trainers(&mut self, trainers: &[&Trainer<'_>]) {
        let width = self.width;
        let has_nodes = trainers.iter().any(|it| it.status.numa_node.is_some());
        let table = |most: u8| {
            let is_kept = |column: &&Column| column.1 <= most && (has_nodes || column.0 != "node");
            let kept = || COLUMNS.iter().filter(is_kept);
            let titles = kept().map(|column| column.0.to_owned()).collect();
            let rows = trainers.iter().map(|it| kept().map(|column| column.2(it, width)).collect());
            let left = COLUMNS[FIRST_LEFT..].iter().filter(is_kept).count();
            align(&Vec::from_iter([titles].into_iter().chain(rows)), left)
        };
        let fitting = (1..=7).rev().map(table).find(|rows| rows[0].width() <= width);
        let tones = trainers.iter().map(|it| if it.waits >= WAITING { Bad } else { Plain });
        let rows = [Heading].into_iter().chain(tones).zip(fitting.unwrap_or_else(|| table(0)));
        self.lines.extend(rows.map(|(tone, row)| Line::new(tone, row)));
    }

    fn stream(&mut self, stream: &Stream<'_>) {
        self.say(Heading, "stream", self.name(stream.name));
        let mut facts = counted(stream.trainers.len(), "trainer");
        if stream.feeds() < stream.trainers.len() {
            facts += &format!(" sharing {}", counted(stream.feeds(), "feed"));
        }
        facts +=
            &format!(", {}, {} samples/s loaded", stream.neediest().status.path, rate(stream.rate));
        let own = || stream.trainers.iter().filter_map(|it| it.own);
        if let count @ 1.. = own().map(|pool| pool.workers).sum() {
            let busy = ratio(own().map(|pool| pool.busy * pool.workers as f64).sum(), count as f64);
            facts += &format!(" by {}, {} busy", counted(count, "own worker"), percent(busy));
        }
        self.say(Plain, "", facts);
        let total = stream.loading + stream.collating;
        let indent = if self.width >= 60 { 11 } else { 0 };
        for (name, cores) in stream.stages.iter().filter(|_| stream.rate > 0.0) {
            let (share, each) = (percent(ratio(*cores, total)), time(cores / stream.rate));
            self.lines
                .push(Line::new(Plain, format!("{:indent$}{share:>4} {each:>9}  {name}", "")));
        }
    }
}

/// `cause` is that of the daemon's death.
pub fn show(reading: &Reading<'_>, cause: Option<&str>, width: usize) -> Vec<Line> {
    let mut page = Page { lines: Vec::new(), width };
    let is_live = reading.status.state == State::Running;
    let streams = reading.streams.iter();
    let verdicts = Vec::from_iter(streams.clone().map(|stream| Verdict::new(stream, reading)));
    let urgency = |(stream, verdict): &(&Stream<'_>, &Verdict)| match verdict.bottleneck {
        Bottleneck::Paused => -1.0,
        Bottleneck::Opening => WAITING,
        _ => stream.neediest().waits,
    };
    let worst = streams.clone().zip(&verdicts).max_by(|a, b| urgency(a).total_cmp(&urgency(b)));
    let has_several = verdicts.len() > 1;
    match (reading.status.state, worst) {
        (State::Dead, _) => {
            let cause = cause.map(|cause| format!(", {cause}")).unwrap_or_default();
            page.say(
                Bad,
                "bottleneck",
                format!("The daemon has died{cause}. This is its last status."),
            );
        }
        (State::Unresponsive, _) => {
            page.say(Bad, "bottleneck", "The daemon does not answer. This is its last status.");
            page.say(Plain, "try", "If it is stopped, continue it. If it hangs, kill it and start another: trainers go on at the same step.");
        }
        (State::Running, None) => page.say(Faint, "bottleneck", "None. No trainer is attached."),
        (State::Running, Some((stream, verdict))) => {
            page.verdict(verdict, (has_several && verdict.is_bad()).then_some(stream.name));
        }
    }
    page.gap();
    page.daemon(reading);
    let trainers = Vec::from_iter(streams.clone().flat_map(|stream| &stream.trainers));
    if !trainers.is_empty() {
        page.gap();
        page.trainers(&trainers);
    }
    for (stream, verdict) in streams.zip(&verdicts) {
        page.gap();
        page.stream(stream);
        let is_told = worst.is_some_and(|(worst, _)| std::ptr::eq(worst, stream));
        if is_live && verdict.is_bad() && !is_told {
            page.verdict(verdict, None);
        }
    }
    page.lines
}

/// For when there is no status.
pub fn absent(why: &str, width: usize) -> Vec<Line> {
    paragraph(Bad, "", &format!("Waiting for a daemon: {why}"), width)
}
