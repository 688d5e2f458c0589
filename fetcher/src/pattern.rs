use std::str::FromStr;

use percent_encoding::percent_decode_str;

use wildmatch::WildMatch;

use crate::{Code, Error, Source, oci::normalised_registry, source::Location};

/// Matches sources by normalised host and path, such as `registry.example/team/*`.
///
/// `*` stands for any text, `/` included. A scheme, a tag and a query play no
/// part. A file has no host, so its pattern starts with `/`.
#[derive(Debug, Clone)]
pub struct Pattern {
    glob: WildMatch,
}

impl Pattern {
    /// Whether it matches the source as that was named, never by a mirror's name.
    pub fn matches(&self, source: &Source) -> bool {
        self.glob.pattern_chars() == ['*']
            || subject(source).is_some_and(|subject| self.glob.matches(&subject))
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
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let problem = match path {
            "" | "/" if !host.ends_with('*') => "a pattern needs a path, as in registry.example/*",
            _ if text.contains('?') || (!host.is_empty() && path.contains(':')) => {
                "a pattern has no tag, digest or query"
            }
            _ => {
                let host = normalised_registry(host).unwrap_or_else(|| host.to_ascii_lowercase());
                return Ok(Self {
                    glob: WildMatch::new(&format!(
                        "{}{}",
                        plain_host(&host),
                        percent_decode_str(path).decode_utf8_lossy()
                    )),
                });
            }
        };
        Err(Error::new(Code::InvalidRequest, problem))
    }
}

/// `None` for a path that a server could read as leaving the folder that it seems to be in.
fn subject(source: &Source) -> Option<String> {
    let path = match &source.location {
        Location::Registry(reference) => format!("/{}", reference.repository),
        Location::Web(url) => percent_decode_str(url.path()).decode_utf8_lossy().into(),
        Location::File(path) => path.to_string_lossy().into(),
    };
    let climbs = path.split(['/', '\\']).any(|part| part.split(';').next() == Some(".."));
    (!climbs).then(|| plain_host(source.host()) + &path)
}

/// Without the spellings that reach the same server.
fn plain_host(host: &str) -> String {
    host.trim_end_matches(":443").trim_end_matches('.').replace(".:", ":")
}
