//! The crate's error type, and its stable codes.

use std::{error::Error as StdError, fmt, io, iter, sync::Arc, time::Duration};

use larder_cache::Digest;

/// Why a module could not be fetched. The message names the step, the cause and what to try, and
/// never holds a secret.
///
/// For a failure of the network or the disk, [`source`](StdError::source) gives the underlying
/// errors as text, without URLs. The message already states the cause, so printing the chain after
/// it says the same thing twice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    code: Code,
    detail: String,
    pub(crate) retry_hint: RetryHint,
    /// A signature rule is not satisfied, which another server's signatures may change.
    pub(crate) is_unapproved: bool,
    /// The HTTP status that caused the error.
    pub(crate) status: Option<u16>,
    /// The body arrived more slowly than the minimum rate.
    pub(crate) is_too_slow: bool,
    /// The size of the module for which the cache had no room.
    pub(crate) room_needed: Option<u64>,
    subject: Option<Digest>,
    cause: Option<Arc<Cause>>,
}

/// The kind of an [`Error`]. It prints as the stable name that the HTTP API uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// The URL, policy or pin is malformed.
    InvalidRequest,
    /// The source, or a place that it points to, may not be used.
    ForbiddenSource,
    /// The source refused every credential, or a policy of its own forbids the pull.
    AccessDenied,
    /// The source has no such thing.
    NotFound,
    /// The module is not in the cache, and the policy forbids a pull.
    NotCached,
    /// The bytes differ from the pin or from their descriptor.
    ChecksumMismatch,
    /// The image or archive holds no module, or several.
    NoModule,
    /// The bytes are not valid WebAssembly.
    InvalidModule,
    /// Something is over its limit.
    TooLarge,
    /// The source is unreachable or failing.
    Unavailable,
    /// The cache or its disk has no room for the module.
    CacheFull,
    /// The module is valid, but [`Options::admission`](crate::Options::admission) or a
    /// [`ControlPlane`](crate::ControlPlane) refuses it.
    IncompatibleModule,
    /// The module is one that must not be served.
    UntrustedModule,
    /// A local file cannot be read or written, for another reason than a full disk.
    DiskError,
}

/// What a caller can still do after an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RetryHint {
    GiveUp,
    /// Serve the cached copy.
    ServeStale,
    /// Try again after at least this long. If that fails too, serve the cached copy.
    RetryAfter(Duration),
}

/// The redacted text of one error in a chain. The original is not kept, since it may hold a URL.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Cause {
    message: String,
    next: Option<Arc<Cause>>,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Cause {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.next.as_deref().map(|next| next as _)
    }
}

impl Error {
    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The digest of the module that was refused, or of its image if no module was found in that.
    pub fn subject(&self) -> Option<Digest> {
        self.subject
    }

    /// Sets the digest of what was refused, unless the error already has one.
    pub(crate) fn with_subject(self, subject: Digest) -> Self {
        Self { subject: self.subject.or(Some(subject)), ..self }
    }

    pub(crate) fn new(code: Code, detail: impl Into<String>) -> Self {
        let retry_hint =
            if code == Code::Unavailable { RetryHint::ServeStale } else { RetryHint::GiveUp };
        Self {
            code,
            detail: detail.into(),
            retry_hint,
            is_unapproved: false,
            status: None,
            is_too_slow: false,
            room_needed: None,
            subject: None,
            cause: None,
        }
    }

    /// Records the module's size, if the error is that it does not fit.
    pub(crate) fn with_room_needed(self, size: Option<u64>) -> Self {
        Self { room_needed: size.filter(|_| self.code == Code::CacheFull), ..self }
    }

    /// A signature rule is not satisfied.
    pub(crate) fn unapproved(detail: impl Into<String>) -> Self {
        Self { is_unapproved: true, ..Self::new(Code::UntrustedModule, detail) }
    }

    /// A failure that is worth retrying.
    pub(crate) fn temporary(detail: impl Into<String>) -> Self {
        Self {
            retry_hint: RetryHint::RetryAfter(Duration::ZERO),
            ..Self::new(Code::Unavailable, detail)
        }
    }

