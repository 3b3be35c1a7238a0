//! Who may use the daemon besides its own user, and which files it reads for them.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Group, User as Account, geteuid};
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_shm::descriptor::peer_groups;

/// Whose a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    /// The one that the daemon runs as.
    Owner,
    Other(u32),
}

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub users: Vec<u32>,
    pub groups: Vec<u32>,
    /// Absolute, with no links in them.
    pub roots: Vec<PathBuf>,
}

fn each<T>(
    daemon: &Table<'_>,
    name: &str,
    read: impl Fn(&Entry<'_>) -> Result<T, SpecError>,
) -> Result<Vec<T>, SpecError> {
    daemon.or(name, Vec::new(), |list| list.list()?.iter().map(read).collect())
}

/// A user or a group, by number or by name.
fn id(
    entry: &Entry<'_>,
    kind: &str,
    look_up: fn(&str) -> nix::Result<Option<u32>>,
) -> Result<u32, SpecError> {
    let Ok(name) = entry.str() else {
        return entry.int(0..=u32::MAX - 1).map_err(|_| entry.expected("a name or a number"));
    };
    look_up(name)
        .map_err(|error| entry.error(format!("cannot look up the {kind} \"{name}\": {error}")))?
        .ok_or_else(|| entry.error(format!("there is no {kind} \"{name}\"")))
}

fn root(entry: &Entry<'_>, base: &Path) -> Result<PathBuf, SpecError> {
    let path = match entry.str()? {
        "" => return Err(entry.expected("a folder")),
        path => base.join(path),
    };
    let folder = path.canonicalize().and_then(|found| match found.is_dir() {
        true => Ok(found),
        false => Err(io::ErrorKind::NotADirectory.into()),
    });
    folder.map_err(|error| entry.error(format!("{}: {error}", path.display())))
}

impl Access {
    /// From the `[daemon]` table, whose relative paths start at `base`.
    pub fn parse(daemon: &Table<'_>, base: &Path) -> Result<Access, SpecError> {
        let user = |name: &str| Ok(Account::from_name(name)?.map(|user| user.uid.as_raw()));
        let group = |name: &str| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw()));
        Ok(Access {
            users: each(daemon, "users", |entry| id(entry, "user", user))?,
            groups: each(daemon, "groups", |entry| id(entry, "group", group))?,
            roots: each(daemon, "roots", |entry| root(entry, base))?,
        })
    }

    pub fn is_shared(&self) -> bool {
        !(self.users.is_empty() && self.groups.is_empty())
    }

    /// The user and the pid at the other end of `socket`, or why that user is not served.
    pub fn admit(&self, socket: &UnixStream) -> io::Result<(User, u32)> {
        let peer = getsockopt(socket, PeerCredentials)?;
        let (uid, pid) = (peer.uid(), peer.pid() as u32);
        if uid == geteuid().as_raw() {
            return Ok((User::Owner, pid));
        }
        let is_listed = |gid: &u32| self.groups.contains(gid);
        if self.users.contains(&uid)
            || is_listed(&peer.gid())
            || (!self.groups.is_empty() && peer_groups(socket.as_fd())?.iter().any(is_listed))
        {
            return Ok((User::Other(uid), pid));
        }
        Err(io::Error::other(format!(
            "uid {uid} is in neither `users` nor `groups` of its [daemon] table"
        )))
    }
}
