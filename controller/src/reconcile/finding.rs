//! What the controller has found out about a plugin, in the words of an Event or of the webhook.

use std::fmt::Display;

use larder_plugins::{Status, text::short_digest};
use larder_preflight::Verdict;

use crate::{cluster::EventText, resource::PROMOTE};

#[derive(Clone, PartialEq)]
pub(crate) struct Finding {
    pub(crate) reason: Reason,
    pub(crate) message: String,
    /// Whether the plugin surely cannot work as it is. Only that makes the webhook refuse it.
    pub(crate) is_definite: bool,
    /// Whether this says only that a source cannot be reached, which is no news about a plugin.
    pub(crate) is_outage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reason {
    PluginReady,
    PluginRefused,
    /// Nothing shows whether the plugin works.
    PluginUnchecked,
    ReleasePromoted,
    ReleaseHeldBack,
}

impl Reason {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::PluginReady => "PluginReady",
            Self::PluginRefused => "PluginRefused",
            Self::PluginUnchecked => "PluginUnchecked",
            Self::ReleasePromoted => "ReleasePromoted",
            Self::ReleaseHeldBack => "ReleaseHeldBack",
        }
    }
}

impl Finding {
    pub(crate) fn new(reason: Reason, message: impl Display) -> Self {
        Self { reason, message: message.to_string(), is_definite: false, is_outage: false }
    }

    /// The resource itself has a mistake.
    pub(crate) fn invalid(problem: impl Display) -> Self {
        Self { is_definite: true, ..Self::new(Reason::PluginRefused, problem) }
    }

    pub(crate) fn unchecked(problem: impl Display) -> Self {
        Self::new(Reason::PluginUnchecked, format_args!("it is not checked, because {problem}"))
    }

    /// Judges a plugin whose first attempt has ended.
    pub(crate) fn of_status(status: &Status) -> Self {
        let module = short_digest(status.sha256.as_deref().unwrap_or_default());
        let (url, error) = (&status.url, status.error.as_deref().unwrap_or_default());
        let refused = |remedy: &str| Self::invalid(format_args!("{url}: {error}{remedy}"));
        match status.code.as_deref() {
            // A release that runs despite these has only a warning. Any other is refused.
            Some("held_back" | "untrusted_module") if !status.is_refused => Self::new(
                Reason::PluginReady,
                format_args!("{module} from {url} can run, but {error}"),
            ),
            None if status.verdict == Some(Verdict::Inconclusive) => {
                let why = status.trial_reason.as_deref().unwrap_or_default();
                let message = format!("the trial of {module} from {url} is inconclusive at {why}");
                Self::new(Reason::PluginUnchecked, message)
            }
            None => Self::new(
                Reason::PluginReady,
                format_args!("{module} from {url} has passed its checks"),
            ),
            Some("incompatible_module") => refused(
                "; mend the module or its configuration, and try that with `larder check -f`",
            ),
            Some(
                "not_found" | "checksum_mismatch" | "no_module" | "invalid_module"
                | "untrusted_module" | "invalid_request",
            ) => refused(""),
            // The mesh may have a login or a limit that the controller lacks, and a regression may be
            // meant.
            Some("access_denied" | "too_large" | "held_back") => {
                Self { is_definite: false, ..refused("") }
            }
            Some(code) => Self {
                is_outage: code != "forbidden_source",
                ..Self::unchecked(format_args!("{url}: {error}"))
            },
        }
    }

    /// Says that the gate stays on `served` in spite of this finding.
    pub(super) fn while_serving(mut self, served: &str, held: Option<&str>) -> Self {
        if self.reason == Reason::PluginRefused {
            let promotion = held.map(|held| {
                format!(
                    "; to serve it anyway, set the annotation {PROMOTE} to {}",
                    short_digest(held)
                )
            });
            self.reason = Reason::ReleaseHeldBack;
            self.message = format!(
                "the gate stays on {}: {}{}",
                short_digest(served),
                self.message,
                promotion.unwrap_or_default()
            );
        }
        self
    }

    /// The message, after the name of its entry, and no longer than an Event or a warning should be.
    pub(crate) fn text(&self, entry: Option<&str>) -> String {
        let message = self.message.split_whitespace().collect::<Vec<_>>().join(" ");
        let text = entry.map(|entry| format!("{entry}: ")).unwrap_or_default() + &message;
        let text = text.replace(char::is_control, " ");
        if text.len() <= MAX_MESSAGE {
            return text;
        }
        // The remedy is at the end, so the middle goes.
        let start = text.floor_char_boundary(MAX_MESSAGE - MESSAGE_END);
        format!(
            "{} … {}",
            &text[..start],
            &text[text.ceil_char_boundary(text.len() - MESSAGE_END)..]
        )
    }

    pub(super) fn to_event(&self, entry: Option<&str>) -> EventText<'static> {
        let is_warning = !matches!(self.reason, Reason::PluginReady | Reason::ReleasePromoted);
        EventText { reason: self.reason.as_str(), is_warning, message: self.text(entry) }
    }
}

const MAX_MESSAGE: usize = 1000;
const MESSAGE_END: usize = 250;
