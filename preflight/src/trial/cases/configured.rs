//! Sends the built-in requests where the plugin's configuration leads: to the paths that it names,
//! and with a key that it lists. Without those, a trial would see only how a plugin refuses.

use sha2::{Digest, Sha256};

use super::{
    built_in,
    case::Case,
    key_search,
    rounds::{self, DATE},
};
use crate::{trial::simulator::Simulator, types::behaviour::Configured};

/// `None` if the configuration has no text that could be a path or a key.
pub(crate) fn run(simulator: &Simulator<'_>, first_fuel: u64) -> Option<Configured> {
    let plugin = &simulator.request.plugin;
    let (mut paths, texts): (Vec<_>, Vec<_>) =
        texts(&plugin.configuration).into_iter().partition(|text| text.starts_with('/'));
    paths.truncate(MAX_PATHS);
    if paths.is_empty() && texts.is_empty() {
        return None;
    }
    let (key_search, key) = key_search::run(simulator, &paths, &texts);

    let with_key = if key.is_some() { ", with a key from the configuration" } else { "" };
    let places = (1..).zip(&paths).map(|(number, path)| {
        (format!(" (to path {number} of the configuration{with_key})"), Some(*path))
    });
    let own_paths =
        key.is_some().then(|| (" (with a key from the configuration)".to_owned(), None));
    let mut cases = vec![built_in::ticks()];
    for (suffix, path) in own_paths.into_iter().chain(places) {
        cases.extend(built_in::requests().into_iter().map(|mut case: Case| {
            case.name += &suffix;
            if let Some(path) = path {
                case.set_header(":path", path);
            }
            if let Some((name, value)) = &key {
                case.set_header(name, value);
            }
            case
        }));
    }
    let has_requests = cases.len() > 1;
    let behaviour = has_requests.then(|| rounds::run(simulator, cases, DATE, first_fuel));
    // A weak secret could be guessed from its hash.
    let identity =
        plugin.secret_revision.as_ref().map_or(&plugin.configuration[..], String::as_bytes);
    let configuration = hex::encode(Sha256::digest(identity));
    Some(Configured { configuration, key_search, behaviour: behaviour.unwrap_or_default() })
}

/// The first texts of a configuration that could stand in a header: those in quotes, as in JSON, or
/// else its words.
fn texts(configuration: &[u8]) -> Vec<&str> {
    let head = &configuration[..configuration.len().min(MAX_SEARCHED_BYTES)];
    let pieces: Vec<_> = match head.contains(&b'"') {
        true => head.split(|byte| *byte == b'"').skip(1).step_by(2).collect(),
        false => head.split(u8::is_ascii_whitespace).collect(),
    };
    let fits = |piece: &&[u8]| {
        (2..=MAX_TEXT_BYTES).contains(&piece.len())
            && piece.iter().all(|byte| byte.is_ascii_graphic() || *byte == b' ')
    };
    let mut texts = Vec::new();
    for text in pieces.into_iter().filter(fits).flat_map(str::from_utf8) {
        if texts.len() < MAX_TEXTS && !texts.contains(&text) {
            texts.push(text);
        }
    }
    texts
}

const MAX_SEARCHED_BYTES: usize = 64 << 10;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_TEXTS: usize = 64;
const MAX_PATHS: usize = 4;
