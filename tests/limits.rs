//! Peers that break the protocol or the limits are cut off, and a trainer beside them notices nothing.

mod support;

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ringfeed::Loader;
use ringfeed::internal::Sponsor;
use ringfeed_protocol::link::{Link, LinkError, MAX_MESSAGE};
use ringfeed_protocol::message::{
    Attach, Failure, FromSponsor, FromTrainer, FromWorker, MAX_REQUESTS, MAX_SEATS, SpecText,
    StreamId, ToSponsor, ToTrainer, ToWorker,
};
use ringfeed_shm::ring::CONTROL_WORDS;
use ringfeed_shm::{Segment, descriptor};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use support::Daemon;

type Client = Link<FromTrainer, ToTrainer>;

const PATIENCE: Duration = Duration::from_secs(30);

fn rows(loader: &mut Loader) -> Vec<i32> {
    loader.set_epoch(0);
    let batches = loader.next_epoch().map(Result::unwrap);
    batches.flat_map(|batch| batch.array::<i32>("x").unwrap().to_owned()).collect()
}

/// Runs `abuse` while a trainer reads one epoch again and again, and must always get the same.
fn undisturbed(abuse: impl FnOnce(&Daemon, &Value) + Send) {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let daemon = Daemon::start();
    let source = daemon.numbered_rows(2000, 4);
    let spec = json!({ "source": source, "shuffle": true, "batch": { "size": 100 } });
    let mut loader = daemon.builder(&spec).connect().unwrap();
    let (quiet, is_over) = (rows(&mut loader), AtomicBool::new(false));
    assert_eq!(quiet.len(), 8000);
    std::thread::scope(|scope| {
        let abuser = scope.spawn(|| abuse(&daemon, &spec));
        while !is_over.fetch_or(abuser.is_finished(), Relaxed) {
            assert!(rows(&mut loader) == quiet);
            std::thread::sleep(Duration::from_millis(10));
        }
    });
}

