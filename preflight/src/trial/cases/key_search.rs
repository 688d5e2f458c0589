//! Finds a text of the plugin's configuration that gets a refused request through, such as an API key.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::rounds::{self, DATE, INTERVAL};
use crate::{
    trial::{
        abort::Abort,
        message::Message,
        simulator::Simulator,
        traffic::{Ending, Exchange, sample},
        vm::Vm,
    },
    types::behaviour::KeySearch,
};

/// A header's name and value.
type Key = (String, String);

pub(super) fn run(
    simulator: &Simulator<'_>,
    paths: &[&str],
    texts: &[&str],
) -> (KeySearch, Option<Key>) {
    Search { simulator, vm: None, used_fuel: 0, is_complete: true }.find_key(paths, texts)
}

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

const CHECKS: usize = 4;
const MAX_FUEL: u64 = 300_000_000;
