//! Getting bytes of one version of an object, through failures.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use tokio::time::{self, Instant};

use super::net::{self, Tries};
use super::place::{Answer, Place};
use super::trouble::{Kind, Trouble};
use crate::files::{Mark, Object, Tag, Version, changed};

/// A body that brings less than this in the time of a stall is asked for again, from where it was.
const TRICKLE: u64 = 256 << 10;

/// The patience starts anew each time that so much has come.
const STRIDE: u64 = 4 * TRICKLE;

/// Where bytes go, in order.
pub trait Sink: Send + 'static {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()>;
}

impl Sink for Vec<u8> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.extend_from_slice(bytes);
        Ok(())
    }
}

/// A file, and the offset in it.
impl Sink for (File, u64) {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, self.1).map(|()| self.1 += bytes.len() as u64)
    }
}

/// The object at `url` as it is now, with its bytes if they are at most `most`.
///
/// It asks with GET, since a presigned URL is good for one method and HEAD's errors have no cause.
pub fn look(url: &Path, most: u64) -> io::Result<(Object, Option<Vec<u8>>)> {
    let (place, path) = (Place::parse(url.as_os_str())?, url.into());
    Ok(net::run(async move {
        let mut answer = first(&place, most.max(1)).await?;
        if answer.is_unsettled {
            time::sleep(Duration::from_secs(1)).await;
            answer = first(&place, most.max(1)).await?;
        }
        let unknown = || Tag::Unknown(RandomState::new().hash_one(SystemTime::now()));
        let tag = answer.tag.clone().unwrap_or_else(unknown);
        let (size, mark) = (answer.size, Mark { tag, has_ranges: answer.start.is_some() });
        let mut bytes = None;
        if size <= most {
            let room = Vec::with_capacity(size as usize);
            bytes = Some(pull(&place, (size, &mark.tag), 0..size, Some(answer), room).await?);
        } else if most == 0 && mark.has_ranges {
            // A connection is used again only if its answer was read.
            let _ = time::timeout(net::stall(), answer.body.next()).await;
        }
        Ok((Object { path, size, version: Version::Remote(mark) }, bytes))
    })?)
}

async fn first(place: &Place, len: u64) -> Result<Answer, Trouble> {
    let (mut tries, mut range) = (Tries::new(place.server()), Some(0..len));
    loop {
        match place.ask(range.clone(), None).await {
            Ok(answer) => {
                tries.succeed();
                return Ok(answer);
            }
            // It is empty.
            Err(trouble) if trouble.kind == Kind::BeyondEnd && range.is_some() => range = None,
            Err(trouble) => tries.after(trouble).await?,
        }
    }
}

/// Puts `range` of `object` into `sink`.
pub fn fetch<S: Sink>(object: &Object, range: Range<u64>, sink: S) -> io::Result<S> {
    let Version::Remote(Mark { tag, .. }) = object.version.clone() else {
        return Err(io::Error::other("it is not remote"));
    };
    let (place, size) = (Place::parse(&object.path)?, object.size);
    let pulled = net::run(async move { pull(&place, (size, &tag), range, None, sink).await });
    pulled.map_err(|trouble| match trouble.kind {
        Kind::Missing => changed("removed"),
        Kind::Changed | Kind::BeyondEnd => changed("changed"),
        _ => trouble.into(),
    })
}

async fn pull<S: Sink>(
    place: &Place,
    (size, tag): (u64, &Tag),
    mut left: Range<u64>,
    mut begun: Option<Answer>,
    mut sink: S,
) -> Result<S, Trouble> {
    let (mut tries, mut milestone) = (Tries::new(place.server()), left.start);
    while !left.is_empty() {
        let before = left.start;
        let tried = async {
            let answer = match begun.take() {
                Some(answer) => answer,
                None => place.ask(Some(left.clone()), Some(tag)).await?,
            };
            let is_same = matches!(tag, Tag::Unknown(_)) || answer.tag.as_ref() == Some(tag);
            if !is_same || answer.size != size {
                return Err(Trouble::new(Kind::Changed, "it changed while it was being read"));
            }
            drain(answer, &mut left, &mut sink).await
        };
        let Err(trouble) = tried.await else { break };
        if left.start - milestone >= STRIDE {
            (tries, milestone) = (Tries::new(place.server()), left.start);
        } else if left.start > before {
            tries.hurry();
        }
        tries.after(trouble).await?;
    }
    tries.succeed();
    Ok(sink)
}

/// Moves what the body has of `left` into `sink`.
async fn drain(
    mut answer: Answer,
    left: &mut Range<u64>,
    sink: &mut impl Sink,
) -> Result<(), Trouble> {
    let mut at = answer.start.unwrap_or(0);
    if at > left.start {
        return Err(Trouble::lasting("the server sends another range than was asked for"));
    }
    let (mut due, mut deadline) = (at + TRICKLE, Instant::now() + net::stall());
    while !left.is_empty() {
        let passing = |why| Trouble::new(Kind::Passing, why);
        let next = time::timeout_at(deadline, answer.body.next()).await;
        let frame = next
            .map_err(|_| passing("the answer stalled or came too slowly"))?
            .ok_or_else(|| passing("the answer ended early"))??;
        let within = |offset: u64| (offset - at).min(frame.len() as u64) as usize;
        let wanted = &frame[within(left.start)..within(left.end)];
        sink.put(wanted)
            .map_err(|why| Trouble::lasting(format!("cannot write to the disk cache ({why})")))?;
        left.start += wanted.len() as u64;
        at += frame.len() as u64;
        if at >= due {
            (due, deadline) = (at + TRICKLE, Instant::now() + net::stall());
        }
    }
    Ok(())
}
