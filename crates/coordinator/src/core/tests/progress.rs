//! Who hears how far an index is.

use ringfeed_protocol::progress::Headway;

use super::*;

/// What the core does when `worker` reports on the first index.
fn report(core: &mut Core, worker: u64) -> Vec<Command> {
    core.advance().for_each(drop);
    let headway = Headway { what: "x".repeat(1 << 20), done: u64::MAX, total: 1 };
    core.handle(Event::FromWorker(WorkerId(worker), FromWorker::Indexing(IndexId(0), headway)));
    core.advance().collect()
}

#[test]
fn progress_goes_to_one_watching_rank_and_only_from_the_worker_that_was_asked() {
    let mut core = Core::new(1 << 20, 512, None);
    (0..2).for_each(|id| core.handle(Event::WorkerStarted { worker: WorkerId(id), pid: 1 }));
    for rank in 0..3 {
        let text = json!({ "source": 0, "batch": { "size": 1 } }).to_string();
        let spec = SpecText::Json { text, base: "/".into() };
        let attach = Attach { spec, rank, world_size: 3, job: String::new(), numa_node: None };
        let stream = StreamId(rank.into());
        core.handle(Event::Attach { stream, pid: 0, user: User::Owner, attach });
    }
    assert!(report(&mut core, 0).is_empty());
    (1..3).for_each(|id| core.handle(Event::FromTrainer(StreamId(id), FromTrainer::Watch)));
    for watcher in [StreamId(1), StreamId(2)] {
        match &report(&mut core, 0)[..] {
            [Command::ToTrainer(id, ToTrainer::Indexing(headway))] => {
                assert_eq!((*id, headway.what.len()), (watcher, 60));
            }
            other => panic!("{} commands", other.len()),
        }
        core.handle(Event::TrainerLeft(watcher));
    }
    assert!(matches!(report(&mut core, 1)[..], [Command::Kill(WorkerId(1), _)]));
}
