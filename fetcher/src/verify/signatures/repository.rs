//! A repository that holds the signatures of images from other repositories.

use std::{fmt, str::FromStr};

use crate::{
    error::{Code, Error},
    request::Reference,
};

/// Where cosign put signatures when `COSIGN_REPOSITORY` was set, such as
/// `registry.example/team/signatures`.
#[derive(Clone, PartialEq, Eq)]
pub struct SignatureRepository(Reference);

impl SignatureRepository {
    pub(crate) fn reference(&self) -> &Reference {
        &self.0
    }

    pub(super) fn is_that_of(&self, image: &Reference) -> bool {
        (&self.0.registry, &self.0.repository) == (&image.registry, &image.repository)
    }
}

impl FromStr for SignatureRepository {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim().trim_end_matches('/');
        let text = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("oci") => rest,
            _ => text,
        };
        // A host alone would be read as a repository on Docker Hub.
        let has_plain_path =
            text.split_once('/').is_some_and(|(_, path)| !path.contains([':', '@']));
        let form = "a repository is a registry and a path in lower case, with no scheme, tag or `*`, \
            such as registry.example/team/signatures";
        let reference = Reference::parse(text).ok().filter(|_| has_plain_path);
        reference.map(Self).ok_or_else(|| Error::new(Code::InvalidRequest, form))
    }
}

impl fmt::Display for SignatureRepository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.0.registry, self.0.repository)
    }
}

impl fmt::Debug for SignatureRepository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_a_registry_and_a_path() {
        let parse = |text: &str| text.parse::<SignatureRepository>().ok().map(|it| it.to_string());
        for (text, expected) in [
            ("r.example/team/signatures", "r.example/team/signatures"),
            (" OCI://R.Example:5000/signatures/ ", "r.example:5000/signatures"),
            ("team/signatures", "docker.io/team/signatures"),
        ] {
            assert_eq!(parse(text).as_deref(), Some(expected));
        }
        let by_digest = format!("r.example/a@sha256:{}", "0".repeat(64));
        for text in [
            "",
            "r.example",
            "r.example:5000/",
            "r.example/a:latest",
            "r.example/team/*",
            "r.example/Team",
            "r.example/../a",
            "https://r.example/a",
            "user:password@r.example/a",
            &by_digest,
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
