//! Requests to S3, and to stores that speak its protocol.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;
use std::{env, io};

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::path::Path;
use object_store::{ClientOptions, GetOptions, ObjectMeta, ObjectStore, RetryConfig};
use reqwest::Url;
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED};
use ringfeed_protocol::printable;

use super::lock;
use super::net::{self, Tries};
use super::place::Answer;
use super::trouble::{Kind, Trouble, causes};
use crate::files::listing::{Depth, Listed};
use crate::files::per_process::PerProcess;
use crate::files::{Mark, Object, Tag, Version};

/// In the order in which object_store prefers them.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];

/// These go into a header, and object_store panics if they cannot.
const WORDS: [&str; 4] =
    ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"];

static STORES: PerProcess<Mutex<HashMap<String, Store>>> = PerProcess::new();

#[derive(Clone)]
struct Store {
    s3: AmazonS3,
    /// Where the server has said that the bucket is.
    region: Option<String>,
}

pub struct Key {
    pub bucket: String,
    path: Path,
}

impl Key {
    /// `text` follows the scheme. A key is taken as it is written, with no `%` escapes.
    pub fn parse(text: &str) -> Result<Key, Trouble> {
        let (bucket, key) = split(text)?;
        let mut parts = Vec::new();
        for part in key.split('/') {
            match part {
                "." => {}
                ".." => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        match Path::parse(parts.join("/")).map_err(|error| odd_key(&error))? {
            path if path.as_ref().is_empty() => Err(Trouble::lasting("it is a bucket, not a file")),
            path => Ok(Key { bucket: bucket.into(), path }),
        }
    }
}

fn split(text: &str) -> Result<(&str, &str), Trouble> {
    let (bucket, key) = text.split_once('/').unwrap_or((text, ""));
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !bucket.starts_with(char::is_alphanumeric) || !bucket.bytes().all(is_plain) {
        return Err(Trouble::lasting(
            "it does not start with a bucket's name; credentials and the endpoint come from the \
             environment",
        ));
    }
    Ok((bucket, key))
}

fn odd_key(error: &object_store::path::Error) -> Trouble {
    let why = printable(&error.to_string());
    Trouble::lasting(format!("a key may have no control character and no \"//\" ({why})"))
}

pub fn server(bucket: &str) -> String {
    format!("s3://{bucket}")
}

/// Launchers often set a variable to nothing, and a secret read from a file ends with a newline.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn endpoint() -> Option<String> {
    ENDPOINTS.into_iter().find_map(variable)
}

fn connect(bucket: &str, region: Option<String>) -> Result<Store, Trouble> {
    let is_odd = |name: &&str| {
        variable(name).is_some_and(|value| !value.bytes().all(|byte| byte.is_ascii_graphic()))
    };
    if let Some(name) = WORDS.into_iter().find(is_odd) {
        return Err(Trouble::lasting(format!("{name} has a space or another odd character")));
    }
    let is_sound = |url: Url| {
        matches!(url.scheme(), "http" | "https")
            && url.password().is_none()
            && url.query().is_none()
    };
    if endpoint().is_some_and(|endpoint| !endpoint.parse().is_ok_and(is_sound)) {
        return Err(Trouble::lasting("AWS_ENDPOINT_URL must be like https://host:port"));
    }
    let mut builder = AmazonS3Builder::new();
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("AWS_")
            && let (Ok(key), Some(value)) = (name.to_lowercase().parse(), variable(&name))
        {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(region) = &region {
        builder = builder.with_region(region);
    }
    // Its own retries know nothing of a body that stalls, and they log URLs.
    let never = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    let built =
        builder.with_bucket_name(bucket).with_retry(never).with_http_connector(Wire).build();
    let s3 = built.map_err(|error| {
        let why = printable(&error.to_string());
        Trouble::lasting(format!("the AWS_ variables are incomplete or wrong ({why})"))
    })?;
    Ok(Store { s3, region })
}

fn store(bucket: &str) -> Result<Store, Trouble> {
    let mut stores = lock(STORES.get());
    if let Some(store) = stores.get(bucket) {
        return Ok(store.clone());
    }
    Ok(stores.entry(bucket.into()).or_insert(connect(bucket, None)?).clone())
}

impl Store {
    /// What to make of a failure. If the bucket is in another region, the next try goes there.
    fn trouble(&self, bucket: &str, error: object_store::Error) -> Trouble {
        let mut trouble = translate(error);
        if trouble.region.is_some()
            && trouble.region != self.region
            && let Ok(moved) = connect(bucket, trouble.region.clone())
        {
            lock(STORES.get()).insert(bucket.into(), moved);
            trouble.kind = Kind::Passing;
        }
        if let Some(region) = &trouble.region {
            trouble.why += &format!("; the bucket is in {region}, so check AWS_ENDPOINT_URL");
        } else if trouble.kind == Kind::Denied {
            trouble.why += "; check the AWS_ variables in the daemon's environment";
        }
        trouble
    }
}

/// The library's own messages may quote what the server sent.
fn translate(error: object_store::Error) -> Trouble {
    if let Some(trouble) = causes(&error).find_map(|cause| cause.downcast_ref::<Trouble>()) {
        trouble.clone()
    } else if let object_store::Error::InvalidPath { source } = &error {
        odd_key(source)
    } else if causes(&error).any(|cause| cause.is::<HttpError>()) {
        Trouble::of_transport(&error)
    } else {
        Trouble::lasting("the server's answer is not as S3 gives it; check AWS_ENDPOINT_URL")
    }
}

/// Marks the requests that are not for credentials.
#[derive(Clone)]
struct ForData;

/// Carries object_store's requests, and turns each failure into a [`Trouble`].
#[derive(Debug)]
struct Wire;

impl HttpConnector for Wire {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Wire))
    }
}

