//! An HTTP server for one page. It waits for no client, and bounds their number, time and bytes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::limits::{Purpose, afford};

/// One more pushes out the oldest, so clients that say nothing cannot shut a scraper out.
const MAX_CLIENTS: usize = 32;
const LIFETIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// How long to rest when out of descriptors or memory, which would otherwise spin the thread.
const PAUSE: Duration = Duration::from_millis(200);

enum Stage {
    Asking,
    /// It gets the next page.
    Waiting,
    /// The response, and how much of it has been sent.
    Answered(Rc<str>, usize),
    /// A close with input unread would reset the connection, and might cost it the response.
    Leaving,
}

struct Client {
    socket: TcpStream,
    deadline: Instant,
    request: Vec<u8>,
    stage: Stage,
}

fn response(status: &str, body: &str) -> Rc<str> {
    let length = body.len();
    Rc::from(format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {length}\r\nAllow: GET\r\nConnection: close\r\n\r\n{body}"
    ))
}

/// What follows from the part of a request that has come.
fn route(request: &[u8]) -> Stage {
    let refuse = |status| Stage::Answered(response(status, "ringfeed serves GET /metrics\n"), 0);
    let text = String::from_utf8_lossy(request);
    if !text.contains("\n\r\n") && !text.contains("\n\n") {
        return match request.len() < MAX_REQUEST_BYTES {
            true => Stage::Asking,
            false => refuse("431 Request Header Fields Too Large"),
        };
    }
    match Vec::from_iter(text.lines().next().unwrap_or_default().split(' '))[..] {
        [method, target, "HTTP/1.0" | "HTTP/1.1"] => match (method, target.split('?').next()) {
            ("GET", Some("/metrics")) => Stage::Waiting,
            ("GET", _) => refuse("404 Not Found"),
            _ => refuse("405 Method Not Allowed"),
        },
        _ => refuse("400 Bad Request"),
    }
}

impl Client {
    fn interest(&self) -> PollFd<'_> {
        let is_answered = matches!(self.stage, Stage::Answered(..));
        let flags = if is_answered { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        PollFd::new(self.socket.as_fd(), flags)
    }

    /// Reads or writes once, and returns whether there is more to do.
    fn step(&mut self) -> io::Result<bool> {
        if let Stage::Answered(response, sent) = &mut self.stage {
            *sent += self.socket.write(&response.as_bytes()[*sent..])?;
            if *sent == response.len() {
                self.socket.shutdown(Shutdown::Write)?;
                self.stage = Stage::Leaving;
            }
            return Ok(true);
        }
        let mut buffer = [0; 4096];
        let count = self.socket.read(&mut buffer)?;
        self.request.extend(&buffer[..count]);
        if matches!(self.stage, Stage::Asking) {
            self.stage = route(&self.request);
        }
        Ok(count > 0 && self.request.len() < 2 * MAX_REQUEST_BYTES)
    }
}

fn accept(listener: &TcpListener) -> io::Result<Client> {
    let (socket, _) = listener.accept()?;
    afford(&socket, Purpose::Stream)?;
    socket.set_nonblocking(true)?;
    let deadline = Instant::now() + LIFETIME;
    Ok(Client { socket, deadline, request: Vec::new(), stage: Stage::Asking })
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Returns when `listener` is shut down. `page` gives `None` if the daemon does not answer.
pub fn serve(listener: &TcpListener, mut page: impl FnMut() -> Option<String>) {
    let mut clients = VecDeque::<Client>::new();
    loop {
        let timeout = clients.front().map_or(PollTimeout::NONE, |oldest| {
            let left = oldest.deadline.saturating_duration_since(Instant::now());
            (left + Duration::from_millis(1)).try_into().unwrap_or(PollTimeout::MAX)
        });
        let mut fds = Vec::from_iter(clients.iter().map(Client::interest));
        fds.push(PollFd::new(listener.as_fd(), PollFlags::POLLIN));
        if poll(&mut fds, timeout).is_err() {
            std::thread::sleep(PAUSE);
        }
        let mut stirred = Vec::from_iter(fds.iter().map(|fd| fd.any() != Some(false))).into_iter();
        let now = Instant::now();
        clients.retain_mut(|client| {
            (stirred.next() == Some(false) || client.step().unwrap_or_else(|e| is_passing(&e)))
                && now < client.deadline
        });
        let mut shared = None;
        for client in clients.iter_mut().filter(|client| matches!(client.stage, Stage::Waiting)) {
            let answer = shared.get_or_insert_with(|| match page() {
                Some(text) => response("200 OK", &text),
                None => response("503 Service Unavailable", "the daemon does not answer\n"),
            });
            client.stage = Stage::Answered(Rc::clone(answer), 0);
        }
        match accept(listener) {
            Ok(client) => {
                if clients.len() == MAX_CLIENTS {
                    clients.pop_front();
                }
                clients.push_back(client);
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            Err(error) if is_passing(&error) => {}
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}

#[test]
fn a_client_that_does_not_read_a_long_page_holds_up_no_other() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut pages = [Some("x".repeat(32 << 20)), Some("short".into()), None].into_iter();
    std::thread::spawn(move || serve(&listener, || pages.next().unwrap()));
    let ask = || {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        socket
    };
    let mut slow = ask();
    slow.read_exact(&mut [0]).unwrap();
    assert!(io::read_to_string(ask()).unwrap().ends_with("\r\n\r\nshort"));
    assert!(io::read_to_string(ask()).unwrap().starts_with("HTTP/1.1 503"));
    let rest = io::read_to_string(slow).unwrap();
    assert_eq!(rest.split_once("\r\n\r\n").unwrap().1.len(), 32 << 20);
}
