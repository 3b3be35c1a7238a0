//! `.npz`: a zip archive of `.npy` files, stored or deflated.

use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::{Container, Found, Listing, Stored, size};
use crate::files::{Cursor, File};
use crate::sources::npy::{self, Header};
use crate::sources::shards::Fault;

pub struct Npz;

fn open(file: &Arc<File>) -> Result<ZipArchive<BufReader<Cursor>>, Fault> {
    let mut lead = [0; 2];
    file.read_at(&mut lead, 0)?;
    match &lead {
        b"PK" => ZipArchive::new(BufReader::new(file.cursor()))
            .map_err(|error| format!("it is damaged or cut short ({error})").into()),
        b"\x93N" => Err("it is a single .npy; use kind = \"npy\"".into()),
        _ => Err("it does not start as an .npz does; write it with numpy.savez".into()),
    }
}

impl Container for Npz {
    const NAME: &str = "npz 1";
    const ENDING: &str = ".npz";

    fn list(file: &Arc<File>) -> Result<Listing, Fault> {
        let mut archive = open(file)?;
        let names = archive.file_names_raw().map(|name| String::from_utf8_lossy(name).into_owned());
        let names: Vec<_> = names.collect();
        let mut find = |position| {
            let mut member = archive.by_index(position).map_err(|error| error.to_string())?;
            let (packed, bytes) = (member.compressed_size(), member.size());
            let mut header = Header::read(&mut member, bytes)?;
            if member.compression() != CompressionMethod::Stored {
                return Ok(Found { header, packed: Some(packed) });
            }
            let is_whole = |start: &u64| bytes <= file.object.size.saturating_sub(*start);
            let start = member.data_start().filter(is_whole).ok_or("it is cut short")? as usize;
            (header.start, header.end) = (start + header.start, start + header.end);
            Ok(Found { header, packed: None })
        };
        let named = |(position, name): (usize, String)| {
            (name.strip_suffix(".npy").unwrap_or(&name).into(), find(position))
        };
        Ok(names.into_iter().enumerate().map(named).collect())
    }

    fn unpack(file: &Arc<File>, array: &Stored, out: &mut dyn Write) -> Result<(), Fault> {
        let (mut archive, bytes) = (open(file)?, size(&array.header));
        let mut member = archive.by_index(array.position).map_err(|error| error.to_string())?;
        let declared = member.size();
        let header = Header::read(&mut member, declared)?;
        let mut elements = member.by_ref().take(bytes);
        let written = if header.fortran {
            let mut stored = Vec::new();
            elements.read_to_end(&mut stored)?;
            if stored.len() as u64 == bytes {
                npy::write_in_c_order(&header, &stored, out)?;
            }
            stored.len() as u64
        } else {
            io::copy(&mut elements, out)?
        };
        // Only reading to the end compares the checksum.
        let rest = io::copy(&mut member.take(1), &mut io::sink())?;
        if written < bytes || rest > 0 {
            return Err("the elements are not as many as the header says".into());
        }
        Ok(())
    }
}