    /// Recovers an [`Error`] that a reader wrapped. Any other I/O error comes from a decoder, and
    /// means that the archive is damaged.
    pub(crate) fn from_stream(error: &io::Error) -> Self {
        error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()).cloned().unwrap_or_else(
            || {
                let cause = printable(&error.to_string(), 200);
                Self::new(
                    Code::InvalidModule,
                    format!("unpacking: the archive is damaged or truncated ({cause})"),
                )
                .with_note("publish it again")
            },
        )
    }

    /// A failure of a local file outside the cache.
    pub(crate) fn from_disk(step: &str, cause: &io::Error) -> Self {
        let is_full = larder_cache::Error::means_no_room(cause);
        Self::new(
            if is_full { Code::CacheFull } else { Code::DiskError },
            format!("{step}: {cause}"),
        )
        .with_cause(cause)
    }

    /// Sets what [`source`](StdError::source) returns: the text of `cause` and of its own causes,
    /// without URLs. Do not pass a parser's error, since parsers quote their input.
    pub(crate) fn with_cause(self, cause: &(dyn StdError + 'static)) -> Self {
        let chain = iter::successors(Some(cause), |cause| (*cause).source());
        let messages: Vec<_> = chain.map(|cause| without_urls(&cause.to_string())).collect();
        let link = |next, message| Some(Arc::new(Cause { message, next }));
        Self { cause: messages.into_iter().rev().fold(None, link), ..self }
    }

    /// A new error with the same text and cause, but another code and no retry.
    pub(crate) fn with_code(&self, code: Code) -> Self {
        Self { cause: self.cause.clone(), ..Self::new(code, &self.detail) }
    }

    /// Names the step that failed.
    pub(crate) fn during(self, step: impl fmt::Display) -> Self {
        Self { detail: format!("{step}: {}", self.detail), ..self }
    }

    /// Appends a server's own message.
    pub(crate) fn with_quote(self, words: &str) -> Self {
        Self { detail: format!("{} ({})", self.detail, printable(words, 200)), ..self }
    }

    /// Appends advice or a further detail.
    pub(crate) fn with_note(self, note: impl fmt::Display) -> Self {
        Self { detail: format!("{}; {note}", self.detail), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

impl From<larder_cache::Error> for Error {
    fn from(error: larder_cache::Error) -> Self {
        use larder_cache::Error::{Disk, Full, Invalid, PartTooLarge, Read, TooLarge};
        let (code, step, advice) = match &error {
            Read(cause) => return Self::from_stream(cause),
            Invalid { .. } => {
                (Code::InvalidModule, "validating", "build and publish the module again")
            }
            TooLarge { .. } => {
                (Code::TooLarge, "storing", "raise maxModuleSize if that is expected")
            }
            PartTooLarge { .. } => (Code::TooLarge, "validating", "check how the module was built"),
            Full { .. } => {
                (Code::CacheFull, "storing", "raise maxCacheSize, or unpin or remove modules")
            }
            _ if error.is_full() => {
                (Code::CacheFull, "storing", "free the disk, or run `larder prune --all`")
            }
            _ if error.is_read_only() => (
                Code::DiskError,
                "using the cache",
                "cacheDir must be readable, and writable to pull",
            ),
            _ => (Code::DiskError, "using the cache", "check cacheDir and its disk"),
        };
        // The validator quotes names from the module.
        let mut converted =
            Self::new(code, printable(&error.to_string(), 600)).during(step).with_note(advice);
        if error.is_read_only() || matches!(error, larder_cache::Error::Locked { .. }) {
            converted.retry_hint = RetryHint::ServeStale;
        }
        match &error {
            Disk { cause, .. } => converted.with_cause(cause),
            _ => converted,
        }
    }
}

impl From<larder_credentials::Error> for Error {
    fn from(error: larder_credentials::Error) -> Self {
        let code = match error {
            larder_credentials::Error::Missing { .. } => Code::AccessDenied,
            _ => Code::Unavailable,
        };
        let converted =
            Self::new(code, printable(&error.to_string(), 1000)).during("finding credentials");
        match &error {
            larder_credentials::Error::Read { cause, .. } => converted.with_cause(cause),
            _ => converted,
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(Code::Unavailable, format!("the pull was cut short: {error}"))
    }
}

impl Code {
    /// The stable name, such as `not_found`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidRequest => "invalid_request",
            Self::ForbiddenSource => "forbidden_source",
            Self::AccessDenied => "access_denied",
            Self::NotFound => "not_found",
            Self::NotCached => "not_cached",
            Self::ChecksumMismatch => "checksum_mismatch",
            Self::NoModule => "no_module",
            Self::InvalidModule => "invalid_module",
            Self::IncompatibleModule => "incompatible_module",
            Self::UntrustedModule => "untrusted_module",
            Self::TooLarge => "too_large",
            Self::Unavailable => "unavailable",
            Self::CacheFull => "cache_full",
            Self::DiskError => "disk_error",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Shortens and escapes untrusted text, so that it is safe in a log line or a terminal.
pub(crate) fn printable(text: &str, max_chars: usize) -> String {
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == max_chars => return shown + "…",
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// Replaces each word that holds a URL, since its userinfo, path or query may be a secret.
fn without_urls(text: &str) -> String {
    let words = text.split(' ').map(|word| if word.contains("://") { "REDACTED" } else { word });
    printable(&words.collect::<Vec<_>>().join(" "), 400)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_removed_from_every_link_of_the_chain() {
        let leaky = io::Error::other("no answer from (https://ci:hunter2@r.example/a?sig=hunter2)");
        let inner = Error::temporary("see https://r.example/?hunter2");
        let inner = Error {
            cause: Some(Arc::new(Cause { message: leaky.to_string(), next: None })),
            ..inner
        };
        let error = Error::temporary("it failed").with_cause(&inner);
        let chain = iter::successors(Some(&error as &dyn StdError), |error| (*error).source());
        let messages: Vec<_> = chain.map(ToString::to_string).collect();
        assert_eq!(messages, ["it failed", "see REDACTED", "no answer from REDACTED"]);
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}
