//! Objects in buckets and on web servers.
//!
//! A [`Reader`] takes its bytes from [`pieces`] in the [`store`], which all workers share, and
//! [`hints`] put them there beforehand. A [`transfer`] fetches one, through [`s3`] or [`web`].
//!
//! No message here holds a URL or more of a server's answer than its code, since either may hold a
//! secret. Callers name the object.

mod hints;
mod ledger;
mod net;
mod pieces;
mod place;
mod reader;
mod recent;
mod s3;
mod store;
mod transfer;
mod trouble;
mod web;
mod whole;

use std::io;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::hints::expect;
pub use self::reader::Reader;
pub use self::whole::{expect_whole, local_copy, whole};
use super::Object;
use super::listing::{Depth, Listed};
use crate::sources::gate::Gate;

/// The object at `url` as it is now.
pub fn head(url: &Path, gate: &Gate) -> io::Result<Object> {
    gate.admit_urls()?;
    Ok(transfer::look(url, 0)?.0)
}

/// What a bucket has under the URLs that start with `prefix`.
pub fn list(prefix: &str, depth: Depth, gate: &Gate) -> io::Result<Vec<Listed>> {
    gate.admit_urls()?;
    s3::list(prefix, depth)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
