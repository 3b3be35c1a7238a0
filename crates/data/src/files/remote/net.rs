//! This process's connections, the thread that serves them, and when to try a request again.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{env, io};

use reqwest::{Client, Url, redirect};
use tokio::runtime::{self, Runtime};

use super::lock;
use super::trouble::{Kind, Trouble, causes};
use crate::files::per_process::PerProcess;

const PATIENCE_VARIABLE: &str = "RINGFEED_RETRY_SECONDS";

/// A worker may wait this long for another's fetch and as long for its own, and it tries a task
/// three times. That must stay under the default of `hang_seconds`.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);

const FIRST_PAUSE: Duration = Duration::from_millis(25);

static NET: PerProcess<Net> = PerProcess::new();

static PATIENCE: LazyLock<Option<Duration>> = LazyLock::new(|| {
    let Ok(text) = env::var(PATIENCE_VARIABLE) else { return Some(DEFAULT_PATIENCE) };
    text.parse().ok().filter(|seconds| (0.1..=1e6).contains(seconds)).map(Duration::from_secs_f64)
});

#[derive(Default)]
struct Net {
    runtime: Mutex<Option<&'static Runtime>>,
    /// By whether they speak TLS, and whether they pass the environment's proxies by.
    clients: Mutex<HashMap<(bool, bool), Client>>,
    /// Each that has answered, with when it was given up if it has not answered since.
    servers: Mutex<HashMap<String, Option<Instant>>>,
}

/// How long a request is tried.
pub fn patience() -> Duration {
    PATIENCE.unwrap_or(DEFAULT_PATIENCE)
}

/// How long one try may go without progress.
pub fn stall() -> Duration {
    patience() / 4
}

/// Runs `work` on the thread that reads the sockets, so that no frame passes between threads.
pub fn run<T: Send + 'static>(
    work: impl Future<Output = Result<T, Trouble>> + Send + 'static,
) -> Result<T, Trouble> {
    if PATIENCE.is_none() {
        return Err(Trouble::lasting(format!("{PATIENCE_VARIABLE} must be from 0.1 to 1000000")));
    }
    let runtime = runtime().map_err(|why| Trouble::lasting(format!("cannot start I/O: {why}")))?;
    let done = runtime.block_on(runtime.spawn(work));
    done.unwrap_or_else(|_| Err(Trouble::lasting("the HTTP library failed")))
}

fn runtime() -> io::Result<&'static Runtime> {
    let mut slot = lock(&NET.get().runtime);
    if let Some(runtime) = *slot {
        return Ok(runtime);
    }
    let mut builder = runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).thread_name("ringfeed-net").enable_all().build()?;
    Ok(*slot.insert(Box::leak(Box::new(runtime))))
}

/// The client for `url`. It follows no redirect.
pub fn client(url: &Url) -> Result<Client, Trouble> {
    let (is_tls, is_near) = (url.scheme() == "https", is_near(url));
    let mut clients = lock(&NET.get().clients);
    if let Some(client) = clients.get(&(is_tls, is_near)) {
        return Ok(client.clone());
    }
    // It fails if the program has a provider already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Client::builder()
        .user_agent(concat!("ringfeed/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(stall() / 2)
        // S3 closes a connection that has been idle for 20 seconds.
        .pool_idle_timeout(Duration::from_secs(15))
        .http1_only();
    if is_near {
        builder = builder.no_proxy();
    }
    if !is_tls {
        // Otherwise a system with no certificates is an error.
        builder = builder.tls_certs_only([]);
    }
    let client = builder.build().map_err(|error| {
        let cause = causes(&error).last().map(ToString::to_string).unwrap_or_default();
        Trouble::lasting(format!("cannot set up TLS ({cause}); see to SSL_CERT_FILE"))
    })?;
    Ok(clients.entry((is_tls, is_near)).or_insert(client).clone())
}

/// Whether a proxy would reach another machine by this name.
fn is_near(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_loopback(),
        Err(_) => host == "localhost",
    }
}

pub async fn timed<T>(
    work: impl Future<Output = Result<T, Trouble>>,
    limit: Duration,
) -> Result<T, Trouble> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        Err(Trouble::new(Kind::Passing, format!("the server did not answer in {limit:?}")))
    })
}

/// The tries of one request.
pub struct Tries {
    server: String,
    since: Instant,
    count: u32,
    pause: Duration,
}

impl Tries {
    pub fn new(server: String) -> Tries {
        Tries { server, since: Instant::now(), count: 0, pause: FIRST_PAUSE }
    }

    /// The latest try brought something, so the next need not wait long.
    pub fn hurry(&mut self) {
        self.pause = FIRST_PAUSE;
    }

    pub fn succeed(self) {
        lock(&NET.get().servers).insert(self.server, None);
    }

    /// Waits until the next try is due, or gives up.
    pub async fn after(&mut self, mut trouble: Trouble) -> Result<(), Trouble> {
        if !matches!(trouble.kind, Kind::Passing | Kind::Unreachable) {
            return Err(trouble);
        }
        self.count += 1;
        let (servers, elapsed) = (&NET.get().servers, self.since.elapsed());
        let known = lock(servers).get(&self.server).copied();
        // A slip in an address, and a server that has just been given up, are told quickly.
        let is_hopeless = match known {
            None => trouble.kind == Kind::Unreachable,
            Some(given_up) => given_up.is_some_and(|time| time.elapsed() < patience()),
        };
        let left = (patience() / if is_hopeless { 30 } else { 1 }).saturating_sub(elapsed);
        if left.is_zero() && self.count > 1 {
            lock(servers).insert(self.server.clone(), Some(Instant::now()));
            trouble.why += &format!(", after {} tries in {elapsed:.1?}", self.count);
            return Err(trouble);
        }
        tracing::debug!("trying {} again: {trouble}", self.server);
        let jitter = 0.5 + (RandomState::new().hash_one(0) % 1000) as f64 / 1000.0;
        let pause = self.pause.mul_f64(jitter).max(trouble.pause).min(left);
        self.pause = (2 * self.pause).min(patience() / 12);
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

#[test]
fn only_this_machine_and_its_link_are_near() {
    let is_near = |host: &&str| is_near(&format!("http://{host}:1/").parse().unwrap());
    assert!(["localhost", "127.0.0.2", "[::1]", "169.254.0.1"].iter().all(is_near));
    assert!(!["localhost.example", "10.0.0.1", "[::2]"].iter().any(is_near));
}
