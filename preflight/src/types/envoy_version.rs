//! Envoy's versions, and which of them are known to have an ability.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::ParseError;

/// A release line of Envoy, such as 1.36. Its patch releases all have the same rules for modules.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EnvoyVersion {
    major: u32,
    minor: u32,
}

impl EnvoyVersion {
    /// The newest version that the rules were measured on.
    pub const NEWEST: Self = MEASURED[MEASURED.len() - 1];

    /// The release line `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Whether this version has an ability, or `None` if the measured versions leave that open.
    /// Envoy has only ever gained abilities, so an older version lacks what a newer one lacks.
    pub(crate) fn has(self, since: Since) -> Option<bool> {
        let has = |version| match since {
            Since::Always => true,
            Since::Version(first) => version >= first,
            Since::Never => false,
        };
        if has(self) {
            return Some(true);
        }
        MEASURED.into_iter().any(|measured| measured >= self && !has(measured)).then_some(false)
    }

    /// The newest measured version that is no newer than this one.
    pub(crate) fn last_measured(self) -> Self {
        MEASURED.into_iter().rfind(|measured| *measured <= self).unwrap_or(self)
    }
}

impl FromStr for EnvoyVersion {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let mut numbers = text.split(['.', '-']).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(1)), Some(Ok(..17))) => Err(ParseError(
                "Envoy runs Wasm since 1.17; if a tool has turned 1.40 into 1.4, quote the version",
            )),
            (Some(Ok(major @ 1..)), Some(Ok(minor))) => Ok(Self { major, minor }),
            _ => Err(ParseError("a version of Envoy reads like 1.36 or 1.36.4")),
        }
    }
}

impl fmt::Display for EnvoyVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Which of the measured versions of Envoy have some ability.
#[derive(Clone, Copy)]
pub(crate) enum Since {
    Always,
    Version(EnvoyVersion),
    Never,
}

/// The versions of real Envoy against which `tests/larder/real/preflight.rs` checks the rules.
const MEASURED: [EnvoyVersion; 4] = [
    EnvoyVersion::new(1, 36),
    EnvoyVersion::new(1, 37),
    EnvoyVersion::new(1, 39),
    EnvoyVersion::new(1, 40),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_envoy_versions_and_image_tags() {
        let parse = |text: &str| text.parse::<EnvoyVersion>().map(|it| it.to_string());
        for text in ["1.40", " v1.40.2\r", "V1.40-latest", "1.40.0-dev", "1.40.x"] {
            assert_eq!(parse(text).unwrap(), "1.40", "{text}");
        }
        for text in ["", "1", "140", "latest", "1,40", "0.40", "1.99999999999"] {
            assert!(parse(text).unwrap_err().0.contains("reads like"), "{text}");
        }
        assert!(parse("1.4").unwrap_err().0.contains("quote"));
    }

    #[test]
    fn a_version_lacks_only_what_it_or_a_newer_one_was_measured_to_lack() {
        let row = |since| [30, 37, 38, 39, 40, 41].map(|it| EnvoyVersion::new(1, it).has(since));
        let (yes, no) = (Some(true), Some(false));
        assert_eq!(row(Since::Always), [yes; 6]);
        assert_eq!(row(Since::Version(EnvoyVersion::new(1, 39))), [no, no, None, yes, yes, yes]);
        assert_eq!(row(Since::Never), [no, no, no, no, no, None]);
    }
}
