//! Runs one HTTP exchange through a plugin, and records what the upstream and the client got.

use super::{
    Answerer, CONTINUE, Ending,
    lane::{DIRECTIONS, Lane, Part},
    local_reply, pause,
    waking::Wait,
};
use crate::trial::{
    abort::Abort,
    message::{Message, Pairs},
    state::LocalReply,
    vm::Vm,
};

pub(crate) struct Exchange {
    pub(crate) request: Message,
    /// What the upstream answers once it has the whole request. With `None`, the client goes away
    /// before there is any answer.
    pub(crate) response: Option<Message>,
    pub(crate) is_http1: bool,
}

pub(crate) struct Transcript {
    pub(crate) ending: Ending,
    /// The request, if all of it reached the upstream.
    pub(crate) forwarded: Option<Message>,
    /// The response, if all of it reached the client.
    pub(crate) response: Option<Message>,
    /// The fuel that the stream used.
    pub(crate) cost: u64,
}

/// The traffic that a worker handles while a stream waits for a body, an answer or the upstream.
pub(crate) type Meanwhile<'a> = dyn FnMut(&mut Vm) -> Result<(), Abort> + 'a;

impl Vm {
    /// Without an `answerer`, a pause is not waited for, and the client goes away.
    pub(crate) fn send_exchange(
        &mut self,
        exchange: &Exchange,
        answerer: Option<&mut Answerer<'_>>,
    ) -> Result<Transcript, Abort> {
        self.send_among_others(exchange, answerer, &mut |_| Ok(()))
    }

    pub(crate) fn send_among_others(
        &mut self,
        exchange: &Exchange,
        answerer: Option<&mut Answerer<'_>>,
        meanwhile: &mut Meanwhile<'_>,
    ) -> Result<Transcript, Abort> {
        let (fuel, wait) = (self.used_fuel(), self.begin_wait());
        let id = self.open_stream()?;
        let mut run = Run {
            vm: self,
            exchange,
            wait,
            lanes: DIRECTIONS.each_ref().map(Lane::new),
            waits: answerer.is_some(),
            reply: None,
            last_pause: "",
            awaits_answer: false,
        };
        run.lanes[REQUEST].begin(exchange.request.clone(), exchange.is_http1);
        let ending = run.drive(answerer, meanwhile)?;
        let Run { lanes, wait, .. } = run;
        let [forwarded, response] = lanes.map(|lane| lane.output.filter(|_| lane.is_complete));

        self.stream().is_logging = true;
        self.call("proxy_on_log", &[id])?;
        self.stream().is_logging = false;
        self.call("proxy_on_done", &[id])?;
        self.close_stream(id)?;
        let cost = self.used_fuel() - fuel - wait.timer_fuel;
        Ok(Transcript { ending, forwarded, response, cost })
    }
}

struct Run<'a> {
    vm: &'a mut Vm,
    exchange: &'a Exchange,
    wait: Wait,
    lanes: [Lane; 2],
    waits: bool,
    /// The status of the local reply, after which the request goes no further.
    reply: Option<u32>,
    last_pause: &'static str,
    /// The plugin paused on the latest headers after it had made a call.
    awaits_answer: bool,
}

