//! What a URL stands for, and one request to it.

use std::ffi::OsStr;
use std::ops::Range;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use reqwest::Url;

use super::trouble::Trouble;
use super::{net, s3, web};
use crate::files::Tag;

pub enum Place {
    Bucket(s3::Key),
    Web(Url),
}

/// A successful answer, of which the body is yet to come.
pub struct Answer {
    /// Of the whole object.
    pub size: u64,
    pub tag: Option<Tag>,
    /// Where in the object the body starts, if the server has heeded the range.
    pub start: Option<u64>,
    /// Whether the object may still change without its tag changing.
    pub is_unsettled: bool,
    pub body: BoxStream<'static, Result<Bytes, Trouble>>,
}

impl Place {
    pub fn parse(url: &OsStr) -> Result<Place, Trouble> {
        let url = url.to_str().ok_or_else(|| Trouble::lasting("a URL must be UTF-8"))?;
        match url.split_once("://").unwrap_or_default() {
            ("s3", rest) => s3::Key::parse(rest).map(Place::Bucket),
            ("http" | "https", _) => web::parse(url).map(Place::Web),
            (scheme, _) => Err(Trouble::lasting(format!(
                "ringfeed reads s3://, https:// and http:// URLs, but not {scheme}://; mount the \
                 store, or name its S3 endpoint in AWS_ENDPOINT_URL"
            ))),
        }
    }

    /// Names it in the log.
    pub fn server(&self) -> String {
        match self {
            Place::Bucket(key) => s3::server(&key.bucket),
            Place::Web(url) => url.origin().ascii_serialization(),
        }
    }

    /// Asks for `range`, or for everything. `tag` is the version that is wanted, if one is known.
    pub async fn ask(
        &self,
        range: Option<Range<u64>>,
        tag: Option<&Tag>,
    ) -> Result<Answer, Trouble> {
        match self {
            Place::Bucket(key) => net::timed(s3::ask(key, range, tag), net::stall()).await,
            Place::Web(url) => net::timed(web::ask(url, range, tag), net::stall()).await,
        }
    }
}
