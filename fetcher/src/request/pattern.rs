//! Patterns over sources, for `allowSources` and signature rules.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use wildmatch::WildMatch;

use super::{Location, Source, reference::normalised_registry};
use crate::error::{Code, Error};

/// Matches sources by normalised host and path, such as `registry.example/team/*`.
///
/// `*` stands for any text within the host, or within the path, where it includes `/`. A scheme,
/// a tag and a query play no part. A file has no host, so its pattern starts with `/`.
#[derive(Debug, Clone, PartialEq)]
pub struct Pattern {
    glob: WildMatch,
    /// The host part alone, so that a `*` in it cannot reach into another host's path.
    host: WildMatch,
    path: WildMatch,
    /// The pattern without the differences that servers ignore, for [`covers`](Self::covers).
    loose: WildMatch,
}

impl Pattern {
    /// Whether the pattern matches the source's own name. The name of a mirror never counts.
    pub fn matches(&self, source: &Source) -> bool {
        self.glob.pattern_chars() == ['*']
            || host_and_path(source).is_some_and(|host_and_path| {
                let (host, path) = split_host(&host_and_path);
                self.host.matches(host) && self.path.matches(path)
            })
    }

    /// Whether the pattern matches any name that a server could take the source for. Signature
    /// rules use this, since they must match when in doubt, while `allowSources` must not.
    pub(crate) fn covers(&self, source: &Source) -> bool {
        let Some(host_and_path) = host_and_path(source) else { return true };
        let host_and_path = loosened(&host_and_path);
        let (host, path) = split_host(&host_and_path);
        // A registry also serves its layers as plain downloads.
        let repository = path.strip_prefix("/v2").and_then(|rest| rest.rsplitn(3, '/').nth(2));
        [path].into_iter().chain(repository).any(|path| {
            let short = path.strip_prefix("/library").unwrap_or(path);
            self.loose.matches(&format!("{host}{path}"))
                || host == "docker.io"
                    && [&format!("{host}{short}"), short.trim_start_matches('/')]
                        .iter()
                        .any(|name| self.loose.matches(name))
        })
    }

    pub(crate) fn allow(patterns: &[Self], source: &Source) -> bool {
        patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(source))
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (host, path) = split_host(text);
        let problem = match path {
            "" | "/" if !host.ends_with('*') => "a pattern needs a path, as in registry.example/*",
            _ if text.contains('?') || (!host.is_empty() && path.contains(':')) => {
                "a pattern has no tag, digest or query"
            }
            _ => {
                let host = normalised_registry(host).unwrap_or_else(|| host.to_ascii_lowercase());
                let text = plain_host(&host) + &percent_decode_str(path).decode_utf8_lossy();
                let (host, path) = split_host(&text);
                return Ok(Self {
                    host: WildMatch::new(host),
                    path: WildMatch::new(if path.is_empty() { "*" } else { path }),
                    glob: WildMatch::new(&text),
                    loose: WildMatch::new(&loosened(&text)),
                });
            }
        };
        Err(Error::new(Code::InvalidRequest, problem))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.glob.pattern().escape_debug().fmt(f)
    }
}

fn split_host(text: &str) -> (&str, &str) {
    text.split_at(text.find('/').unwrap_or(text.len()))
}

/// Removes the differences that some servers ignore, such as letter case and empty segments.
fn loosened(text: &str) -> String {
    let text = text.to_lowercase();
    let mut parts = text.split(['/', '\\']).map(|part| part.split(';').next().unwrap_or(part));
    let host = parts.next().unwrap_or_default().trim_end_matches(":80");
    let host = host.replace("registry.hub.docker.com", "docker.io");
    let host = normalised_registry(&host).unwrap_or(host);
    parts.filter(|part| !["", "."].contains(part)).fold(host, |path, part| path + "/" + part)
}

/// The text that patterns are matched against. `None` if the path has a `..` segment.
fn host_and_path(source: &Source) -> Option<String> {
    let path = match &source.location {
        Location::Registry(reference) => format!("/{}", reference.repository),
        Location::Http(url) => percent_decode_str(url.path()).decode_utf8_lossy().into(),
        Location::File(path) => path.to_string_lossy().into(),
    };
    let has_parent_segment =
        path.split(['/', '\\']).any(|part| part.split(';').next() == Some(".."));
    (!has_parent_segment).then(|| plain_host(source.host()) + &path)
}

/// Removes the default port and a trailing dot, which name the same server.
fn plain_host(host: &str) -> String {
    host.trim_end_matches(":443").trim_end_matches('.').replace(".:", ":")
}
