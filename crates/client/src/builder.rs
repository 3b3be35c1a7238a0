//! The options with which a loader connects.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use ringfeed_plan::Rank;
use ringfeed_protocol::message::{Attach, SpecText};
use ringfeed_protocol::socket::SocketPath;

use crate::attachment::{Approach, HirePython};
use crate::patience::Patience;
use crate::relay::Relay;
use crate::request::Request;
use crate::sponsor::Invitation;
use crate::{Error, Loader, Spec, launcher};

pub(crate) fn no_python(_: Invitation) -> Result<(), Error> {
    Err(Error::Spec("the op \"python\" needs a Python trainer, whose workers run it".into()))
}

/// Made by [`Loader::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    spec: Spec,
    rank: Option<(u32, u32)>,
    job: Option<String>,
    socket: Option<PathBuf>,
    timeout: Duration,
    gpu: Option<u32>,
}

impl Builder {
    pub(crate) fn new(spec: Spec) -> Builder {
        Builder {
            spec,
            rank: None,
            job: None,
            socket: None,
            timeout: Duration::from_secs(60),
            gpu: None,
        }
    }

    /// This trainer's place in its job. By default it is read from `RANK` and `WORLD_SIZE`, else
    /// from `SLURM_PROCID` and `SLURM_NTASKS`; with neither, the trainer is alone.
    pub fn rank(self, rank: u32, world_size: u32) -> Builder {
        Builder { rank: Some((rank, world_size)), ..self }
    }

    /// Names the job, whose ranks share one listing of the data. By default a job is the children
    /// of one process, or one Slurm step.
    pub fn job(self, name: impl Into<String>) -> Builder {
        Builder { job: Some(name.into()), ..self }
    }

    /// The daemon's socket. By default it is `RINGFEED_SOCKET`, else the user's own.
    pub fn socket(self, path: impl Into<PathBuf>) -> Builder {
        Builder { socket: Some(path.into()), ..self }
    }

    /// How long to wait for the daemon to appear and to answer, at the start and after it has
    /// died; a minute by default. It does not limit indexing, or a slow batch.
    pub fn timeout(self, timeout: Duration) -> Builder {
        Builder { timeout, ..self }
    }

    /// The number of the GPU that the batches are for, if it may not be the local rank's.
    #[doc(hidden)]
    pub fn gpu(self, gpu: Option<u32>) -> Builder {
        Builder { gpu, ..self }
    }

    /// Attaches to the daemon, which opens the data and starts on the first epoch.
    pub fn connect(self) -> Result<Loader, Error> {
        self.connect_with(&mut Patience::endless(), &mut no_python)
    }

    #[doc(hidden)]
    pub fn connect_with(
        self,
        patience: &mut Patience<'_>,
        hire: HirePython<'_>,
    ) -> Result<Loader, Error> {
        let (approach, from) = self.settle()?;
        Ok(Loader::new(approach.attach(patience, hire)?, approach, from))
    }

    /// For a relay whose trainer usually has `depth` requests open.
    #[doc(hidden)]
    pub fn for_relay(depth: usize, hang_limit: Duration) -> Builder {
        Builder::new(Spec { text: SpecText::Relay { depth, hang_limit }, origin: None })
    }

    /// Returns the relay with the socket for its crew's sponsor.
    #[doc(hidden)]
    pub fn connect_relay(self, patience: &mut Patience<'_>) -> Result<(Relay, OwnedFd), Error> {
        Relay::attach(self.settle()?.0.request, patience)
    }

    /// Also returns where the rank was found.
    fn settle(self) -> Result<(Approach, String), Error> {
        let (index, world_size, from) = match self.rank {
            Some((rank, world_size)) => (rank, world_size, "the arguments".into()),
            None => launcher::rank()?.unwrap_or((0, 1, "the default".into())),
        };
        let rank = Rank::new(index, world_size)
            .map_err(|error| Error::Spec(format!("{error}, in {from}")))?;
        tracing::info!("rank {index} of {world_size}, from {from}");
        let socket = SocketPath::find(self.socket).map_err(Error::Daemon)?;
        let job = self.job.unwrap_or_else(launcher::job);
        let numa_node = crate::gpu::numa_node(self.gpu);
        let attach = Attach { spec: self.spec.text, rank: index, world_size, job, numa_node };
        let request = Request { socket, attach, origin: self.spec.origin, timeout: self.timeout };
        Ok((Approach { request, rank, lost: None }, from))
    }
}
