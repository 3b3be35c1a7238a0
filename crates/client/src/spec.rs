//! Stream specs, as a trainer gives them.

use std::path::{Path, PathBuf};

use ringfeed_protocol::message::{Failure, SpecText};
use ringfeed_protocol::spec::{
    JobFile, MAX_SPEC_BYTES, Origin, StreamSpec, check_depth, check_size,
};
use serde_json::Value;

use crate::Error;

/// What to load and how to batch it.
///
/// The keys of the stream and of `batch` are checked when a spec is made. Those of `source` and
/// `ops` are checked by the daemon, when a loader connects.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) text: SpecText,
    pub(crate) origin: Option<Origin>,
}

impl Spec {
    /// The table `[streams.NAME]` of a TOML job file. Relative paths start at the file's folder.
    /// `stream` may be `None` if the file has only one.
    pub fn from_file<'a>(
        path: impl AsRef<Path>,
        stream: impl Into<Option<&'a str>>,
    ) -> Result<Spec, Error> {
        let file = JobFile::read(path.as_ref()).map_err(Error::Spec)?;
        let (_, value, origin) = file.stream(stream.into()).map_err(Error::Spec)?;
        Spec::checked(value, file.folder().into(), Some(origin))
    }

    /// Anything that serialises to a stream's table, such as a `serde_json::json!` or a
    /// `toml::Table`. Relative paths start at the working directory.
    pub fn from_value(spec: &impl serde::Serialize) -> Result<Spec, Error> {
        let value = serde_json::to_value(spec).map_err(|error| Error::Spec(error.to_string()))?;
        let base = std::env::current_dir()
            .map_err(|error| Error::Spec(format!("cannot find the working directory: {error}")))?;
        Spec::checked(&value, base, None)
    }

    /// The stream called `name` in the daemon's own config file.
    pub fn named(name: impl Into<String>) -> Spec {
        Spec { text: SpecText::Named(name.into()), origin: None }
    }

    fn checked(value: &Value, base: PathBuf, origin: Option<Origin>) -> Result<Spec, Error> {
        let text = value.to_string();
        check_depth(value)
            .and_then(|()| check_size(&text, MAX_SPEC_BYTES))
            .and_then(|()| StreamSpec::parse(value, base.clone()))
            .map_err(|error| Error::of(Failure::Spec(error), origin.as_ref()))?;
        Ok(Spec { text: SpecText::Json { text, base: base.into() }, origin })
    }
}
