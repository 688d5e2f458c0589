//! Shortened digests, as users type them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Digest;

/// The first 12 to 64 hex digits of a SHA-256 digest. It prints as `sha256:<hex>`.
///
/// It parses from digits in either case, with or without `sha256:`. A prefix is enough to pick a
/// module or to refuse one, but only a whole [`Digest`] proves what some bytes are.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DigestPrefix {
    /// Lower-case hex, padded with zero bytes.
    digits: [u8; MAX_DIGITS],
    len: usize,
}

impl DigestPrefix {
    /// The fewest digits that a prefix has.
    pub const MIN_DIGITS: usize = 12;

    /// Whether `digest` starts with these digits.
    pub fn matches(&self, digest: &Digest) -> bool {
        digest.digits().as_str().starts_with(self.hex())
    }

    /// The digits in lower case, without `sha256:`.
    pub fn hex(&self) -> &str {
        str::from_utf8(&self.digits[..self.len]).unwrap_or_default()
    }

    /// The first [`MIN_DIGITS`](Self::MIN_DIGITS) digits, which can serve as a key in a map.
    #[must_use]
    pub fn shortest(&self) -> Self {
        Self::from_hex(&self.digits[..Self::MIN_DIGITS])
    }

    /// The caller has checked that `hex` is 12 to 64 hex digits.
    fn from_hex(hex: &[u8]) -> Self {
        let mut digits = [0; MAX_DIGITS];
        digits[..hex.len()].copy_from_slice(hex);
        digits.make_ascii_lowercase();
        Self { digits, len: hex.len() }
    }
}

impl From<Digest> for DigestPrefix {
    fn from(digest: Digest) -> Self {
        Self::from_hex(digest.digits().as_str().as_bytes())
    }
}

impl FromStr for DigestPrefix {
    type Err = ParseDigestPrefixError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hex = match text.trim().split_once(':') {
            Some((algorithm, hex)) if algorithm.eq_ignore_ascii_case("sha256") => hex,
            _ => text.trim(),
        };
        let is_valid = (Self::MIN_DIGITS..=MAX_DIGITS).contains(&hex.len())
            && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_valid.then(|| Self::from_hex(hex.as_bytes())).ok_or(ParseDigestPrefixError(()))
    }
}

impl fmt::Display for DigestPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for DigestPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for DigestPrefix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for DigestPrefix {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The text is not the start of a SHA-256 digest.
#[derive(Debug, Clone, thiserror::Error)]
#[error("give the first 12 to 64 hex digits of a SHA-256 digest, with or without `sha256:`")]
pub struct ParseDigestPrefixError(());

const MAX_DIGITS: usize = 64;
