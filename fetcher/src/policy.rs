//! When the source is asked.

use std::str::FromStr;

use crate::{Code, Error, error::printable};

/// A pull policy, as Kubernetes names them. It parses in any letter case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// Ask the source whether the cached copy is current.
    Always,
    /// Ask only if nothing is cached.
    IfNotPresent,
    /// Never ask.
    Never,
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().replace(['-', '_'], "").to_ascii_lowercase().as_str() {
            "always" => Ok(Self::Always),
            "ifnotpresent" => Ok(Self::IfNotPresent),
            "never" => Ok(Self::Never),
            _ => Err(Error::new(
                Code::InvalidRequest,
                format!(
                    "`{}` is not a policy; use Always, IfNotPresent or Never",
                    printable(text, 40)
                ),
            )),
        }
    }
}

/// How the cached copy relates to a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Nothing is cached, or it does not match the pin.
    Unusable,
    /// The source may have moved on.
    Unconfirmed,
    /// A digest, a pin or the version says that it is the right one.
    Settled,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Serve,
    /// Serve once the source has shown signatures that satisfy the rules.
    Endorse,
    Revalidate,
    Pull,
    Refuse,
}

pub(crate) fn decide(policy: Policy, offline: bool, standing: Standing) -> Action {
    match (if offline { Policy::Never } else { policy }, standing) {
        (Policy::Never, Standing::Unusable) => Action::Refuse,
        (_, Standing::Unusable) => Action::Pull,
        (Policy::Always, Standing::Unconfirmed) => Action::Revalidate,
        _ => Action::Serve,
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, Policy::*, Standing::*, *};

    #[test]
    fn every_case_of_the_table() {
        for (policy, offline, expected) in [
            (Always, false, [Pull, Revalidate, Serve]),
            (IfNotPresent, false, [Pull, Serve, Serve]),
            (Never, false, [Refuse, Serve, Serve]),
            (Always, true, [Refuse, Serve, Serve]),
            (IfNotPresent, true, [Refuse, Serve, Serve]),
            (Never, true, [Refuse, Serve, Serve]),
        ] {
            let actions =
                [Unusable, Unconfirmed, Settled].map(|standing| decide(policy, offline, standing));
            assert_eq!(actions, expected, "{policy:?}, offline: {offline}");
        }
    }

    #[test]
    fn names_parse_as_people_type_them() {
        for text in ["IfNotPresent", " ifnotpresent\r", "if-not-present", "IF_NOT_PRESENT"] {
            assert_eq!(text.parse::<Policy>().unwrap(), IfNotPresent);
        }
        assert_eq!("sometimes".parse::<Policy>().unwrap_err().code(), Code::InvalidRequest);
    }
}
