//! The names of the pull policies. `pull/apply_policy.rs` applies them.

use std::str::FromStr;

use crate::error::{Code, Error, printable};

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

impl Policy {
    /// Parses an `imagePullPolicy`. It is `None` if it is blank or Istio's `UNSPECIFIED_POLICY`.
    pub fn parse_field(text: &str) -> Result<Option<Self>, Error> {
        let is_given = !["", "unspecifiedpolicy"].contains(&&*keyword(text));
        is_given.then(|| text.parse()).transpose()
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match keyword(text).as_str() {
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

fn keyword(text: &str) -> String {
    text.trim().replace(['-', '_'], "").to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::{Policy::*, *};

    #[test]
    fn names_parse_as_people_type_them() {
        for text in ["IfNotPresent", " ifnotpresent\r", "if-not-present", "IF_NOT_PRESENT"] {
            assert_eq!(text.parse::<Policy>().unwrap(), IfNotPresent);
        }
        assert_eq!("sometimes".parse::<Policy>().unwrap_err().code(), Code::InvalidRequest);
    }
}
