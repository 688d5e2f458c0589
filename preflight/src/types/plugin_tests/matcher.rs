//! What a test expects of a header or a body.

use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::text::{Node, Text};

#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Matcher {
    Contains(String),
    Matches(String),
    #[serde(untagged)]
    Exactly(String),
    #[serde(untagged)]
    Absent,
}

impl Matcher {
    pub(crate) fn accepts(&self, value: Option<&[u8]>) -> bool {
        match (self, value) {
            (Self::Absent, value) => value.is_none(),
            (_, None) => false,
            (Self::Exactly(text), Some(value)) => value == text.as_bytes(),
            (Self::Contains(text), Some(value)) => String::from_utf8_lossy(value).contains(text),
            (Self::Matches(pattern), Some(value)) => {
                compile(pattern).is_ok_and(|regex| regex.is_match(value))
            }
        }
    }
}

/// Classes such as `\w` are ASCII, which keeps ordinary patterns far below the limit.
pub(super) fn compile(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN {
        return Err(format!("it is longer than the limit of {MAX_PATTERN} bytes"));
    }
    let built = RegexBuilder::new(pattern).unicode(false).size_limit(MAX_COMPILED).build();
    built.map_err(|error| {
        // The lines before the last one draw the pattern.
        let error = error.to_string();
        error.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })
}

impl<'de> Deserialize<'de> for Matcher {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Rule {
            contains: Option<Text>,
            matches: Option<Text>,
        }
        match Node::as_spelled(deserializer)? {
            Node::Null => Ok(Self::Absent),
            Node::Text(text) => Ok(Self::Exactly(text)),
            Node::Map(Rule { contains: Some(text), matches: None }) => Ok(Self::Contains(text.0)),
            Node::Map(Rule { contains: None, matches: Some(text) }) => Ok(Self::Matches(text.0)),
            _ => Err(de::Error::custom(
                "an expected value is text, {contains: TEXT}, {matches: REGEX} or null",
            )),
        }
    }
}

const MAX_PATTERN: usize = 1000;
const MAX_COMPILED: usize = 256 << 10;
