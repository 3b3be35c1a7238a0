//! A daemon's settings: flags first, then the config file's `[daemon]` table, then the defaults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ringfeed_plan::Group;
use ringfeed_protocol::human_size;
use ringfeed_protocol::socket::SocketPath;
use ringfeed_protocol::spec::{JobFile, SpecError, StreamSpec, Table};

use crate::access::Access;

pub const MAX_WORKERS: usize = 1024;
const MAX_GROUP: usize = 1 << 16;
const KEYS: &[&str] =
    &["socket", "workers", "memory", "max_group", "metrics", "users", "groups", "roots"];

/// What the command line says.
#[derive(Debug, Default)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    pub workers: Option<usize>,
    pub memory: Option<u64>,
    pub idle: Option<Duration>,
    pub metrics: Option<SocketAddr>,
}

#[derive(Debug)]
pub struct Config {
    pub socket: SocketPath,
    pub workers: usize,
    pub memory: u64,
    pub max_group: usize,
    /// How long to go on without a trainer; `None` is for ever.
    pub idle: Option<Duration>,
    pub metrics: Option<SocketAddr>,
    pub access: Access,
    pub file: Option<JobFile>,
    /// Set if there is a file.
    pub start: Option<Start>,
}

/// What a daemon was started with, which a reload compares its file to.
#[derive(Debug)]
pub struct Start {
    pub path: PathBuf,
    flags: Options,
    written: Written,
}

/// The config file as it is now.
pub struct Revision {
    pub file: JobFile,
    /// The keys of `[daemon]` that a restart would change.
    pub pending_keys: Vec<&'static str>,
}

/// An IP address or `localhost`, and a port. No name is looked up, and no host is assumed.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    numeric.as_deref().unwrap_or(text).parse().map_err(|_| {
        "expected an IP address and a port, such as 127.0.0.1:9477, or 0.0.0.0:9477 for all \
         interfaces"
            .into()
    })
}

/// Refuses a budget so small that its unit must have been left out.
pub fn check_memory(bytes: u64) -> Result<u64, String> {
    match bytes {
        ..0x1_0000 => {
            Err(format!("{bytes} bytes is under the least of 64KiB; add a unit, as in 4GiB"))
        }
        _ => Ok(bytes),
    }
}

/// What the `[daemon]` table says.
#[derive(Debug, Default)]
struct Written {
    socket: Option<PathBuf>,
    workers: Option<usize>,
    memory: Option<u64>,
    max_group: Option<usize>,
    metrics: Option<SocketAddr>,
    access: Access,
}

fn read_daemon(file: &JobFile) -> Result<Written, String> {
    let daemon = |daemon: Table<'_>| -> Result<_, SpecError> {
        daemon.allow(KEYS)?;
        let count = |name, most| daemon.get(name).map(|count| count.int(1..=most)).transpose();
        Ok(Written {
            socket: daemon.maybe("socket", |path| Ok(file.folder().join(path.str()?)))?,
            workers: count("workers", MAX_WORKERS)?,
            memory: daemon.maybe("memory", |size| {
                check_memory(size.size()?).map_err(|why| size.error(why))
            })?,
            max_group: count("max_group", MAX_GROUP)?,
            metrics: daemon.maybe("metrics", |address| {
                parse_address(address.str()?).map_err(|why| address.error(why))
            })?,
            access: Access::parse(&daemon, file.folder())?,
        })
    };
    file.with_root(|root| root.or("daemon", <_>::default(), |d| daemon(d.table()?)))
}

/// The streams are checked too, so that a mistake in one shows when the daemon starts and not when
/// a trainer first asks for it.
fn read(file: &JobFile) -> Result<Written, String> {
    let settings = read_daemon(file)?;
    for name in file.stream_names()? {
        let (_, spec, origin) = file.stream(Some(name))?;
        StreamSpec::parse(spec, file.folder().into()).map_err(|error| origin.locate(&error))?;
    }
    Ok(settings)
}

/// What a daemon has to work with.
#[derive(Clone, Copy, Debug)]
pub struct Means {
    pub workers: usize,
    pub memory: u64,
    pub max_group: usize,
}

impl Means {
    /// By a job file's `[daemon]` table, whatever its streams are like.
    pub fn of_job(file: Option<&JobFile>) -> Result<Means, String> {
        Means::new(&Options::default(), &file.map(read_daemon).transpose()?.unwrap_or_default())
    }

    fn new(flags: &Options, written: &Written) -> Result<Means, String> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let limit = ringfeed_protocol::cgroup::memory_limit();
        let memory = flags.memory.or(written.memory).unwrap_or(limit / 4);
        // The rest is for the processes themselves.
        let most = limit / 4 * 3;
        if memory > most {
            tracing::warn!(
                "the memory budget is cut from {} to {}, three quarters of the {} that the RAM or \
                 the cgroup allows",
                human_size(memory),
                human_size(most),
                human_size(limit)
            );
        }
        Ok(Means {
            workers: flags.workers.or(written.workers).unwrap_or(cores),
            memory: memory.min(most),
            max_group: written.max_group.unwrap_or(Group::DEFAULT_LIMIT),
        })
    }
}

fn choose_socket(flags: &Options, written: &Written) -> Result<SocketPath, String> {
    let mut socket = SocketPath::find(flags.socket.clone())?;
    if !socket.named {
        socket = SocketPath::find(written.socket.clone())?;
    }
    if written.access.is_shared() && !socket.named {
        let why = "a daemon with `users` or `groups` needs a socket that they can reach; set \
                   `socket` in [daemon], or pass --socket";
        return Err(why.into());
    }
    Ok(socket)
}

impl Config {
    pub fn new(flags: Options) -> Result<Config, String> {
        let file = flags.config.as_deref().map(JobFile::read).transpose()?;
        let written = file.as_ref().map(read).transpose()?.unwrap_or_default();
        let socket = choose_socket(&flags, &written)?;
        let Means { workers, memory, max_group } = Means::new(&flags, &written)?;
        let (idle, metrics) = (flags.idle, flags.metrics.or(written.metrics));
        let access = written.access.clone();
        let start = flags.config.clone().map(|path| Start { path, flags, written });
        Ok(Config { socket, workers, memory, max_group, idle, metrics, access, file, start })
    }
}

impl Start {
    /// Refuses whatever a restart would refuse to read. It may block for ever, as on a dead mount.
    pub fn reread(&self) -> Result<Revision, String> {
        let Start { path, flags, written: old } = self;
        // A pipe that has been read is empty now, and that would pass for a file with no streams.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(format!("{}: only a regular file can be read again", path.display()));
        }
        let file = JobFile::read(path)?;
        let new = read(&file)?;
        let keys = [
            ("socket", choose_socket(flags, old)?.path() != choose_socket(flags, &new)?.path()),
            ("workers", flags.workers.is_none() && old.workers != new.workers),
            ("memory", flags.memory.is_none() && old.memory != new.memory),
            ("max_group", old.max_group != new.max_group),
            ("metrics", flags.metrics.is_none() && old.metrics != new.metrics),
            ("users", old.access.users != new.access.users),
            ("groups", old.access.groups != new.access.groups),
            ("roots", old.access.roots != new.access.roots),
        ];
        let pending_keys = keys.iter().filter(|(_, differs)| *differs).map(|(key, _)| *key);
        Ok(Revision { file, pending_keys: pending_keys.collect() })
    }
}
