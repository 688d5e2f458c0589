//! Sends a module's bytes, with `ETag` and `Range`.

use std::ops::Range;

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use larder_cache::{Digest, Store};
use larder_fetcher::Code;

use super::{
    api_types::Problem,
    module_chunks::{CHUNK_SIZE, read_chunk},
};

/// `digest` and `size` are those of a module in `store`.
pub(super) async fn respond(
    store: &Store,
    (digest, size): (Digest, u64),
    request_headers: &HeaderMap,
    cache_control: &str,
) -> Result<Response, Problem> {
    let etag = format!("\"{digest}\"");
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
    let body = body(store.clone(), (digest, size), span).await?;
    Ok((status, headers, content, AppendHeaders(content_range), body).into_response())
}

/// Streams `span` of a module, and only bytes that match the module's digest. Each chunk is read
/// on its own, so a client that stalls keeps no file open.
async fn body(store: Store, module: (Digest, u64), span: Range<u64>) -> Result<Body, Problem> {
    let Range { start, end } = span;
    let part = move |offset: u64| {
        let store = store.clone();
        async move {
            let chunk = read_chunk(store, module, offset).await?;
            let within = |at: u64| (at.saturating_sub(offset) as usize).min(chunk.len());
            Ok::<_, Problem>(chunk.slice(within(start)..within(end)))
        }
    };
    let first_offset = start - start % CHUNK_SIZE;
    // The first chunk is read before the headers go out, so that a failure gets an error status.
    let first = part(first_offset).await?;
    let rest = stream::iter((first_offset..end).step_by(CHUNK_SIZE as usize).skip(1)).then(part);
    Ok(Body::from_stream(stream::iter([Ok(first)]).chain(rest).map_err(|problem| problem.detail)))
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
