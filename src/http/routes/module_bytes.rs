//! Sends a module's bytes, with `ETag` and `Range`.

use std::ops::Range;

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use larder_cache::{Digest, Module, Store};
use larder_fetcher::Code;

use super::run_blocking;
use crate::http::api_types::Problem;

pub(super) async fn respond(
    store: &Store,
    module: &Module,
    request_headers: &HeaderMap,
    cache_control: &str,
) -> Result<Response, Problem> {
    let etag = format!("\"{}\"", module.digest);
    let headers = [
        (header::ETAG, etag.as_str()),
        (header::CACHE_CONTROL, cache_control),
        (header::ACCEPT_RANGES, "bytes"),
    ];
    let request_header = |name| request_headers.get(name).and_then(|value| value.to_str().ok());

    let is_current = |tag: &str| tag == "*" || tag.trim_start_matches("W/") == etag;
    if request_header(header::IF_NONE_MATCH)
        .is_some_and(|tags| tags.split(',').map(str::trim).any(is_current))
    {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    let size = module.size;
    let range = request_header(header::RANGE)
        .filter(|_| request_header(header::IF_RANGE).is_none_or(|tag| tag == etag));
    let (status, span, content_range) = match range.and_then(|range| single_range(range, size)) {
        None => (StatusCode::OK, 0..size, None),
        Some(span) if span.is_empty() => {
            let detail = format_args!("the range lies outside of the module's {size} bytes");
            let problem = Problem::with_status(
                StatusCode::RANGE_NOT_SATISFIABLE,
                Code::InvalidRequest,
                detail,
            );
            return Ok(
                ([(header::CONTENT_RANGE, format!("bytes */{size}"))], problem).into_response()
            );
        }
        Some(span) => {
            let content_range = format!("bytes {}-{}/{size}", span.start, span.end - 1);
            (StatusCode::PARTIAL_CONTENT, span, Some((header::CONTENT_RANGE, content_range)))
        }
    };
    let length = (span.end - span.start).to_string();
    let content =
        [(header::CONTENT_TYPE, "application/wasm"), (header::CONTENT_LENGTH, length.as_str())];
    let body = body(store.clone(), module.digest, span).await?;
    Ok((status, headers, content, AppendHeaders(content_range), body).into_response())
}

/// Streams `span` of a module, and only bytes that match the module's digest. Each chunk is read
/// on its own, so a client that stalls keeps no file open.
async fn body(store: Store, digest: Digest, span: Range<u64>) -> Result<Body, Problem> {
    let end = span.end;
    let chunk = move |start: u64| read(store.clone(), digest, start..end.min(start + CHUNK_SIZE));
    // The first chunk is read before the headers go out, so that a failure gets an error status.
    let first = chunk(span.start).await?;
    let rest = stream::iter(span.step_by(CHUNK_SIZE as usize).skip(1)).then(chunk);
    Ok(Body::from_stream(stream::iter([Ok(first)]).chain(rest).map_err(|problem| problem.detail)))
}

async fn read(store: Store, digest: Digest, span: Range<u64>) -> Result<Vec<u8>, Problem> {
    let bytes = run_blocking(move || store.read(&digest, span)).await?;
    bytes.ok_or_else(|| {
        Problem::new(Code::Unavailable, "reading the cache: the module has just gone; try again")
    })
}

/// Parses a `Range` header. Returns `None` for several ranges or a malformed one, which HTTP lets a
/// server ignore.
fn single_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(suffix.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..last.saturating_add(1).min(size))
        }
    }
}

const CHUNK_SIZE: u64 = 64 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_of_ten_bytes() {
        for (header, span) in [
            ("0-3", 0..4),
            ("4-", 4..10),
            ("-3", 7..10),
            ("-99", 0..10),
            ("8-18446744073709551615", 8..10),
        ] {
            assert_eq!(single_range(&format!("bytes={header}"), 10), Some(span), "{header}");
        }
        for outside in ["bytes=10-", "bytes=11-12", "bytes=-0"] {
            assert!(single_range(outside, 10).unwrap().is_empty(), "{outside}");
        }
        for ignored in ["bytes=0-1,3-4", "bytes=3-2", "bytes=-", "lines=1-2", "bytes=a-b"] {
            assert_eq!(single_range(ignored, 10), None, "{ignored}");
        }
    }
}
