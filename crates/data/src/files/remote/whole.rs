//! Objects that are needed all at once: arrays that are mapped, and files that no index knows.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use bincode::config;
use ringfeed_protocol::human_size;
use serde::{Deserialize, Serialize};

use super::ledger::Need;
use super::pieces::{Cuts, LARGE};
use super::store::{Outcome, Spot};
use super::{hints, net, s3, transfer};
use crate::files::disk::Claim;
use crate::files::{Limit, Object, Version, disk};
use crate::sources::gate::Gate;
use crate::sources::parallel;

/// The length of each of the requests that fetch a long object side by side.
const SHARE: u64 = 4 * LARGE;

/// A copy of `object` in the store, where it stays for as long as it is open or mapped.
pub fn local_copy(object: &Object, gate: &Gate) -> io::Result<File> {
    gate.admit_urls()?;
    let (cuts, size) = (Cuts::of(object), object.size);
    let share = SHARE.max(cuts.fitting(0, 0).len());
    let starts = Vec::from_iter((0..size.div_ceil(share).min(1 << 24)).map(|at| at * share));
    let fill = |file: &File| {
        let fetch = |&start: &u64| {
            let range = start..size.min(start + share);
            transfer::fetch(object, range, (file.try_clone()?, start)).map(drop)
        };
        parallel::try_map(&starts, fetch).map(drop)
    };
    cuts.whole().spot().get(size, Duration::MAX, &fill)?.ok_or_else(|| {
        io::Error::other(format!(
            "the disk cache has no room for its {} beside what is in use; raise {}, or set \
             XDG_CACHE_HOME to a folder with room",
            human_size(size),
            disk::LIMIT_VARIABLE
        ))
    })
}

/// What was found at a URL. In its file, a short object's bytes follow.
#[derive(Serialize, Deserialize)]
struct Note {
    asked: SystemTime,
    size: u64,
    version: Version,
}

type Found = (Object, Option<Vec<u8>>);

fn spot(url: &Path) -> Spot {
    Spot::new(format!("whole {url:?} {:?}", s3::endpoint()).as_bytes())
}

/// The note in `file`, if it tells how things have been since `gate` was made.
fn note(file: &mut impl Read, gate: &Gate) -> Option<Note> {
    let config = config::standard().with_limit::<{ 1 << 16 }>();
    let note: Note = bincode::serde::decode_from_std_read(file, config).ok()?;
    (gate.made()..=SystemTime::now()).contains(&note.asked).then_some(note)
}

fn recall(url: &Path, gate: &Gate) -> Option<Found> {
    let mut file = BufReader::with_capacity(512, spot(url).open()?);
    let Note { size, version, .. } = note(&mut file, gate)?;
    let mut bytes = (size <= LARGE).then(|| vec![0; size as usize]);
    bytes.iter_mut().try_for_each(|bytes| file.read_exact(bytes)).ok()?;
    Some((Object { path: url.into(), size, version }, bytes))
}

fn ask(url: &Path, claim: Option<Claim>, need: Need) -> io::Result<Found> {
    let (asked, (object, bytes)) = (SystemTime::now(), transfer::look(url, LARGE)?);
    let note = Note { asked, size: object.size, version: object.version.clone() };
    let note = bincode::serde::encode_to_vec(note, config::standard()).map_err(io::Error::other)?;
    let body = bytes.as_deref().unwrap_or_default();
    let fill = |file: &File| {
        file.write_all_at(&note, 0).and_then(|()| file.write_all_at(body, note.len() as u64))
    };
    // Without the file, the next reader asks again.
    let _ = claim.map(|claim| spot(url).fill(claim, (note.len() + body.len()) as u64, need, &fill));
    Ok((object, bytes))
}

/// The object at `url` as it has been at some time since `gate` was made, and its bytes if it is
/// short.
pub fn whole(url: &Path, gate: &Gate) -> io::Result<Found> {
    gate.admit_urls()?;
    let start = Instant::now();
    loop {
        if let Some(found) = recall(url, gate) {
            return Ok(found);
        }
        match spot(url).claim() {
            Err(Outcome::Busy) if start.elapsed() < net::patience() => Spot::pause(start),
            claim => return recall(url, gate).map_or_else(|| ask(url, claim.ok(), Need::Now), Ok),
        }
    }
}

pub fn expect_whole(url: &Path, gate: &Gate, limit: Limit) {
    if gate.admit_urls().is_err() || disk::limit().is_ok_and(|limit| limit < 2 * LARGE) {
        return;
    }
    let (url, gate) = (url.to_owned(), gate.clone());
    hints::SHORT.add(move || {
        let Ok(claim) = spot(&url).claim() else { return };
        let known = spot(&url).open().and_then(|file| note(&mut BufReader::new(file), &gate));
        let object = match known {
            Some(Note { size, version, .. }) => Ok(Object { path: url.into(), size, version }),
            None => ask(&url, Some(claim), Need::Soon).map(|(object, _)| object),
        };
        if let Some(long) = object.ok().filter(|it| it.size > LARGE && it.size <= limit.bytes) {
            hints::expect(&long, 0..long.size);
        }
    });
}
