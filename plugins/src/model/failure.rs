//! Why the wanted version of a plugin does not run. It is saved, so fields are only ever added.

use larder_cache::Digest;
use larder_fetcher::{Code, Error};
use serde::{Deserialize, Serialize};

/// An error's code and its message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub(crate) code: String,
    pub(crate) detail: String,
    /// Whether the fault is in the module. Then the cached copy is of no use, and only the source
    /// can help.
    #[serde(rename = "isVerdict")]
    pub(crate) is_module_fault: bool,
    /// The module or the image that a pull refused, if the pull got as far as its digest.
    #[serde(skip)]
    pub(crate) subject: Option<Digest>,
    /// The URL of that pull. Under `semver`, only this says which tag it was.
    #[serde(skip)]
    pub(crate) url: Option<String>,
}

impl Failure {
    /// `detail` is shown to users, so it must hold no secret.
    pub fn new(code: Code, detail: String) -> Self {
        use Code::{IncompatibleModule, InvalidModule, NoModule, TooLarge, UntrustedModule};
        let is_module_fault = matches!(
            code,
            IncompatibleModule | InvalidModule | NoModule | TooLarge | UntrustedModule
        );
        Self { code: code.to_string(), detail, is_module_fault, subject: None, url: None }
    }

    /// `what` is the module's digest, or names its settings if the module stayed.
    pub(crate) fn rolled_back(what: &str) -> Self {
        let detail = format!("rolled back from {what}; `larder promote` runs that again");
        Self {
            code: "rolled_back".into(),
            detail,
            is_module_fault: false,
            subject: None,
            url: None,
        }
    }

    /// `why` says what `what` did.
    pub(crate) fn rolled_back_automatically(what: &str, why: &str) -> Self {
        let detail = format!(
            "rolled back automatically from {what}: {why}; `larder promote` runs that again"
        );
        Self { detail, ..Self::rolled_back(what) }
    }

    pub(crate) fn held_back(detail: String) -> Self {
        Self { code: "held_back".into(), detail, is_module_fault: true, subject: None, url: None }
    }

    /// A value of `pluginConfigFrom` cannot be read or used.
    pub(crate) fn bad_values(problem: &str) -> Self {
        let detail = format!("pluginConfigFrom: {problem}");
        Self {
            code: "config_unavailable".into(),
            detail,
            is_module_fault: false,
            subject: None,
            url: None,
        }
    }

    pub(crate) fn has_code(&self, code: Code) -> bool {
        self.code == code.as_str()
    }

    /// Whether the source offers a release that must not run, as opposed to offering none.
    pub(crate) fn is_refusal(&self) -> bool {
        self.is_module_fault || self.has_code(Code::ChecksumMismatch)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { subject: error.subject(), ..Self::new(error.code(), error.to_string()) }
    }
}