impl Run<'_> {
    fn drive(
        &mut self,
        mut answerer: Option<&mut Answerer<'_>>,
        meanwhile: &mut Meanwhile<'_>,
    ) -> Result<Ending, Abort> {
        loop {
            self.apply_deferred_actions();
            if self.vm.stream().is_closed {
                return Ok(Ending::Closed);
            }
            if self.lanes[RESPONSE].is_complete {
                return Ok(self.reply.map_or(Ending::Passed, Ending::Replied));
            }
            let lane = if self.lanes[RESPONSE].has_begun { RESPONSE } else { REQUEST };
            if let Some((part, is_last)) = self.lanes[lane].next_part() {
                // A local reply arrives all at once.
                if matches!(part, Part::Chunk(_)) && self.reply.is_none() {
                    self.vm.set_stream_aside(meanwhile)?;
                }
                self.deliver(lane, part, is_last)?;
                continue;
            }
            let Some(response) = &self.exchange.response else { return Ok(Ending::ClientLeft) };
            self.vm.set_stream_aside(meanwhile)?;
            if lane == REQUEST && self.lanes[REQUEST].is_complete {
                // Calls that the plugin does not wait for are answered sooner than the request.
                if let Some(answerer) = &mut answerer
                    && self.vm.answer_stream(&mut self.wait, answerer)?
                {
                    continue;
                }
                self.lanes[RESPONSE].begin(response.clone(), self.exchange.is_http1);
                continue;
            }
            let Some(answerer) = &mut answerer else {
                return pause::leave(self.vm, self.last_pause);
            };
            if !self.vm.wake(&mut self.wait, answerer)? {
                return Ok(self.vm.give_up(&self.wait, self.last_pause));
            }
        }
    }

    fn deliver(&mut self, lane: usize, part: Part, is_last: bool) -> Result<(), Abort> {
        let direction = self.lanes[lane].direction;
        match part {
            Part::Headers(headers) => self.deliver_headers(lane, headers, is_last)?,
            Part::Chunk(chunk) => {
                let action =
                    self.vm.send_data(direction.on_body, direction.buffer, &chunk, is_last)?;
                if self.goes_on_after(lane, direction.on_body, action) {
                    let overtakes = action == CONTINUE && self.lanes[lane].output.is_none();
                    self.vm.state().host.observations.did_not_await_answer |=
                        overtakes && self.awaits_answer;
                    self.lanes[lane].apply_body_action(action, self.vm.stream());
                }
            }
            Part::Trailers(trailers) => {
                let count = self.show(direction.trailers, trailers);
                let action = self.vm.ask(direction.on_trailers, &[count])?;
                if !self.goes_on_after(lane, direction.on_trailers, action) || action != CONTINUE {
                    return Ok(());
                }
                if self.lanes[lane].repeats_trailers(self.vm.stream()) {
                    let again = self.vm.stream().maps[direction.trailers].take();
                    return self.deliver(lane, Part::Trailers(again.unwrap_or_default()), true);
                }
                self.pass(lane, direction.trailers);
            }
        }
        Ok(())
    }

    fn deliver_headers(&mut self, lane: usize, headers: Pairs, is_last: bool) -> Result<(), Abort> {
        let direction = self.lanes[lane].direction;
        let count = self.show(direction.headers, headers);
        self.vm.stream().is_at_end = is_last;
        let awaited = self.vm.state().awaited_answers;
        let action = self.vm.ask(direction.on_headers, &[count, is_last.into()])?;
        self.awaits_answer = self.vm.state().awaited_answers > awaited;
        if !self.goes_on_after(lane, direction.on_headers, action) {
            return Ok(());
        }
        if matches!(action, CONTINUE | CONTINUE_AND_END_STREAM) || self.lanes[lane].is_complete {
            self.pass(lane, direction.headers);
            return Ok(());
        }
        let host = &mut self.vm.state().host;
        if !self.awaits_answer {
            host.observations.paused_on_headers = Some(direction.on_headers);
        }
        // The ABI itself lets the body follow, so other hosts are taken to deliver it.
        let gets_body = pause::delivers_body(&host.target, &host.plugin)
            || self.waits && !pause::is_measured(&host.target);
        if !gets_body || action != STOP_ITERATION {
            self.lanes[lane].stop_all();
        }
        Ok(())
    }

    /// Makes a map accessible, and returns its size.
    fn show(&mut self, map: usize, pairs: Pairs) -> u32 {
        let (stream, count) = (self.vm.stream(), pairs.len() as u32);
        (stream.maps[map], stream.open[map]) = (Some(pairs), true);
        count
    }

    fn pass(&mut self, lane: usize, map: usize) {
        self.vm.stream().open[map] = false;
        self.lanes[lane].go_on(self.vm.stream());
    }

    /// Whether the action that a callback returned still matters, after what else it did.
    fn goes_on_after(&mut self, lane: usize, callback: &'static str, action: u32) -> bool {
        if action != CONTINUE {
            self.last_pause = callback;
        }
        self.apply_deferred_actions();
        let is_answered = match lane {
            REQUEST => self.reply.is_some(),
            _ => self.reply.is_some() && self.lanes[RESPONSE].is_complete,
        };
        !is_answered && !self.vm.stream().is_closed
    }

    /// Envoy replies and resumes only once the callback that asked for it has returned.
    fn apply_deferred_actions(&mut self) {
        if let Some(reply) = self.vm.stream().reply.take() {
            self.send_reply(reply);
        }
        let stream = self.vm.stream();
        let [request, response, _] = std::mem::take(&mut stream.resumed);
        if request && self.reply.is_none() && !stream.is_closed {
            self.lanes[REQUEST].go_on(stream);
        }
        if response && !stream.is_closed {
            self.lanes[RESPONSE].go_on(stream);
        }
        // No route matches a request without a path.
        if self.lanes[REQUEST].output.take_if(|it| it.header(":path").is_none()).is_some() {
            self.send_reply(LocalReply { status: 404, ..LocalReply::default() });
        }
    }

    fn send_reply(&mut self, reply: LocalReply) {
        if self.reply.is_some() {
            return;
        }
        self.reply = Some(reply.status);
        let message = local_reply::render(reply, &self.exchange.request);
        let lane = &mut self.lanes[RESPONSE];
        if !lane.has_begun {
            // The reply passes back through the plugin that made it.
            lane.begin(message, false);
        } else if lane.output.is_none() {
            (lane.output, lane.is_complete) = (Some(message), true);
        } else {
            // The client already has other headers, so Envoy can only reset the stream.
            self.vm.stream().is_closed = true;
        }
    }
}

const REQUEST: usize = 0;
const RESPONSE: usize = 1;
const STOP_ITERATION: u32 = 1;
/// Envoy treats this action on headers as `CONTINUE`.
const CONTINUE_AND_END_STREAM: u32 = 2;
