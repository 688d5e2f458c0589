//! Parses YAML within limits on its size, and explains its mistakes to the user.

mod hints;
mod number;
mod plugin_config;

use std::{cell::RefCell, rc::Rc, thread};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_saphyr::{
    Error, Location, NonFiniteFloatPolicy, Options, UserMessageFormatter, budget::BudgetBreach,
};

pub(super) use self::plugin_config::{Json, PluginConfig};

/// Parses a configuration file. An empty file gives the default. No error quotes a plugin's
/// settings.
pub(super) fn parse<T: DeserializeOwned + Default + Send>(text: &str) -> Result<T, String> {
    parse_within(text, CONFIG_LIMITS)
}

/// Like [`parse`], with limits low enough that a tenant's document cannot use up the memory.
pub(crate) fn parse_untrusted<T: DeserializeOwned + Default + Send>(
    text: &str,
) -> Result<T, String> {
    parse_within(text, YamlLimits { values: 50_000, depth: 16, text_mib: 4 })
}

fn parse_within<T: DeserializeOwned + Default + Send>(
    text: &str,
    limits: YamlLimits,
) -> Result<T, String> {
    // The deepest document that is allowed can need more stack than the caller's thread has.
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(16 << 20);
        let parser = parser.spawn_scoped(scope, || parse_on_own_thread(text, limits));
        let parser = parser.map_err(|error| format!("cannot start the parser: {error}"))?;
        parser.join().unwrap_or_else(|_| Err("the parser crashed".into()))
    })
}

fn parse_on_own_thread<T: DeserializeOwned + Default>(
    text: &str,
    limits: YamlLimits,
) -> Result<T, String> {
    // The parser's offsets do not count a byte-order mark.
    let text = text.trim_start_matches('\u{feff}');
    let mut options = limits.options();
    // `!secret name` or `!include file` would otherwise be read as if the tag were not there.
    options.reject_unsupported_tags = true;
    // `PluginConfig` decides from the spelling whether an infinity or a NaN is text or a number.
    options.non_finite_float_policy = NonFiniteFloatPolicy::PassThrough;

    let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
    DOCUMENT.set(Some(Rc::new(Document { text: text.into(), is_json })));
    let parsed = serde_saphyr::from_str_with_options::<Option<T>>(text, options);
    parsed.map(Option::unwrap_or_default).map_err(|error| limits.explain(&error))
}

/// Limits on one YAML document with its aliases expanded. An anchor may be used any number of
/// times.
#[derive(Clone, Copy)]
pub(crate) struct YamlLimits {
    /// The most keys, scalars, lists and mappings that a document may have in total.
    pub(crate) values: usize,
    /// How deep lists and mappings may be nested.
    pub(crate) depth: usize,
    /// The most text that a document may have in total, in MiB.
    pub(crate) text_mib: usize,
}

