//! Requests to web servers.
//!
//! They use reqwest and not object_store's `HttpStore`, which fails where a server ignores ranges
//! and follows the same redirect for every piece.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use futures_util::{StreamExt, TryStreamExt};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::{Response, StatusCode, Url};

use super::place::Answer;
use super::trouble::{Trouble, header};
use super::{lock, net};
use crate::files::Tag;
use crate::files::per_process::PerProcess;

const MAX_REDIRECTS: usize = 10;
const MAX_SHORTCUTS: usize = 4096;

/// Where the redirects for a version of an object have led. Hubs limit how often they are asked.
static SHORTCUTS: PerProcess<Mutex<HashMap<(Url, Tag), Url>>> = PerProcess::new();

pub fn parse(text: &str) -> Result<Url, Trouble> {
    let url = Url::parse(text).map_err(|why| Trouble::lasting(format!("it is no URL ({why})")))?;
    if url.path().ends_with('/') && url.query().is_none() || url.path().contains('*') {
        return Err(Trouble::lasting(
            "a web server's folders cannot be listed; name the files in a list, or with braces \
             such as {000..099}",
        ));
    }
    Ok(url)
}

pub async fn ask(
    url: &Url,
    range: Option<Range<u64>>,
    tag: Option<&Tag>,
) -> Result<Answer, Trouble> {
    let (shortcuts, key) = (SHORTCUTS.get(), tag.map(|tag| (url.clone(), tag.clone())));
    let shortcut = key.as_ref().and_then(|key| lock(shortcuts).get(key).cloned());
    // Its signature may have expired, and then the redirects tell a new one.
    if let Some(shortcut) = shortcut
        && let Ok(response) = net::timed(follow(shortcut, &range), net::stall() / 2).await
    {
        return answer(response);
    }
    let response = follow(url.clone(), &range).await?;
    if let Some(key) = key.filter(|_| response.url().origin() != url.origin()) {
        let mut shortcuts = lock(shortcuts);
        if shortcuts.len() == MAX_SHORTCUTS {
            shortcuts.clear();
        }
        shortcuts.insert(key, response.url().clone());
    }
    answer(response)
}

/// A URL's password goes along only to where a redirect is relative.
async fn follow(mut url: Url, range: &Option<Range<u64>>) -> Result<Response, Trouble> {
    for _ in 0..=MAX_REDIRECTS {
        let mut request = net::client(&url)?.get(url.clone()).header(ACCEPT_ENCODING, "identity");
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
        }
        let response = request.send().await?;
        let status = response.status();
        if matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
            return Ok(response);
        }
        let headers = response.headers().clone();
        let trouble = Trouble::of_answer(status, &headers, response.bytes_stream().boxed()).await;
        let location = header(&headers, "location").filter(|_| status.is_redirection());
        let next = location.and_then(|location| url.join(location).ok()).ok_or(trouble)?;
        if next.scheme() != "https" && next.scheme() != url.scheme() {
            let (from, to) = (url.scheme(), next.scheme());
            return Err(Trouble::lasting(format!("the server redirects from {from} to {to}")));
        }
        url = next;
    }
    Err(Trouble::lasting(format!("the server redirects more than {MAX_REDIRECTS} times")))
}

fn answer(response: Response) -> Result<Answer, Trouble> {
    let get = |name| header(response.headers(), name);
    let (start, size) = if response.status() == StatusCode::PARTIAL_CONTENT {
        let range = get("content-range").and_then(|range| {
            let (start, rest) = range.strip_prefix("bytes ")?.split_once('-')?;
            Some((Some(start.parse().ok()?), rest.split_once('/')?.1.parse().ok()))
        });
        range.ok_or_else(|| Trouble::lasting("the server tells no valid range"))?
    } else {
        (None, get("content-length").and_then(|length| length.parse().ok()))
    };
    let size = size.ok_or_else(|| {
        Trouble::lasting(match get("content-encoding") {
            Some(_) => "the server compresses it on the way and so tells no size; turn that off",
            None => "the server tells no size; download the file, or serve it as a static one",
        })
    })?;
    let (etag, time) = (get("etag"), get("last-modified"));
    Ok(Answer {
        size,
        start,
        is_unsettled: etag.is_none() && time.is_some() && time == get("date"),
        tag: etag.map(Tag::entity).or(time.map(|time| Tag::Time(time.into()))),
        body: response.bytes_stream().map_err(Trouble::from).boxed(),
    })
}
