//! Bytes on a socket, read as each type of message.

use std::fmt::Debug;
use std::io::Write;
use std::os::unix::net::UnixStream;

use ringfeed_protocol::VERSION;
use ringfeed_protocol::link::Link;
use ringfeed_protocol::message::{
    FromSponsor, FromTrainer, FromWorker, ToSponsor, ToTrainer, ToWorker,
};
use serde::{Serialize, de::DeserializeOwned};

/// A frame with message number 0.
fn frame(message: &[u8]) -> Vec<u8> {
    let len = (8 + message.len() as u32).to_le_bytes();
    [b"RNGF", &VERSION.to_le_bytes()[..], &[0; 2], &len, &[0; 8], message].concat()
}

fn receive<M: Serialize + DeserializeOwned>(socket: UnixStream) -> Vec<M> {
    let (mut receiver, mut messages) = (Link::<M, M>::new(socket).receiver, Vec::new());
    while receiver.read_socket().is_ok() {
        match receiver.try_recv() {
            Ok(message) => messages.extend(message),
            Err(_) => break,
        }
    }
    messages
}

/// Returns the messages in `bytes`, and what comes out when those are sent on.
fn read<M: Serialize + DeserializeOwned>(bytes: &[u8]) -> (Vec<M>, Vec<M>) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.write_all(bytes).unwrap();
    drop(ours);
    let (messages, (ours, theirs)) = (receive(theirs), UnixStream::pair().unwrap());
    let mut sender = Link::<M, M>::new(ours).sender;
    messages.iter().for_each(|message| sender.send(message).unwrap());
    sender.flush_all().unwrap();
    drop(sender);
    (messages, receive(theirs))
}

fn same<M: PartialEq + Debug>((first, second): (Vec<M>, Vec<M>)) {
    assert_eq!(first, second);
}

/// For messages with JSON in them, whose floats may change in the last digit.
fn as_many<M>((first, second): (Vec<M>, Vec<M>)) {
    assert_eq!(first.len(), second.len());
}

pub fn run(kind: u8, bytes: &[u8]) {
    let bytes = &if kind < 6 { bytes.to_vec() } else { frame(bytes) };
    match kind % 6 {
        0 => same(read::<FromTrainer>(bytes)),
        1 => same(read::<FromWorker>(bytes)),
        2 => same(read::<FromSponsor>(bytes)),
        3 => same(read::<ToSponsor>(bytes)),
        4 => as_many(read::<ToTrainer>(bytes)),
        _ => as_many(read::<ToWorker>(bytes)),
    }
}
