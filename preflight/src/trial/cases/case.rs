//! One exchange of a series, with the world around it.

use std::collections::HashMap;

use crate::{
    trial::{
        abort::Abort,
        traffic::{Answer, Connection, Exchange, Meanwhile, Transcript},
        vm::Vm,
    },
    types::plugin_tests::CallFailure,
};

pub(super) struct Case {
    /// It follows the word "on" in a reason.
    pub(super) name: String,
    pub(super) traffic: Traffic,
    /// The answers to the plugin's outbound calls. The last one also answers all further calls.
    pub(super) answers: Vec<Answer>,
    /// Envoy's attributes, where they are not the made-up ones.
    pub(super) properties: HashMap<String, Option<Vec<u8>>>,
}

pub(super) enum Traffic {
    Ticks,
    Http(Exchange),
    Network(Connection),
}

impl Case {
    pub(super) fn new(name: &str, traffic: Traffic) -> Self {
        Self { name: name.into(), traffic, answers: Vec::new(), properties: HashMap::new() }
    }

    pub(super) fn answering(self, answer: Answer) -> Self {
        Self { answers: vec![answer], ..self }
    }

    /// Returns `None` for ticks.
    pub(super) fn deliver(&self, vm: &mut Vm) -> Result<Option<Transcript>, Abort> {
        self.deliver_among_others(vm, &mut |_| Ok(()))
    }

    /// Only an HTTP exchange lets other traffic in.
    pub(super) fn deliver_among_others(
        &self,
        vm: &mut Vm,
        meanwhile: &mut Meanwhile<'_>,
    ) -> Result<Option<Transcript>, Abort> {
        vm.state().host.properties.clone_from(&self.properties);
        let mut numbers = 0..;
        let answerer = &mut |_: &_| self.answer(numbers.next().unwrap_or_default());
        let transcript = match &self.traffic {
            Traffic::Ticks => {
                for _ in 0..TICKS {
                    vm.catch_up(answerer)?;
                    vm.tick()?;
                }
                None
            }
            Traffic::Http(exchange) => {
                Some(vm.send_among_others(exchange, Some(answerer), meanwhile)?)
            }
            Traffic::Network(connection) => Some(vm.send_connection(connection, Some(answerer))?),
        };
        vm.catch_up(answerer).map(|()| transcript)
    }

    /// The answer to the call with this number, counted from zero.
    fn answer(&self, number: usize) -> Answer {
        let answer = self.answers.get(number).or(self.answers.last());
        answer.cloned().unwrap_or(Err(CallFailure::Unreachable))
    }

    /// Sets a header of the request, if there is a request.
    pub(super) fn set_header(&mut self, name: &str, value: &str) {
        if let Traffic::Http(Exchange { request, .. }) = &mut self.traffic {
            *request = std::mem::take(request).with(name, value);
        }
    }

    pub(super) fn payload(&self) -> u64 {
        let size: usize = match &self.traffic {
            Traffic::Ticks => 0,
            Traffic::Http(Exchange { request, response, .. }) => {
                response.iter().chain([request]).flat_map(|it| &it.chunks).map(Vec::len).sum()
            }
            Traffic::Network(connection) => connection.data.iter().map(|it| it.1.len()).sum(),
        };
        size as u64
    }
}

const TICKS: usize = 3;
