//! Keeping listings in the user's cache folder, so that a large folder is walked once.
//!
//! A file is a [`Packed`] list: the key, the witnesses, the notes, and then
//! each class's name, folder and files. One that fails any check is written anew.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::walk::{self, Class, Filter, Listing};
use super::witness;
use crate::sources::cache;
use crate::sources::gate::Gate;
use crate::sources::packed::{Packed, pack};

/// Raise the number with any change to the layout, or to which files a walk finds.
const FORMAT: &[u8] = b"ringfeed listing 1";

/// The listing of `root`, from `cache` if it is still true. Trouble with the cache only adds to
/// `warnings`.
pub fn listing(
    root: &Path,
    filter: &Filter,
    gate: &Gate,
    cache: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<Listing, String> {
    let filter_text = serde_json::to_vec(filter).map_err(|error| error.to_string())?;
    let key = pack(&[FORMAT, root.as_os_str().as_bytes(), &filter_text, gate.scope().as_bytes()]);
    let name = cache::name(&key);
    if let Some(listing) = cache.and_then(|cache| load(&cache.join(&name), &key, gate)) {
        return Ok(listing);
    }
    let (listing, witnesses) = walk::list(root, filter, gate)?;
    let Some(witnesses) = witnesses.finish() else { return Ok(listing) };
    let body = body(&key, &witnesses, &listing);
    warnings.extend(cache::store(cache, &name, &body, "lists the images").err());
    Ok(listing)
}

fn load(path: &Path, key: &[u8], gate: &Gate) -> Option<Listing> {
    let body = cache::read(path)?;
    let sections: Vec<_> = Packed::new(&body).iter().collect();
    let (&[stored_key, witnesses, notes], classes) = sections.split_first_chunk()?;
    if stored_key != key || !witness::still_hold(witnesses, gate) {
        return None;
    }
    let classes = classes.as_chunks().0.iter().map(|&[name, folder, files]| Class {
        name: OsStr::from_bytes(name).into(),
        folder: OsStr::from_bytes(folder).into(),
        files: files.into(),
        versions: Vec::new(),
    });
    Some(Listing { classes: classes.collect(), notes: serde_json::from_slice(notes).ok()? })
}

fn body(key: &[u8], witnesses: &[u8], listing: &Listing) -> Vec<u8> {
    let notes = serde_json::to_vec(&listing.notes).expect("notes hold only numbers and strings");
    let mut sections = vec![key, witnesses, &notes];
    for Class { name, folder, files, .. } in &listing.classes {
        sections.extend([name.as_bytes(), folder.as_os_str().as_bytes(), files]);
    }
    pack(&sections)
}