impl YamlLimits {
    pub(crate) fn options(self) -> Options {
        serde_saphyr::options! {
            // Otherwise `country: NO` would reach a plugin as `false`.
            strict_booleans: true,
            with_snippet: false,
            budget: serde_saphyr::budget! {
                max_nodes: self.values,
                max_depth: self.depth,
                max_total_scalar_bytes: self.text_mib << 20,
                max_recorded_anchor_bytes: self.text_mib << 20,
                max_recorded_anchor_events: MAX_ANCHORED_VALUES,
                // The limits above already bound the following counts.
                max_events: usize::MAX,
                max_aliases: usize::MAX,
                max_anchors: usize::MAX,
                max_merge_keys: usize::MAX,
                enforce_alias_anchor_ratio: false,
            },
            // The parser counts this across documents. A list or a mapping is two events.
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 2 * self.values },
        }
    }

    /// Describes `error` by its line and its cause. The document may hold secrets, so the only
    /// parts that are shown are an unknown key and a setting that does not parse.
    pub(crate) fn explain(self, error: &Error) -> String {
        let error = error.original_error();
        let expanded = |limit: String| {
            format!("with its aliases expanded, the document passes the limit of {limit}")
        };
        let cause = match error {
            Error::Message { msg, .. } if msg.starts_with("line ") => return msg.clone(),
            Error::SerdeUnknownField { field, expected, .. } => hints::unknown_key(field, expected),
            Error::Budget { breach: BudgetBreach::Nodes { .. }, .. }
            | Error::AliasReplayLimitExceeded { .. } => expanded(format!("{} values", self.values)),
            Error::Budget {
                breach: BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. },
                ..
            } => expanded(format!("{} MiB of text", self.text_mib)),
            Error::Budget { breach: BudgetBreach::RecordedAnchorEvents { .. }, .. } => {
                expanded(format!("{MAX_ANCHORED_VALUES} values inside anchors"))
            }
            Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
                format!("lists and mappings are nested past the limit of {} levels", self.depth)
            }
            // The key is not shown, since a nested key may be a secret in a plugin's configuration.
            Error::DuplicateMappingKey { location, .. } if location.column() > 1 => {
                "this key is used twice".into()
            }
            Error::UnsupportedTag { .. }
            | Error::TaggedScalarCannotDeserializeIntoString { .. } => {
                "this YAML tag is not supported; remove it, or quote a value that starts with `!`"
                    .into()
            }
            Error::UnknownAnchor { .. } => {
                "this alias has no anchor before it; quote a value that starts with `*`".into()
            }
            Error::NullIntoString { .. } => {
                "text is needed here; fill it in, or quote it if it is `null` or `~`".into()
            }
            other => {
                return other
                    .render_with_formatter(&UserMessageFormatter)
                    .replace("mapping start", EXPECTED_MAPPING)
                    .replace("sequence start", "a list, such as [a, b],");
            }
        };
        match error.location() {
            Some(location) => format!("line {}: {cause}", location.line()),
            None => cause,
        }
    }
}

/// The document that [`parse`] is reading. It is kept in a thread-local, since serde gives a
/// visitor neither the spelling of a number nor any context.
struct Document {
    text: Box<str>,
    is_json: bool,
}

impl Document {
    fn current() -> Option<Rc<Self>> {
        DOCUMENT.with_borrow(Clone::clone)
    }

    /// Returns the scalar at `location` as the user typed it.
    fn scalar_at(&self, location: Location) -> Option<&str> {
        let start = usize::try_from(location.span().byte_offset()?).ok()?;
        let length = usize::try_from(location.span().byte_len()?).ok()?;
        self.text.get(start..)?.get(..length)
    }
}

thread_local! {
    static DOCUMENT: RefCell<Option<Rc<Document>>> = const { RefCell::new(None) };
}

const CONFIG_LIMITS: YamlLimits = YamlLimits { values: 2_000_000, depth: 64, text_mib: 64 };
/// The parser keeps anchored values in memory until the document ends.
const MAX_ANCHORED_VALUES: usize = 500_000;
const EXPECTED_MAPPING: &str =
    "`key: value` settings (a plain space follows the colon, and comments start with `#`)";

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        parse::<IgnoredAny>(text).unwrap_err()
    }

    #[test]
    fn an_anchor_may_be_used_any_number_of_times() {
        let uses = "- *a\n- {<<: *a}\n".repeat(30_000);
        assert_eq!(parse::<Vec<IgnoredAny>>(&format!("- &a {{}}\n{uses}")).unwrap().len(), 60_001);
    }

    #[test]
    fn a_bomb_is_refused_with_the_limit_that_it_passes() {
        let level = |n: usize| format!("- &a{} [{}]\n", n + 1, format!("*a{n},").repeat(9));
        let nested = format!("- &a0 x\n{}", (0..12).map(level).collect::<String>());
        assert!(refusal(&nested).contains("limit of 500000 values inside anchors"));

        let long = format!("- &a {}\n{}", "x".repeat(1 << 20), "- *a\n".repeat(64));
        assert!(refusal(&long).contains("limit of 64 MiB of text"));

        assert!(refusal(&format!("{}x", "- ".repeat(65))).contains("limit of 64 levels"));

        let limits = YamlLimits { values: 100, depth: 4, text_mib: 64 };
        let wide = format!("- &a [1, 2, 3]\n{}", "- *a\n".repeat(25));
        let error = serde_saphyr::from_str_with_options::<IgnoredAny>(&wide, limits.options());
        assert!(limits.explain(&error.unwrap_err()).contains("limit of 100 values"));
    }
}