impl HttpService for Wire {
    fn call<'a: 'b, 'b>(
        &'a self,
        request: HttpRequest,
    ) -> BoxFuture<'b, Result<HttpResponse, HttpError>> {
        Box::pin(async {
            let is_for_data = request.extensions().get::<ForData>().is_some();
            send(request, is_for_data).await.map_err(|mut trouble| {
                if !is_for_data {
                    trouble.why = format!(
                        "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY \
                         in the daemon's environment, or AWS_SKIP_SIGNATURE=true for a public \
                         bucket. The machine's role was asked for, but {trouble}"
                    );
                    if trouble.kind == Kind::Missing {
                        trouble.kind = Kind::Lasting;
                    }
                }
                HttpError::new(HttpErrorKind::Unknown, trouble)
            })
        })
    }
}

async fn send(request: HttpRequest, is_for_data: bool) -> Result<HttpResponse, Trouble> {
    let url = request.uri().to_string().parse();
    let client = net::client(&url.map_err(|_| Trouble::lasting("the endpoint is no URL"))?)?;
    let response = client.call(request).await.map_err(|error| Trouble::of_transport(&error))?;
    let (mut parts, body) = response.into_parts();
    if !parts.status.is_success() {
        return Err(Trouble::of_answer(parts.status, &parts.headers, body.bytes_stream()).await);
    }
    if is_for_data {
        // The library refuses an object whose metadata is not ASCII.
        let all = std::mem::take(&mut parts.headers);
        let needed = [CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED].into_iter();
        parts
            .headers
            .extend(needed.filter_map(|name| Some((name.clone(), all.get(name)?.clone()))));
    }
    Ok(HttpResponse::from_parts(parts, body))
}

fn tag(meta: &ObjectMeta) -> Tag {
    let time = || Tag::Time(meta.last_modified.timestamp().to_string());
    meta.e_tag.as_deref().map_or_else(time, Tag::entity)
}

pub async fn ask(
    Key { bucket, path }: &Key,
    range: Option<Range<u64>>,
    wanted: Option<&Tag>,
) -> Result<Answer, Trouble> {
    let mut options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
    if let Some(Tag::Entity(etag)) = wanted {
        options.if_match = Some(format!("\"{etag}\""));
    }
    options.extensions.insert(ForData);
    let store = store(bucket)?;
    let got = store.s3.get_opts(path, options).await.map_err(|why| store.trouble(bucket, why))?;
    Ok(Answer {
        size: got.meta.size,
        tag: Some(tag(&got.meta)),
        start: Some(got.range.start),
        is_unsettled: false,
        body: got.into_stream().map_err(translate).boxed(),
    })
}

async fn page(
    bucket: String,
    prefix: String,
    options: PaginatedListOptions,
) -> Result<PaginatedListResult, Trouble> {
    let mut tries = Tries::new(server(&bucket));
    loop {
        let store = store(&bucket)?;
        let listed = async {
            let listed = store.s3.list_paginated(Some(&prefix), options.clone()).await;
            listed.map_err(|why| store.trouble(&bucket, why))
        };
        match net::timed(listed, net::stall()).await {
            Ok(page) => {
                tries.succeed();
                return Ok(page);
            }
            Err(trouble) => tries.after(trouble).await?,
        }
    }
}

pub fn list(url: &str, depth: Depth) -> io::Result<Vec<Listed>> {
    let (bucket, prefix) = split(url.strip_prefix("s3://").unwrap_or_default())?;
    let mut options = PaginatedListOptions {
        delimiter: (depth != Depth::All).then_some("/".into()),
        // One may be the folder's own marker.
        max_keys: (depth == Depth::Glimpse).then_some(2),
        ..PaginatedListOptions::default()
    };
    options.extensions.insert(ForData);
    let (mut found, url) = (Vec::new(), |key: &Path| format!("s3://{bucket}/{key}"));
    loop {
        let PaginatedListResult { result, page_token } =
            net::run(page(bucket.into(), prefix.into(), options.clone()))?;
        found.extend(result.common_prefixes.iter().map(|key| Listed::Folder(url(key))));
        // Consoles mark a folder with an empty object whose key ends with a slash, which the
        // library takes off.
        for meta in result.objects.iter().filter(|it| it.location.as_ref().starts_with(prefix)) {
            let path = url(&meta.location);
            let is_above = |last: &mut Listed| {
                let rest = path.strip_prefix(last.url());
                matches!(last, Listed::File(Object { size: 0, .. }))
                    && rest.is_some_and(|rest| rest.starts_with('/'))
            };
            found.pop_if(is_above);
            let version = Version::Remote(Mark { tag: tag(meta), has_ranges: true });
            found.push(Listed::File(Object { path: path.into(), size: meta.size, version }));
        }
        let is_enough = depth == Depth::Glimpse && !found.is_empty();
        match page_token.filter(|token| !token.is_empty() && !is_enough) {
            None => return Ok(found),
            token if token == options.page_token => {
                return Err(io::Error::other("the server gives the same page again and again"));
            }
            token => options.page_token = token,
        }
    }
}
