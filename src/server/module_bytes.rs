//! Sends a module's bytes, with `ETag` and `Range`.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
};

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
};
use larder_cache::Module;
use larder_fetcher::Code;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::routes::blocking;
use crate::wire::Problem;

pub(super) async fn respond(
    module: Module,
    request: &HeaderMap,
    cache_control: &str,
) -> Result<Response, Problem> {
    let etag = format!("\"{}\"", module.digest);
    let headers = [
        (header::ETAG, etag.as_str()),
        (header::CACHE_CONTROL, cache_control),
        (header::ACCEPT_RANGES, "bytes"),
    ];
    let asked = |name| request.get(name).and_then(|value| value.to_str().ok());

    let is_current = |tag: &str| tag == "*" || tag.trim_start_matches("W/") == etag;
    if asked(header::IF_NONE_MATCH)
        .is_some_and(|tags| tags.split(',').map(str::trim).any(is_current))
    {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    let size = module.size;
    let range =
        asked(header::RANGE).filter(|_| asked(header::IF_RANGE).is_none_or(|tag| tag == etag));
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
    let body = blocking(move || open(&module.path, span)).await?;
    Ok((status, headers, content, AppendHeaders(content_range), body).into_response())
}

/// Most plugins fit in one chunk, and so take one trip to the disk. This blocks.
fn open(path: &Path, span: Range<u64>) -> io::Result<Body> {
    let length = span.end - span.start;
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(span.start))?;
    if length > CHUNK as u64 {
        let rest = tokio::fs::File::from_std(file).take(length);
        return Ok(Body::from_stream(ReaderStream::with_capacity(rest, CHUNK)));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact(&mut bytes)?;
    Ok(bytes.into())
}

/// `None` for several ranges or a malformed one, which HTTP lets a server ignore.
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

const CHUNK: usize = 128 << 10;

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
