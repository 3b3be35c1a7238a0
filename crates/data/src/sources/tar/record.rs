//! One sample in a shard's table: the count of its members, each member, and then its key.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// An offset, a size of six bytes, and an extension's number.
const MEMBER: usize = 16;

/// The largest size that a record can hold.
pub const MAX_SIZE: u64 = (1 << 48) - 1;

#[derive(Clone, Copy)]
pub struct Member {
    /// Its place among the shard's.
    pub extension: u16,
    /// In the content of the shard.
    pub offset: u64,
    pub size: u64,
}

pub fn write(key: &[u8], members: &[Member], out: &mut Vec<u8>) {
    out.extend((members.len() as u16).to_le_bytes());
    for Member { extension, offset, size } in members {
        out.extend(offset.to_le_bytes());
        out.extend((size << 16 | u64::from(*extension)).to_le_bytes());
    }
    out.extend(key);
}

#[derive(Clone, Copy, Default)]
pub struct Record<'a> {
    members: &'a [u8],
    key: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn new(bytes: &'a [u8]) -> Record<'a> {
        let split = bytes.split_first_chunk().and_then(|(count, rest)| {
            rest.split_at_checked(usize::from(u16::from_le_bytes(*count)) * MEMBER)
        });
        split.map(|(members, key)| Record { members, key }).unwrap_or_default()
    }

    pub fn key(self) -> &'a OsStr {
        OsStr::from_bytes(self.key)
    }

    pub fn members(self) -> impl Iterator<Item = Member> + 'a {
        self.members.as_chunks::<MEMBER>().0.iter().map(|bytes| {
            let both = u128::from_le_bytes(*bytes);
            Member {
                offset: both as u64,
                extension: (both >> 64) as u16,
                size: (both >> 80) as u64,
            }
        })
    }
}
