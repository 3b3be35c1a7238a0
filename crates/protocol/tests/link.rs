//! A link keeps its messages in order, whichever way each one takes.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ringfeed_protocol::link::{Link, LinkError, MAX_MESSAGE};
use ringfeed_shm::Blob;

type End = Link<String, String>;

fn linked() -> (End, End) {
    let (near, far) = UnixStream::pair().unwrap();
    let (mut near, mut far) = (End::new(near), End::new(far));
    near.offer_rings(64 << 10, &"rings".into()).unwrap();
    near.sender.flush_all().unwrap();
    assert_eq!(next(&mut far).unwrap(), "rings");
    far.accept_rings().unwrap();
    (near, far)
}

fn next(end: &mut End) -> Result<String, LinkError> {
    loop {
        match end.receiver.try_recv()? {
            Some(message) => return Ok(message),
            None => end.receiver.wait(None, None)?,
        }
    }
}

/// Mostly small, some larger than the ring, and together far more than the ring and the socket hold.
fn message(number: usize) -> String {
    format!("{number},").repeat(if number.is_multiple_of(97) { 40_000 } else { number % 50 })
}

#[test]
fn order_survives_full_rings_large_messages_and_descriptors() {
    let (mut near, mut far) = linked();
    let sender = std::thread::spawn(move || {
        for number in 0..5000usize {
            if number.is_multiple_of(13) {
                let blob = Blob::seal(&number.to_ne_bytes()).unwrap();
                near.sender.send_with(&message(number), Arc::new(blob)).unwrap();
            } else {
                near.sender.send(&message(number)).unwrap();
            }
            if number.is_multiple_of(700) {
                near.sender.flush_all().unwrap();
            }
        }
        near.sender.flush_all().unwrap();
        drop(near);
    });
    for number in 0..5000usize {
        assert_eq!(next(&mut far).unwrap(), message(number));
        let blob =
            far.receiver.descriptor().ok().map(|fd| Blob::map(&fd).unwrap().as_ref().to_vec());
        assert_eq!(blob, number.is_multiple_of(13).then(|| number.to_ne_bytes().to_vec()));
    }
    sender.join().unwrap();
    assert!(matches!(next(&mut far), Err(LinkError::Closed)));
}

#[test]
fn a_busy_receiver_gets_nothing_on_its_socket() {
    use std::io::Read;
    use std::os::fd::AsFd;

    let (mut near, mut far) = linked();
    let mut socket = UnixStream::from(far.receiver.as_fd().try_clone_to_owned().unwrap());
    socket.set_nonblocking(true).unwrap();
    let mut rang = |near: &mut End, far: &mut End| {
        near.sender.send(&"hello".into()).unwrap();
        near.sender.flush_all().unwrap();
        assert_eq!(far.receiver.try_recv().unwrap().unwrap(), "hello");
        socket.read(&mut [0; 64]).is_ok()
    };
    assert!(!rang(&mut near, &mut far));
    assert!(far.receiver.arm());
    assert_eq!([rang(&mut near, &mut far), rang(&mut near, &mut far)], [true, false]);
}

#[test]
fn a_message_over_the_limit_is_refused_and_the_link_goes_on() {
    let (mut near, mut far) = linked();
    assert!(matches!(near.sender.send(&"x".repeat(MAX_MESSAGE)), Err(LinkError::TooLarge(_))));
    near.sender.send(&"small".into()).unwrap();
    assert_eq!(next(&mut far).unwrap(), "small");
}
