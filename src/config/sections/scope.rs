//! Validates a plugin's `match`. A rule that could never match would turn the plugin off in silence,
//! so anything that no request can have is an error.

use larder_plugins::MatchRule;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct MatchSection {
    hosts: Option<Vec<String>>,
    path_prefix: Option<String>,
    methods: Option<Vec<String>>,
}

/// An empty entry matches every request.
pub(super) fn rules(sections: Vec<Option<MatchSection>>) -> Result<Vec<MatchRule>, String> {
    if sections.len() > MAX_RULES {
        return Err(format!("there are more than the limit of {MAX_RULES} entries"));
    }
    sections
        .into_iter()
        .map(|it| it.map_or(Ok(MatchRule::default()), MatchSection::resolve))
        .collect()
}

impl MatchSection {
    fn resolve(self) -> Result<MatchRule, String> {
        let each = |key: &str,
                    list: Option<Vec<String>>,
                    parse: fn(&str) -> Result<String, &'static str>| {
            let list = list.unwrap_or_default();
            if list.len() > MAX_LISTED {
                return Err(format!("{key}: there are more than the limit of {MAX_LISTED}"));
            }
            let parse =
                |text: &String| parse(text.trim()).map_err(|it| format!("{key}: {text:?}: {it}"));
            list.iter().map(parse).collect::<Result<Vec<_>, _>>()
        };
        let mut hosts = each("hosts", self.hosts, host)?;
        if hosts.iter().any(|host| host == "*") {
            hosts.clear();
        }
        let prefix = self.path_prefix.unwrap_or_default();
        Ok(MatchRule {
            hosts,
            path_prefix: path_prefix(prefix.trim())
                .map_err(|it| format!("pathPrefix: {prefix:?}: {it}"))?,
            methods: each("methods", self.methods, method)?,
        })
    }
}

fn host(text: &str) -> Result<String, &'static str> {
    let host = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let is_name = host.strip_prefix("*.").unwrap_or(&host).split('.').all(is_label);
    (host == "*" || is_name && host.len() <= MAX_LENGTH).then_some(host).ok_or(
        "a host is an ASCII name such as api.example or *.shop.example, with no scheme, port or path",
    )
}

fn path_prefix(text: &str) -> Result<String, &'static str> {
    let has_dot_segment = text.split('/').any(|segment| segment == "." || segment == "..");
    match text {
        "" => Ok(String::new()),
        _ if !text.starts_with('/') => Err("a path starts with /"),
        _ if text.contains('*') => Err("it is a plain prefix, so leave out the *"),
        _ if text.contains('%') => Err("write each character as itself, and not as a % escape"),
        _ if text.contains(|c: char| c.is_control() || r"?#;\".contains(c)) => {
            Err(r"a prefix has no query, and none of ?, #, ; and \")
        }
        _ if text.contains("//") || has_dot_segment => {
            Err("write the path without //, /./ or /../")
        }
        _ if text.len() > MAX_LENGTH => Err("it is longer than the limit of 255 bytes"),
        _ => Ok(text.to_owned()),
    }
}

fn method(text: &str) -> Result<String, &'static str> {
    let is_word = (1..=MAX_LENGTH).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphabetic() || "-_".contains(c));
    is_word.then(|| text.to_ascii_uppercase()).ok_or("a method is one word, such as POST")
}

const MAX_RULES: usize = 32;
const MAX_LISTED: usize = 100;
const MAX_LENGTH: usize = 255;
