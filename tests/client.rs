//! The Rust client against the real binary.

mod support;

use ringfeed::{Batch, DType, Error, Loader, Spec};
use serde_json::json;
use support::Daemon;

fn is_send_and_static<T: Send + Sync + 'static>() {}

#[test]
fn two_ranks_get_every_row_once_in_each_epoch() {
    is_send_and_static::<Batch>();
    let daemon = Daemon::start();
    let source = daemon.numbered_rows(21, 3);
    let spec = json!({ "source": source, "shuffle": true, "batch": { "size": 4 } });
    let mut ranks = [0, 1].map(|rank| daemon.builder(&spec).rank(rank, 2).connect().unwrap());
    let mut orders = Vec::new();
    for epoch in 0..2 {
        let mut order = Vec::new();
        for (loader, counts) in ranks.iter_mut().zip([[4, 4, 3], [4, 4, 2]]) {
            assert_eq!((loader.epoch(), loader.steps(epoch)), (epoch, Some(3)));
            let batches: Vec<Batch> = loader.next_epoch().collect::<Result<_, _>>().unwrap();
            assert_eq!(batches.iter().map(Batch::count).collect::<Vec<_>>(), counts);
            for (step, batch) in batches.iter().enumerate() {
                assert_eq!((batch.epoch(), batch.step()), (epoch, step as u64));
                let x = batch.array::<i32>("x").unwrap();
                assert_eq!(x.shape(), [batch.count(), 3]);
                let expected =
                    batch.indices().iter().flat_map(|&row| (0..3).map(move |at| row * 3 + at));
                assert!(x.iter().map(|&value| value as u64).eq(expected));
                order.extend_from_slice(batch.indices());
            }
        }
        orders.push(order.clone());
        order.sort_unstable();
        assert!(order.into_iter().eq(0..21));
    }
    assert_ne!(orders[0], orders[1]);
}

#[test]
fn a_batch_outlives_its_loader_and_its_daemon_on_another_thread() {
    let daemon = Daemon::start();
    let batch = json!({ "size": 3, "last": "pad", "pad": { "x": -1 } });
    let spec = json!({ "source": daemon.numbered_rows(2, 2), "batch": batch });
    let batch = daemon.builder(&spec).connect().unwrap().next_epoch().next().unwrap().unwrap();
    drop(daemon);
    let check = move || {
        assert_eq!(batch.array::<i32>("x").unwrap().as_slice().unwrap(), [0, 1, 2, 3, -1, -1]);
        assert_eq!(
            (batch.mask(), batch.lengths("x").unwrap()),
            (vec![true, true, false], vec![2, 2])
        );
    };
    std::thread::spawn(check).join().unwrap();
}

#[test]
fn a_packed_batch_tells_its_rows_and_its_padding() {
    let daemon = Daemon::start();
    let spec = json!({ "source": daemon.numbered_rows(3, 2), "batch": { "size": 2, "pack": 5 } });
    let mut loader = daemon.builder(&spec).connect().unwrap();
    assert_eq!((loader.steps(0), loader.batches(0)), (Some(1), Some(1)));
    let batch = loader.next_epoch().next().unwrap().unwrap();
    let values = |name| batch.array::<i32>(name).unwrap().iter().copied().collect::<Vec<_>>();
    assert_eq!(values("x"), [0, 1, 2, 3, 0, 4, 5, 0, 0, 0]);
    assert_eq!(values("cu_seqlens"), [0, 2, 4, 5, 7, 10]);
    assert!(
        batch
            .token_mask("x")
            .unwrap()
            .into_iter()
            .eq(values("segment_ids").iter().map(|&id| id > 0))
    );
    assert_eq!((batch.lengths("x").unwrap(), batch.sources()), (vec![4, 2], vec![0; 3]));
    assert_eq!((batch.step_elements(), batch.last_chunk()), (Some(6), true));
    assert_eq!(loader.stats().padding_share(), 0.4);
}

#[test]
fn a_wrong_name_or_type_of_field_is_explained() {
    let daemon = Daemon::start();
    let spec = json!({ "source": daemon.numbered_rows(2, 2), "batch": { "size": 2 } });
    let batch = daemon.builder(&spec).connect().unwrap().next_epoch().next().unwrap().unwrap();
    assert_eq!(batch.fields().collect::<Vec<_>>(), [("x", DType::I32)]);
    let refusal = |why: &str| Error::Field(why.into());
    assert_eq!(batch.array::<f32>("x").unwrap_err(), refusal("field \"x\" is int32, not float32"));
    assert_eq!(batch.bytes("x").unwrap_err(), refusal("field \"x\" is an array"));
    assert_eq!(
        batch.array::<i32>("y").unwrap_err(),
        refusal("field \"y\" is not in the batch, which has: x")
    );
}

#[test]
fn an_epoch_ends_with_one_error_when_the_daemon_goes() {
    let daemon = Daemon::start();
    let spec =
        json!({ "source": daemon.numbered_rows(100, 1), "prefetch": 4, "batch": { "size": 1 } });
    let mut loader = daemon.builder(&spec).connect().unwrap();
    drop(daemon);
    let mut results: Vec<_> = loader.next_epoch().collect();
    assert!(matches!(results.pop(), Some(Err(Error::Daemon(why))) if why.contains("was stopped")));
    assert!(results.iter().all(Result::is_ok));
}

#[test]
fn a_job_file_is_read_relative_to_its_folder() {
    let daemon = Daemon::start();
    daemon.numbered_rows(5, 1);
    let path = daemon.folder().join("job.toml");
    let text =
        "[streams.train]\nsource = { kind = 'npy', fields = { x = 'x.npy' } }\nbatch.size = 2";
    std::fs::write(&path, text).unwrap();
    let builder = Loader::builder(Spec::from_file(&path, "train").unwrap());
    let mut loader = builder.rank(0, 1).socket(daemon.socket()).connect().unwrap();
    assert_eq!(loader.next_epoch().filter(Result::is_ok).count(), 3);
    assert_eq!(loader.stats().delivered, 5);
}

#[test]
fn a_batchs_state_resumes_after_it_through_json_and_at_another_world_size() {
    let daemon = Daemon::start();
    let spec =
        json!({ "source": daemon.numbered_rows(21, 3), "shuffle": true, "batch": { "size": 4 } });
    let mut first = daemon.builder(&spec).connect().unwrap();
    let whole: Vec<Batch> = first.next_epoch().collect::<Result<_, _>>().unwrap();
    assert_eq!(first.state_dict(), whole[5].state());
    assert_eq!((first.state_dict().epoch(), first.state_dict().step()), (1, 0));

    let state = serde_json::from_str(&serde_json::to_string(&whole[1].state()).unwrap()).unwrap();
    let mut second = daemon.builder(&spec).rank(1, 2).connect().unwrap();
    second.load_state_dict(&state, true).unwrap();
    let next = second.next_epoch().next().unwrap().unwrap();
    assert_eq!((next.step(), next.indices()), (2, whole[3].indices()));

    let other = json!({ "source": spec["source"], "batch": { "size": 4 } });
    let refused = daemon.builder(&other).connect().unwrap().load_state_dict(&state, true);
    assert!(matches!(refused, Err(Error::Spec(why)) if why.contains("shuffle was true")));
}
