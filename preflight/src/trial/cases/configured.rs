//! Sends the built-in requests where the plugin's configuration leads: to the paths that it names,
//! and with a key that it lists. Without those, a trial would see only how a plugin refuses.

use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

use super::{
    built_in,
    case::Case,
    rounds::{self, DATE, INTERVAL},
};
use crate::{
    trial::{
        abort::Abort,
        message::Message,
        simulator::Simulator,
        traffic::{Ending, Exchange, sample},
        vm::Vm,
    },
    types::behaviour::{Configured, KeySearch},
};

/// `None` if the configuration has no text that could be a path or a key.
pub(crate) fn run(simulator: &Simulator<'_>, first_fuel: u64) -> Option<Configured> {
    let plugin = &simulator.request.plugin;
    let (mut paths, texts): (Vec<_>, Vec<_>) =
        texts(&plugin.configuration).into_iter().partition(|text| text.starts_with('/'));
    paths.truncate(MAX_PATHS);
    if paths.is_empty() && texts.is_empty() {
        return None;
    }
    let mut search = Search { simulator, vm: None, used_fuel: 0, is_complete: true };
    let (key_search, key) = search.find_key(&paths, &texts);
    drop(search);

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

/// A header's name and value.
type Key = (String, String);

struct Search<'a> {
    simulator: &'a Simulator<'a>,
    vm: Option<Vm>,
    used_fuel: u64,
    /// The plugin has refused every text so far.
    is_complete: bool,
}

impl Search<'_> {
    /// Tries each text in each header that the plugin looks for, at the first path that it refuses.
    /// If none gets through, a text on which the plugin has trapped or hung is taken for the key.
    fn find_key(&mut self, paths: &[&str], texts: &[&str]) -> (KeySearch, Option<Key>) {
        let mut places = ["/"].iter().chain(paths).map(|path| sample::request("GET", path));
        let Some(refused) = places.find(|it| self.is_forwarded(it) == Some(false)) else {
            return (KeySearch::Undecided, None);
        };
        let missed = self.vm.as_mut().map(|vm| std::mem::take(&mut vm.state().missed_headers));
        let as_it_is: fn(&str) -> String = str::to_owned;
        let forms = missed.into_iter().flatten().map(|name| (name, as_it_is));
        let schemes: [fn(&str) -> String; 2] =
            [|text| format!("Bearer {text}"), |text| format!("Basic {}", STANDARD.encode(text))];
        let mut unanswered = None;
        for (name, form) in forms.chain(schemes.map(|scheme| ("authorization".into(), scheme))) {
            for value in texts.iter().map(|text| form(text)) {
                if !self.may_go_on() {
                    return (KeySearch::Undecided, unanswered);
                }
                match self.opens(&refused, &refused.clone().with(&name, value.clone())) {
                    Some(true) => return (KeySearch::Found, Some((name, value))),
                    Some(false) => {}
                    None => {
                        unanswered.get_or_insert((name, value));
                        break;
                    }
                }
            }
        }
        (if self.is_complete { KeySearch::NotFound } else { KeySearch::Undecided }, unanswered)
    }

    /// Whether `with_key` always gets through, and `refused` never. `None` if one had no answer.
    fn opens(&mut self, refused: &Message, with_key: &Message) -> Option<bool> {
        if !self.is_forwarded(with_key)? {
            return Some(false);
        }
        // A plugin that goes by chance or by a limit forwards some requests without a key too.
        self.is_complete = false;
        for _ in 0..CHECKS {
            if self.is_forwarded(refused)? || !self.is_forwarded(with_key)? {
                return Some(false);
            }
        }
        Some(true)
    }

    fn may_go_on(&self) -> bool {
        self.used_fuel < MAX_FUEL && rounds::has_time(self.simulator)
    }

    /// `None` if the plugin gave no answer, or if the search has used up its share of the trial.
    fn is_forwarded(&mut self, request: &Message) -> Option<bool> {
        let answer = match self.may_go_on().then(|| self.send(request)) {
            Some(Ok(Ending::Passed)) => Some(true),
            Some(Ok(Ending::Replied(_) | Ending::Closed)) => Some(false),
            _ => None,
        };
        self.is_complete &= answer.is_some();
        answer
    }

    fn send(&mut self, request: &Message) -> Result<Ending, Abort> {
        let mut vm = match self.vm.take() {
            Some(vm) => vm,
            None => self.simulator.repeatable_worker(DATE)?,
        };
        let fuel = vm.used_fuel();
        vm.limit_fuel(MAX_FUEL);
        vm.state().host.clock.skip(INTERVAL);
        let response = Some(sample::response(200));
        let exchange = Exchange { request: request.clone(), response, is_http1: true };
        let sent = vm.send_exchange(&exchange, Some(&mut |_| Ok(Message::response(200))));
        self.used_fuel += vm.used_fuel() - fuel;
        self.vm = sent.is_ok().then_some(vm);
        Ok(sent?.ending)
    }
}

const MAX_SEARCHED_BYTES: usize = 64 << 10;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_TEXTS: usize = 64;
const MAX_PATHS: usize = 4;
const CHECKS: usize = 4;
const MAX_FUEL: u64 = 300_000_000;
