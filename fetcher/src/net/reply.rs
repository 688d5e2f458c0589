//! Reads an HTTP response within limits, and turns a failing status into an error.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqwest::{
    Response, StatusCode,
    header::{HeaderMap, HeaderName, RETRY_AFTER},
};
use tokio::time::Instant;
use url::Position;

use super::{
    PreviousHop,
    connection_error::connection_error,
    min_rate::{BYTES_PER_PERIOD, MinRate},
};
use crate::error::{Code, Error, RetryHint};

/// The response at the end of a chain of redirects.
pub(crate) struct HttpReply {
    pub(super) response: Response,
    /// The server that sent this response.
    pub(crate) sender: PreviousHop,
    /// Whether a redirect led to another origin, in which case no credentials were sent.
    pub(crate) left_origin: bool,
    /// After a 429, how long the host is left alone.
    pub(super) pause: Option<Duration>,
    pub(super) document_timeout: Duration,
    pub(super) min_rate: MinRate,
}

impl HttpReply {
    pub(crate) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(crate) fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    pub(crate) fn header(&self, name: HeaderName) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    pub(crate) fn content_length(&self) -> Option<u64> {
        self.response.content_length()
    }

    /// The server's `host[:port]`, which is the only part of the URL that is always safe to show.
    pub(crate) fn host(&self) -> &str {
        &self.sender.url[Position::BeforeHost..Position::AfterPort]
    }

    pub(crate) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let asked = Instant::now();
        let chunk =
            self.response.chunk().await.map_err(|error| connection_error(error, self.host()))?;
        if chunk.as_ref().is_some_and(|chunk| !self.min_rate.record(chunk.len(), asked.elapsed())) {
            let mut error = Error::temporary(format!(
                "{} sends its answer too slowly: under {BYTES_PER_PERIOD} bytes within silenceTimeout",
                self.host()
            ));
            error.is_too_slow = true;
            return Err(error);
        }
        Ok(chunk)
    }

    /// Reads a small body whole, within limits on size and time.
    pub(crate) async fn document(&mut self, limit: usize) -> Result<Vec<u8>, Error> {
        let too_large = || {
            Error::new(
                Code::TooLarge,
                format!("the answer is larger than the limit of {limit} bytes"),
            )
        };
        if self.content_length().is_some_and(|length| length > limit as u64) {
            return Err(too_large());
        }
        let mut body = Vec::new();
        tokio::time::timeout(self.document_timeout, async {
            while let Some(chunk) = self.chunk().await? {
                if body.len() + chunk.len() > limit {
                    return Err(too_large());
                }
                body.extend_from_slice(&chunk);
            }
            Ok(())
        })
        .await
        .map_err(|_| Error::temporary(format!("{} sends its answer too slowly", self.host())))??;
        Ok(body)
    }

    /// Reads and returns a short body, so that the connection can be reused. Errors are ignored.
    pub(crate) async fn drain(&mut self) -> Vec<u8> {
        let body = tokio::time::timeout(Duration::from_secs(1), self.document(16 << 10)).await;
        body.ok().and_then(Result::ok).unwrap_or_default()
    }

    pub(crate) fn error_for_status(self) -> Result<Self, Error> {
        self.failure().map_or(Ok(self), Err)
    }

    /// The error for a failing status. 304 and 416 are left to the code that sent the condition or
    /// the range.
    pub(crate) fn failure(&self) -> Option<Error> {
        let detail = || format!("{} answered {}", self.host(), self.status());
        let mut failure = match self.status().as_u16() {
            200..=299 | 304 | 416 => return None,
            401 | 403 => Error::new(Code::AccessDenied, detail()),
            // Harbor answers 412 for an image that it considers vulnerable or unsigned.
            412 | 451 => {
                Error::new(Code::AccessDenied, detail() + ", so its own policy forbids the pull")
            }
            404 | 410 => Error::new(Code::NotFound, detail()),
            408 | 429 | 499 | 500.. => {
                let mut error = Error::temporary(detail());
                error.retry_hint =
                    RetryHint::RetryAfter(self.pause.or(self.retry_after()).unwrap_or_default());
                error
            }
            _ => Error::new(Code::Unavailable, detail()),
        };
        failure.status = Some(self.status().as_u16());
        Some(failure)
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        self.header(RETRY_AFTER).and_then(retry_after)
    }
}

fn retry_after(value: &str) -> Option<Duration> {
    match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(retry_after("2"), Some(Duration::from_secs(2)));
        let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
        assert!((3000..=3600).contains(&retry_after(&in_an_hour).unwrap().as_secs()));
        for useless in ["-1", "NaN", "1e99", "soon", "Sun, 06 Nov 1994 08:49:37 GMT"] {
            assert_eq!(retry_after(useless), None, "{useless}");
        }
    }
}
