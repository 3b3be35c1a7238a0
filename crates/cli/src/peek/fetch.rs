//! Getting a loader to one step, as a resumed trainer gets there.

use ringfeed::internal::Patience;
use ringfeed::{Batch, Loader};
use ringfeed_plan::{Content, Mark};
use ringfeed_protocol::planning::{Planning, Sight};
use ringfeed_protocol::progress::Meter;

use super::Place;
use crate::support::{Result, interrupt, say, with_bar};

fn past_the_end(Place { epoch, step, .. }: Place, steps: u64) -> Box<dyn std::error::Error> {
    let has = match steps {
        0 => "has no step".into(),
        _ => format!("ends with step {}", steps - 1),
    };
    format!("there is no step {step}: on this rank, epoch {epoch} {has}").into()
}

/// The mark before the step, from the plan alone.
fn mark(planning: &Planning, place: Place) -> Result<Mark> {
    let mut from = Mark::default();
    if let (Sight::Blind, Some(size)) = (planning.sight, planning.rules.batching.size()) {
        let steps = planning.count(place.epoch, from).steps.unwrap_or_default();
        if place.step >= steps {
            return Err(past_the_end(place, steps));
        }
        // Every earlier step is whole, and nothing is carried into a group of `accumulate`.
        let step = place.step - place.step % planning.rules.accumulate;
        let offset = step.saturating_mul(u64::from(size) * u64::from(planning.rank.world_size()));
        from = Mark { step, offset, dealt: offset, ..from };
    }
    let (mut plan, meter) = (planning.epoch(place.epoch, from), Meter::new("planning", place.step));
    let mut windows = plan.windows();
    while from.step < place.step {
        let Some(item) = plan.pop() else {
            interrupt::check()?;
            let positions = windows.next().ok_or_else(|| past_the_end(place, from.step))?;
            plan.feed(planning.window(place.epoch, positions));
            continue;
        };
        meter.add(item.after.is_some().into());
        from = item.after.unwrap_or(from);
        match item.content {
            Content::Refused { tag, why } => {
                let sample = tag.map(|pick| planning.order.locate(pick.sample).1);
                let sample = sample.map(|index| format!("sample {index} ")).unwrap_or_default();
                return Err(format!("the epoch ends at step {}: {sample}{why}", item.step).into());
            }
            _ if item.ends_epoch => return Err(past_the_end(place, from.step)),
            _ => {}
        }
    }
    Ok(from)
}

/// The step's batch, or with `batch.sizes` its chunks.
pub(super) fn step(loader: &mut Loader, place: Place) -> Result<Vec<Batch>> {
    // Then the steps before must be loaded, and their bad samples cost no batch.
    let is_on_load = loader.planning().sight == Sight::OnLoad;
    let mut errors = Vec::new();
    let batches = with_bar("loading", || -> Result<_> {
        let from = if is_on_load { Mark::default() } else { mark(loader.planning(), place)? };
        loader.go_to((place.epoch, from));
        loader.start_epoch();
        let meter = Meter::new("loading the steps before", place.step - from.step);
        let (mut batches, mut steps) = (Vec::new(), from.step);
        while loader.is_in_epoch() {
            interrupt::check()?;
            if let Some(cause) = loader.approach().as_ref().and_then(|lost| lost.cause()) {
                return Err(cause.clone().into());
            }
            match loader.poll(Some(Patience::INTERVAL)) {
                Ok(None) => {}
                Ok(Some(batch)) if batch.step() < place.step => {
                    meter.add(batch.last_chunk().into());
                    steps = batch.step() + 1;
                }
                // Its batch was an error.
                Ok(Some(batch)) if batch.step() > place.step => {
                    return Err(errors.pop().map_or("the step has no batch".into(), Into::into));
                }
                Ok(Some(batch)) => {
                    if batches.push_mut(batch).last_chunk() {
                        return Ok(batches);
                    }
                }
                Err(error) if is_on_load && loader.is_in_epoch() => errors.push(error),
                Err(error) => return Err(error.into()),
            }
        }
        Err(past_the_end(place, steps))
    });
    errors.iter().try_for_each(|error| say(format!("error on the way: {error}")))?;
    batches
}
