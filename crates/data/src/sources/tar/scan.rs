//! Grouping a shard's members into samples.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use smallvec::SmallVec;

use super::members::{self, Kind};
use super::record::{self, Member};
use super::{Coding, Extension, Tar, widen};
use crate::sources::junk;
use crate::sources::npy::Header;
use crate::sources::packed::Packer;
use crate::sources::report::Tally;
use crate::sources::shards::{Block, Fault, Input, Scan};

const MAX_EXTENSIONS: usize = 1024;

/// A key that has only such members, and none that is usual in its shard, is about the data.
const NOTES: &[&str] =
    &["csv", "html", "json", "log", "md", "pdf", "py", "rst", "sh", "tsv", "txt", "yaml", "yml"];

struct Sample {
    key: Rc<[u8]>,
    members: SmallVec<[Member; 2]>,
}

#[derive(Default)]
struct Grouping {
    samples: Vec<Sample>,
    /// The latest sample with each key.
    keys: HashMap<Rc<[u8]>, usize>,
    extensions: Vec<Extension>,
    numbers: HashMap<String, u16>,
    passed: Tally,
    repeated: Tally,
}

/// The key, which ends at the first dot of the base name, and the extension. `None` for junk.
fn split(name: &[u8]) -> Option<(&[u8], String)> {
    let mut parts = name.rsplit(|&byte| byte == b'/');
    let base = parts.next()?;
    let is_junk = |folder: &[u8]| {
        !matches!(folder, b"." | b"..") && junk::is_folder(OsStr::from_bytes(folder))
    };
    // WebDataset keeps what is not data under names such as `__meta__`.
    let top = name.split(|&byte| byte == b'/').next()?;
    let is_meta = top.starts_with(b"__") && top.ends_with(b"__");
    if is_meta || junk::is_aside(OsStr::from_bytes(base)) || parts.any(is_junk) {
        return None;
    }
    let extension = &base[base.iter().position(|&byte| byte == b'.')? + 1..];
    let key = &name[..name.len() - extension.len() - 1];
    (!extension.is_empty()).then(|| (key, String::from_utf8_lossy(extension).to_lowercase()))
}

impl Grouping {
    fn find(&self, name: &[u8]) -> Option<Member> {
        let (key, extension) = split(name)?;
        let (sample, number) = (&self.samples[*self.keys.get(key)?], self.numbers.get(&extension)?);
        sample.members.iter().find(|member| member.extension == *number).copied()
    }

    fn number(&mut self, extension: String) -> Result<u16, String> {
        if let Some(&number) = self.numbers.get(&extension) {
            return Ok(number);
        }
        let number = self.extensions.len();
        if number == MAX_EXTENSIONS {
            return Err(format!(
                "its members have more than {MAX_EXTENSIONS} extensions, such as {extension:?}; a \
                 key ends at the first dot of a file's name, so keys must have none"
            ));
        }
        self.numbers.insert(extension.clone(), number as u16);
        self.extensions.push(Extension { name: extension, count: 0, array: None });
        Ok(number as u16)
    }

    fn add(&mut self, tar: &Tar, name: &[u8], kind: Kind<'_>) -> Result<(), String> {
        let place = match &kind {
            Kind::File { offset, size, .. } => Some((*offset, *size)),
            Kind::HardLink(target) => self.find(target).map(|it| (it.offset, it.size)),
            Kind::Other => None,
        };
        let (Some((key, extension)), Some((offset, size))) = (split(name), place) else {
            self.passed.add(OsStr::from_bytes(name));
            return Ok(());
        };
        let (coding, extension) = (tar.coding(&extension), self.number(extension)?);
        let summary = &mut self.extensions[usize::from(extension)];
        summary.count += 1;
        // One that is no array fails when its sample is read.
        if let (Coding::Npy, Kind::File { data, .. }) = (coding, kind)
            && let Ok((header, shape)) = Header::of_any_rank(data, size)
        {
            widen(&mut summary.array, (header.dtype, shape.into_iter().map(Some).collect()));
        }

        let member = Member { extension, offset, size };
        if let Some(sample) = self.keys.get(key).map(|&at| &mut self.samples[at]) {
            if sample.members.iter().all(|other| other.extension != extension) {
                sample.members.push(member);
                return Ok(());
            }
            self.repeated.add(OsStr::from_bytes(name));
        }
        let key: Rc<[u8]> = key.into();
        self.keys.insert(Rc::clone(&key), self.samples.len());
        self.samples.push(Sample { key, members: SmallVec::from_slice(&[member]) });
        Ok(())
    }

    fn drop_notes(&mut self, tar: &Tar) {
        let (keys, wanted) = (self.samples.len() as u64, tar.columns.iter().flatten().flatten());
        let is_note = |Extension { name, count, .. }: &Extension| {
            2 * count < keys && NOTES.contains(&&**name) && !wanted.clone().any(|it| it == name)
        };
        let notes: Vec<_> = self.extensions.iter().map(is_note).collect();
        let is_notes = |sample: &mut Sample| {
            sample.members.iter().all(|member| notes[usize::from(member.extension)])
        };
        for Sample { key, members } in self.samples.extract_if(.., is_notes) {
            for member in members {
                let extension = &mut self.extensions[usize::from(member.extension)];
                extension.count -= 1;
                self.passed
                    .add(OsStr::from_bytes(&[&key, &b"."[..], extension.name.as_bytes()].concat()));
            }
        }
    }
}

pub fn shard(tar: &Tar, input: &mut Input<'_>) -> Result<Scan<Vec<Extension>>, Fault> {
    let mut grouping = Grouping::default();
    let has_end = members::walk(input, |name, kind| grouping.add(tar, name, kind))?;
    grouping.drop_notes(tar);

    let Grouping { samples, extensions, passed, repeated, .. } = grouping;
    let (mut table, mut blocks, mut bytes) = (Packer::default(), Vec::new(), Vec::new());
    for Sample { key, members } in samples {
        let end = members.iter().map(|member| member.offset + member.size).max().unwrap_or(0);
        Block::add(&mut blocks, members[0].offset..end);
        bytes.clear();
        record::write(&key, &members, &mut bytes);
        table.push(&[&bytes]);
    }
    let warnings = [
        (passed.count() > 0).then(|| format!("passed over members that are no sample's: {passed}")),
        (repeated.count() > 0)
            .then(|| format!("a name that comes again starts a sample: {repeated}")),
        (!has_end).then(|| "it has no end mark, so it may have been cut short".into()),
    ];
    let warnings = warnings.into_iter().flatten().collect();
    Ok(Scan { summary: extensions, table: table.finish(), blocks, warnings })
}

#[test]
fn a_key_ends_at_the_first_dot_of_the_base_name() {
    let split = |name: &'static str| split(name.as_bytes());
    assert_eq!(split("./v1.2/a.Left.PNG"), Some((&b"./v1.2/a"[..], "left.png".into())));
    for junk in ["a", "a.", "d/._a.jpg", "__MACOSX/a.jpg", "__x__/a.jpg", "d/README.md", ".git/a.b"]
    {
        assert_eq!(split(junk), None, "{junk}");
    }
}