fn connect(daemon: &Daemon) -> UnixStream {
    let socket = UnixStream::connect(daemon.socket()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn tell<Out: Serialize, In>(link: &mut Link<Out, In>, message: &Out) -> Result<(), LinkError> {
    link.sender.send(message)?;
    link.sender.flush_all()
}

fn hear<Out, In: DeserializeOwned>(link: &mut Link<Out, In>) -> In {
    for _ in 0..1000 {
        match link.receiver.try_recv().unwrap() {
            Some(message) => return message,
            None => link.receiver.wait(Some(PATIENCE / 1000), None).unwrap(),
        }
    }
    panic!("no message has come");
}

fn refusal(link: &mut Client) -> String {
    match hear(link) {
        ToTrainer::Refused(why) => why.to_string(),
        other => panic!("{other:?}"),
    }
}

/// All that the daemon says before it hangs up.
fn last_words(mut socket: &UnixStream) -> String {
    let mut bytes = Vec::new();
    let end = socket.read_to_end(&mut bytes).map_err(LinkError::from);
    assert!(matches!(end, Ok(_) | Err(LinkError::Closed)), "{end:?}");
    String::from_utf8_lossy(&bytes).into()
}

fn ask(socket: UnixStream, spec: SpecText) -> Client {
    let mut link = Link::new(socket);
    let attach = Attach { spec, rank: 0, world_size: 1, job: String::new(), numa_node: None };
    tell(&mut link, &FromTrainer::Attach(attach)).unwrap();
    link
}

fn attach(daemon: &Daemon, spec: SpecText) -> Client {
    let mut link = ask(connect(daemon), spec);
    assert_eq!(hear(&mut link), ToTrainer::Welcome);
    link.accept_rings().unwrap();
    link
}

fn text(json: impl ToString) -> SpecText {
    SpecText::Json { text: json.to_string(), base: "/".into() }
}

const RELAY: SpecText = SpecText::Relay { depth: 1, hang_limit: Duration::MAX };

/// A trainer that brings its own workers, and its sponsor's socket.
fn invited(daemon: &Daemon, spec: SpecText) -> (Client, std::os::fd::OwnedFd) {
    let mut link = attach(daemon, spec);
    assert!(matches!(hear(&mut link), ToTrainer::Invited(_)));
    let sponsor = link.receiver.descriptor().unwrap();
    (link, sponsor)
}

/// The start of a frame whose body has `len` bytes.
fn preamble(len: usize) -> Vec<u8> {
    let version = ringfeed_protocol::VERSION.to_le_bytes();
    [&b"RNGF"[..], &version, &[0, 0], &(len as u32).to_le_bytes()].concat()
}

#[test]
fn junk_on_the_socket_is_cut_off() {
    undisturbed(|daemon, _| {
        for (junk, why) in [
            (b"GET / HTTP/1.1".to_vec(), "does not speak ringfeed's protocol"),
            (preamble(MAX_MESSAGE + 1), "over the limit of 64 MiB"),
            ([preamble(40), vec![0xff; 40]].concat(), "malformed"),
        ] {
            let mut socket = connect(daemon);
            socket.write_all(&junk).unwrap();
            assert!(last_words(&socket).contains(why), "{why}");
        }
        let socket = connect(daemon);
        descriptor::send(socket.as_fd(), b"R", Some(std::io::stderr().as_fd())).unwrap();
        assert!(last_words(&socket).contains("descriptors that belong to nothing"));
    });
}

#[test]
fn junk_in_the_control_words_is_cut_off() {
    undisturbed(|daemon, spec| {
        let mut state = 1u64;
        for round in 0..40 {
            let mut socket = connect(daemon);
            let mut link = ask(socket.try_clone().unwrap(), text(spec));
            assert_eq!(hear(&mut link), ToTrainer::Welcome);
            let rings = Segment::map(&link.receiver.descriptor().unwrap()).unwrap().into_halves();
            for word in rings.iter().flat_map(|ring| &ring[..2 * CONTROL_WORDS]) {
                // Small numbers pass for positions and lengths, so the junk is read as messages.
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                word.store(if round % 2 == 0 { state } else { 1 + (state >> 59) }, Relaxed);
            }
            // This wakes the daemon, unless it has hung up already.
            let _ = socket.write_all(&preamble(0));
            last_words(&socket);
        }
    });
}

#[test]
fn the_silent_and_the_slow_are_cut_off_but_not_a_trainer_that_sleeps_on_a_full_ring() {
    undisturbed(|daemon, spec| {
        let mut deep = spec.clone();
        (deep["prefetch"], deep["batch"]["size"]) = (1024.into(), 1.into());
        let mut sleeper = daemon.builder(&deep).connect().unwrap();

        let sockets: Vec<_> = (0..300).map(|_| connect(daemon)).collect();
        for mut socket in sockets.iter().skip(100).step_by(2) {
            socket.write_all(&[preamble(1000), vec![0; 10]].concat()).unwrap();
        }
        let mut latecomer = daemon.builder(spec).connect().unwrap();
        for (age, socket) in sockets.iter().enumerate() {
            let why = if age < 45 { "256 newer connections" } else { "did not attach within 5s" };
            assert!(last_words(socket).contains(why), "{age}");
        }
        assert!(rows(&mut sleeper) == rows(&mut latecomer));
    });
}

#[test]
fn unfinished_messages_take_no_more_than_their_limit() {
    undisturbed(|daemon, _| {
        let most = [preamble(MAX_MESSAGE), vec![0; 45 << 20]].concat();
        let sockets = [(); 3].map(|()| connect(daemon));
        sockets.iter().for_each(|mut socket| socket.write_all(&most).unwrap());
        assert!(last_words(&sockets[0]).contains("more than the limit of 128 MiB"));
        (&sockets[1]).write_all(&[0; 1 << 20]).unwrap();
    });
}

#[test]
fn a_flood_of_seeks_is_cut_off() {
    undisturbed(|daemon, spec| {
        let mut loader = daemon.builder(spec).connect().unwrap();
        (1..70_000).for_each(|epoch| loader.set_epoch(epoch));
        let error = loader.next_epoch().next().unwrap().unwrap_err().to_string();
        assert!(error.contains("sent 65536 messages and took no batch"), "{error}");
    });
}

#[test]
fn a_trainer_that_never_reads_is_cut_off() {
    undisturbed(|daemon, _| {
        const ROUND: usize = 10_000;
        let (mut link, sponsor) = invited(daemon, RELAY);
        let mut sponsor = Sponsor::new(sponsor);
        // The requests of a worker that ends are each answered.
        let mut round = || {
            let request = FromTrainer::Request { seat: 0, payload: Vec::new() };
            (0..ROUND).try_for_each(|_| tell(&mut link, &request)).ok()?;
            let _worker = sponsor.hire(0).ok()?;
            sponsor.ended(0, String::new().into());
            Some(())
        };
        let unread = ROUND * (0..30).map_while(|_| round()).count();
        assert!((2 * MAX_REQUESTS..3 * MAX_REQUESTS).contains(&unread), "{unread}");
    });
}

#[test]
fn a_sponsor_that_never_takes_its_descriptors_is_cut_off() {
    undisturbed(|daemon, _| {
        let (mut link, sponsor) = invited(daemon, RELAY);
        let mut sponsor = Link::<_, ToSponsor>::new(sponsor.into());
        let _ = (0..40).try_for_each(|seat| tell(&mut sponsor, &FromSponsor::Hire(seat)));
        assert!(refusal(&mut link).contains("it does not read its messages"));
    });
}

#[test]
fn a_guest_worker_can_harm_neither_the_daemon_nor_another_stream() {
    undisturbed(|daemon, _| {
        let spec = json!({ "source": { "kind": "command" }, "batch": { "size": 1 } });
        let (mut link, sponsor) = invited(daemon, text(spec));
        let mut sponsor = Sponsor::new(sponsor);
        let mut worker = Link::<FromWorker, _>::new(sponsor.hire(0).unwrap().into());
        assert_eq!(hear(&mut worker), ToWorker::Welcome);
        worker.accept_rings().unwrap();
        let ToWorker::Index(index, _) = hear(&mut worker) else { panic!("no index is wanted") };

        // Its owner could change this under the daemon's mapping.
        let writable = Arc::new(Segment::allocate(c"test", 4096).unwrap());
        worker.sender.send_with(&FromWorker::Indexed(index, Ok(())), writable).unwrap();
        worker.sender.flush_all().unwrap();
        assert!(refusal(&mut link).contains("the shared memory is not sealed"));

        // The healthy trainer was the first to connect.
        let slander = FromWorker::Described(StreamId(1), Err(Failure::Daemon("no".into())));
        tell(&mut worker, &slander).unwrap();
        assert!(sponsor.hire(1).is_ok());
    });
}

#[test]
fn a_spec_that_is_too_large_or_too_deep_is_refused_at_both_ends() {
    undisturbed(|daemon, spec| {
        let with_ops =
            |ops| json!({ "source": spec["source"], "batch": spec["batch"], "ops": ops });
        let nested = |depth| with_ops((1..depth).fold(json!(0), |inner, _| json!([inner])));
        assert!(ringfeed::Spec::from_value(&nested(32)).is_ok());
        for (spec, why) in [
            (nested(33), "ops: a spec may be nested at most 32 deep"),
            (
                with_ops("x".repeat(17 << 20).into()),
                "has 17.0 MiB as JSON, and may have at most 16",
            ),
        ] {
            assert!(ringfeed::Spec::from_value(&spec).unwrap_err().to_string().contains(why));
            assert!(refusal(&mut attach(daemon, text(spec))).contains(why));
        }
        assert!(
            refusal(&mut attach(daemon, text("[".repeat(1 << 20)))).contains("recursion limit")
        );
    });
}

#[test]
fn loaders_and_their_workers_are_refused_past_their_limits_and_fit_again_later() {
    if getrlimit(Resource::RLIMIT_NOFILE).unwrap().1 < 8192 {
        // The test harness would swallow what `eprintln!` prints.
        return std::io::stderr().write_all(b"skipped: needs 8,192 open files\n").unwrap();
    }
    undisturbed(|daemon, spec| {
        let mut all: Vec<_> = (1..1024).map(|_| invited(daemon, RELAY)).collect();
        let error = daemon.builder(spec).connect().unwrap_err().to_string();
        assert!(error.contains("it has 1024 loaders, which is its limit"), "{error}");

        let mut hired = Vec::new();
        for (link, sponsor) in all.drain(..3) {
            let mut sponsor = Sponsor::new(sponsor);
            let workers: Vec<_> =
                (0..MAX_SEATS).map_while(|seat| sponsor.hire(seat).ok()).collect();
            hired.push((workers, link, sponsor));
        }
        assert_eq!(hired.iter().map(|crew| crew.0.len()).collect::<Vec<_>>(), [1024, 1024, 0]);
        assert!(refusal(&mut hired[2].1).contains("2048 workers, which is its limit"));
        assert_eq!(rows(&mut daemon.builder(spec).connect().unwrap()).len(), 8000);
    });
}
