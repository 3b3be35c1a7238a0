//! Why a request failed, and whether another may succeed.

use std::error::Error;
use std::time::Duration;
use std::{io, iter};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use ringfeed_protocol::printable;

/// As much of an error's body is searched for its code.
const MAX_BODY: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Passing,
    Unreachable,
    Missing,
    Denied,
    Changed,
    /// The range starts after the object's last byte.
    BeyondEnd,
    Lasting,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{why}")]
pub struct Trouble {
    pub kind: Kind,
    pub why: String,
    /// How long the server asks to be left alone.
    pub pause: Duration,
    /// Where S3 says that the bucket is.
    pub region: Option<String>,
}

impl Trouble {
    pub fn new(kind: Kind, why: impl Into<String>) -> Trouble {
        Trouble { kind, why: why.into(), pause: Duration::ZERO, region: None }
    }

    pub fn lasting(why: impl Into<String>) -> Trouble {
        Trouble::new(Kind::Lasting, why)
    }

    /// An answer that is no success.
    pub async fn of_answer<E>(
        status: StatusCode,
        headers: &HeaderMap,
        mut body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Trouble {
        let mut text = String::new();
        while text.len() < MAX_BODY
            && let Some(Ok(bytes)) = body.next().await
        {
            text += &String::from_utf8_lossy(&bytes);
        }
        let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
        let code = code.map(|(code, _)| code).filter(|code| is_word(code));
        let kind = match (status.as_u16(), code) {
            (400, Some("RequestTimeout")) | (408 | 429 | 500 | 502..=504 | 506.., _) => {
                Kind::Passing
            }
            (401 | 403, _) => Kind::Denied,
            (404 | 410, _) => Kind::Missing,
            (412, _) => Kind::Changed,
            (416, _) => Kind::BeyondEnd,
            _ => Kind::Lasting,
        };
        let lead = match kind {
            Kind::Denied => "access is denied: ",
            Kind::Missing => "it does not exist: ",
            _ => "",
        };
        let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
        let seconds = header(headers, RETRY_AFTER.as_str()).and_then(|it| it.parse().ok());
        let region = header(headers, "x-amz-bucket-region").filter(|it| is_word(it));
        Trouble {
            kind,
            why: format!("{lead}the server answered {status}{code}"),
            pause: Duration::from_secs(seconds.unwrap_or(0)),
            region: region.filter(|_| matches!(status.as_u16(), 301 | 307 | 400)).map(Into::into),
        }
    }

    /// A failure below HTTP. It must be without its URL.
    pub fn of_transport(error: &(dyn Error + 'static)) -> Trouble {
        let cause = printable(&causes(error).last().unwrap_or(error).to_string());
        let mut outer = causes(error).filter_map(|it| it.downcast_ref::<reqwest::Error>());
        if cause.contains("invalid peer certificate") {
            Trouble::lasting(format!(
                "the server's certificate is not trusted ({cause}); SSL_CERT_FILE names the \
                 authorities to trust"
            ))
        } else if outer.any(reqwest::Error::is_connect) {
            Trouble::new(Kind::Unreachable, format!("there is no connection ({cause})"))
        } else {
            Trouble::new(Kind::Passing, format!("the connection failed ({cause})"))
        }
    }
}

impl From<reqwest::Error> for Trouble {
    fn from(error: reqwest::Error) -> Trouble {
        Trouble::of_transport(&error.without_url())
    }
}

impl From<Trouble> for io::Error {
    fn from(Trouble { kind, why, .. }: Trouble) -> io::Error {
        let kind = match kind {
            Kind::Missing => io::ErrorKind::NotFound,
            Kind::Denied => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, why)
    }
}

pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn is_word(text: &str) -> bool {
    (1..64).contains(&text.len()) && text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
}
