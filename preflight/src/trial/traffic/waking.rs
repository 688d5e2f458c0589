//! What calls a plugin apart from traffic: its timer, its queues, and the answers to its calls.

use std::time::Duration;

use super::Ending;
use crate::{
    trial::{
        abort::Abort,
        message::Message,
        state::{OutboundCall, ROOT},
        vm::Vm,
    },
    types::plugin_tests::CallFailure,
};

pub(crate) type Answer = Result<Message, CallFailure>;

/// The other end of the plugin's outbound HTTP calls.
pub(crate) type Answerer<'a> = dyn FnMut(&OutboundCall) -> Answer + 'a;

/// How long one stream has waited for the plugin to resume it.
pub(super) struct Wait {
    answers: usize,
    ticks: u32,
    time: Duration,
    /// The VM's counts when the stream began.
    unanswerable: u64,
    misses: u64,
    /// The fuel that the timer has used meanwhile, which is no cost of the stream.
    pub(super) timer_fuel: u64,
}

impl Vm {
    pub(crate) fn tick(&mut self) -> Result<(), Abort> {
        self.drain_queues()?;
        if let Some(period) = self.state().tick {
            self.state().host.clock.skip(period);
            self.call("proxy_on_tick", &[ROOT])?;
        }
        self.drain_queues()
    }

    /// Delivers what is due between two streams.
    pub(crate) fn catch_up(&mut self, answerer: &mut Answerer<'_>) -> Result<(), Abort> {
        self.drain_queues()?;
        // A plugin that polls makes a new call for each answer.
        for _ in 0..self.state().calls.len().min(MAX_ANSWERS) + MAX_FOLLOW_UPS {
            let Some(call) = self.state().calls.pop_front() else { break };
            self.answer(&call, answerer)?;
        }
        self.drain_queues()
    }

    pub(super) fn begin_wait(&mut self) -> Wait {
        let state = self.state();
        let (unanswerable, misses) = (state.unanswerable, state.shared_misses);
        Wait { answers: 0, ticks: 0, time: Duration::ZERO, unanswerable, misses, timer_fuel: 0 }
    }

    /// Answers the oldest call that a stream has made. Returns whether there was one.
    pub(super) fn answer_stream(
        &mut self,
        wait: &mut Wait,
        answerer: &mut Answerer<'_>,
    ) -> Result<bool, Abort> {
        let calls = &mut self.state().calls;
        let oldest = calls.iter().position(|call| call.is_for_stream);
        let oldest = oldest.filter(|_| wait.answers < MAX_ANSWERS);
        let Some(call) = oldest.and_then(|index| calls.remove(index)) else { return Ok(false) };
        wait.answers += 1;
        self.answer(&call, answerer).map(|()| true)
    }

    /// Delivers the next thing that could resume a paused stream. Returns whether there was one.
    pub(super) fn wake(
        &mut self,
        wait: &mut Wait,
        answerer: &mut Answerer<'_>,
    ) -> Result<bool, Abort> {
        self.state().calls.iter_mut().for_each(|call| call.is_awaited = call.is_for_stream);
        if self.answer_stream(wait, answerer)? {
            return Ok(true);
        }
        let state = self.state();
        let is_due = !state.calls.is_empty() || !state.host.ready_queues.is_empty();
        let period = state.tick.filter(|_| wait.time < STREAM_IDLE_TIMEOUT);
        let (fuel, served) = (self.used_fuel(), std::mem::take(&mut self.state().serves_stream));
        let has_woken = if is_due && wait.answers < MAX_ANSWERS {
            wait.answers += 1;
            self.catch_up(answerer).map(|()| true)?
        } else if let Some(period) = period {
            // A fast timer would need too many ticks, so the later ones come ever later.
            let delay = if wait.ticks < PUNCTUAL_TICKS { Duration::ZERO } else { wait.time };
            self.state().host.clock.skip(delay);
            (wait.ticks, wait.time) = (wait.ticks + 1, wait.time + period + delay);
            self.tick().map(|()| true)?
        } else {
            false
        };
        self.state().serves_stream = served;
        wait.timer_fuel += self.used_fuel() - fuel;
        Ok(has_woken)
    }

    /// The ending of a stream that is still paused when there is nothing more to deliver.
    pub(super) fn give_up(&mut self, wait: &Wait, callback: &'static str) -> Ending {
        let state = self.state();
        // In Envoy, another VM may yet write the shared data that the timer looks for.
        let polls = wait.ticks > 0 && state.shared_misses - wait.misses >= wait.ticks.into();
        if polls || state.unanswerable > wait.unanswerable || !state.calls.is_empty() {
            Ending::Waiting(callback)
        } else {
            Ending::Stuck(callback)
        }
    }

    fn answer(&mut self, call: &OutboundCall, answerer: &mut Answerer<'_>) -> Result<(), Abort> {
        // Envoy itself answers a call that gets no response, unless the response had begun.
        let from_envoy = |status, text| Message::response(status).with_body("text/plain", text);
        let response = match answerer(call) {
            Ok(response) => Some(response),
            Err(CallFailure::Unreachable) => Some(from_envoy(503, UNREACHABLE)),
            Err(CallFailure::Timeout) => {
                self.state().host.clock.skip(call.timeout);
                Some(from_envoy(504, "upstream request timeout"))
            }
            Err(CallFailure::Reset) => None,
        };
        let response = response.map(|it| Message { chunks: vec![it.chunks.concat()], ..it });
        let sizes = response.as_ref().map(|Message { headers, chunks, trailers }| {
            [headers.len(), chunks[0].len(), trailers.len()].map(|size| size as u32)
        });
        let [headers, body, trailers] = sizes.unwrap_or_default();
        let state = self.state();
        state.call_response = response;
        let served = std::mem::replace(&mut state.serves_stream, call.is_for_stream);
        self.call("proxy_on_http_call_response", &[ROOT, call.token, headers, body, trailers])?;
        let state = self.state();
        (state.call_response, state.serves_stream) = (None, served);
        Ok(())
    }

    fn drain_queues(&mut self) -> Result<(), Abort> {
        // A plugin may feed its own queue for ever.
        for _ in 0..MAX_DELIVERIES {
            let Some(queue) = self.state().host.ready_queues.pop_front() else { break };
            self.call("proxy_on_queue_ready", &[ROOT, queue])?;
        }
        Ok(())
    }
}

const UNREACHABLE: &str = "upstream connect error or disconnect/reset before headers. reset \
    reason: remote connection failure";
/// By default Envoy ends a stream on which nothing has happened for so long.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const PUNCTUAL_TICKS: u32 = 200;
const MAX_ANSWERS: usize = 100;
const MAX_FOLLOW_UPS: usize = 4;
const MAX_DELIVERIES: usize = 100;
