//! Sends timer ticks, requests and connections through a plugin, with the callbacks that Envoy
//! makes.

pub(super) mod pause;
pub(super) mod sample;

use self::sample::SampleTraffic;
use super::{
    abort::{Abort, Hang},
    state::{LocalReply, Pairs, ROOT, STREAM, Stream},
    vm::Vm,
};

/// The callbacks, map and buffer of one direction of HTTP.
struct Direction {
    on_headers: &'static str,
    on_body: &'static str,
    map: usize,
    buffer: usize,
}

const REQUEST: Direction = Direction {
    on_headers: "proxy_on_request_headers",
    on_body: "proxy_on_request_body",
    map: 0,
    buffer: 0,
};
const RESPONSE: Direction = Direction {
    on_headers: "proxy_on_response_headers",
    on_body: "proxy_on_response_body",
    map: 2,
    buffer: 1,
};

/// What the plugin did with a message or a connection.
enum Flow {
    Passed,
    Paused(&'static str),
    Replied(LocalReply),
    Closed,
}

impl Vm {
    pub(super) fn tick(&mut self) -> Result<(), Abort> {
        self.drain_queues()?;
        if let Some(period) = self.state().tick {
            self.state().host.skipped += period;
            self.call("proxy_on_tick", &[ROOT])?;
        }
        self.drain_queues()
    }

    fn drain_queues(&mut self) -> Result<(), Abort> {
        // A plugin may feed its own queue for ever.
        for _ in 0..MAX_DELIVERIES {
            let Some(queue) = self.state().host.ready_queues.pop_front() else { break };
            self.call("proxy_on_queue_ready", &[ROOT, queue])?;
        }
        Ok(())
    }

    pub(super) fn send_http_request(&mut self, sample: SampleTraffic) -> Result<String, Abort> {
        self.open_stream()?;
        let flow = match self.send_message(&REQUEST, sample.request_headers(), sample.chunks())? {
            Flow::Passed => {
                self.send_message(&RESPONSE, sample.response_headers(), sample.chunks())?
            }
            Flow::Replied(reply) => {
                // The reply passes back through the plugin that made it.
                let body = (!reply.body.is_empty()).then(|| (reply.body.clone(), true));
                match self.send_message(
                    &RESPONSE,
                    reply.headers.clone(),
                    body.into_iter().collect(),
                )? {
                    paused @ Flow::Paused(_) => paused,
                    _ => Flow::Replied(reply),
                }
            }
            stopped => stopped,
        };
        if let Flow::Paused(callback) = flow {
            self.fail_if_hung(callback)?;
        }
        let summary = self.summarize(flow, "request", "a request and its response went through");
        self.stream().is_logging = true;
        self.call("proxy_on_log", &[STREAM])?;
        self.stream().is_logging = false;
        self.call("proxy_on_done", &[STREAM])?;
        self.close_stream().map(|()| summary)
    }

    /// Fails if the request would stay paused for ever.
    fn fail_if_hung(&mut self, callback: &'static str) -> Result<(), Abort> {
        let state = self.state();
        if state.can_be_woken() || !pause::is_measured(&state.host.target) {
            return Ok(());
        }
        let advice = if callback.ends_with("_headers") {
            pause::advice(&state.host.target, &state.host.plugin)
        } else {
            "It must continue at the end of the body".to_owned()
        };
        let hang = format!(
            "paused with no outbound call, timer or queue to wake it, so the request hangs. {advice}"
        );
        Err(self.abort(callback, Hang(hang).into()))
    }

    fn send_message(
        &mut self,
        direction: &Direction,
        headers: Pairs,
        chunks: Vec<(Vec<u8>, bool)>,
    ) -> Result<Flow, Abort> {
        let (count, is_at_end) = (headers.len() as u32, chunks.is_empty());
        let stream = self.stream();
        (stream.maps[direction.map], stream.open[direction.map], stream.is_at_end) =
            (Some(headers), true, is_at_end);
        stream.resumed = [false; 2];
        let awaited = self.state().awaited_answers;
        let action = self.call(direction.on_headers, &[STREAM, count, is_at_end.into()])?;
        let awaits_answer = self.state().awaited_answers > awaited;
        let is_resumed = self.take_resumption(direction);
        match self.flow_after(direction.on_headers, action) {
            Flow::Passed => {}
            Flow::Paused(_) if action == Some(CONTINUE_AND_END_STREAM) => {}
            // If a body follows, the pause still holds it back, even after a resume.
            Flow::Paused(_) if is_resumed && is_at_end => {}
            paused @ Flow::Paused(_) => {
                let host = &mut self.state().host;
                if !awaits_answer {
                    host.observations.paused_on_headers = Some(direction.on_headers);
                }
                let gets_body = pause::delivers_body(&host.target, &host.plugin);
                if !gets_body || is_at_end || action != Some(STOP_ITERATION) {
                    return Ok(paused);
                }
                // The headers are forwarded with the first chunk that passes, and stay accessible.
                let flow = self.send_body(direction, chunks)?;
                self.state().host.observations.did_not_await_answer |=
                    awaits_answer && matches!(flow, Flow::Passed);
                return Ok(flow);
            }
            ended => return Ok(ended),
        }
        self.stream().open[direction.map] = false;
        self.send_body(direction, chunks)
    }

    fn send_body(
        &mut self,
        direction: &Direction,
        chunks: Vec<(Vec<u8>, bool)>,
    ) -> Result<Flow, Abort> {
        let mut flow = Flow::Passed;
        for (chunk, is_at_end) in chunks {
            let action = self.send_data(direction.on_body, direction.buffer, chunk, is_at_end)?;
            let is_resumed = self.take_resumption(direction);
            flow = match self.flow_after(direction.on_body, action) {
                Flow::Paused(_) if is_resumed => Flow::Passed,
                flow => flow,
            };
            match flow {
                Flow::Replied(_) | Flow::Closed => break,
                // Only this action keeps the chunk for the next call.
                Flow::Paused(_) if action == Some(STOP_AND_BUFFER) => {}
                _ => self.stream().buffers[direction.buffer] = None,
            }
        }
        Ok(flow)
    }

    /// Whether the last callback resumed this direction. Resuming either direction makes the
    /// request's headers inaccessible.
    fn take_resumption(&mut self, direction: &Direction) -> bool {
        let stream = self.stream();
        let resumed = std::mem::take(&mut stream.resumed);
        stream.open[REQUEST.map] &= !resumed.contains(&true);
        resumed[direction.buffer]
    }

    pub(super) fn send_connection(&mut self, sample: SampleTraffic) -> Result<String, Abort> {
        const ON_NEW: &str = "proxy_on_new_connection";
        const ON_DOWNSTREAM: &str = "proxy_on_downstream_data";
        const ON_UPSTREAM: &str = "proxy_on_upstream_data";
        const DOWNSTREAM: usize = 2;
        const UPSTREAM: usize = 3;
        self.open_stream()?;
        let action = self.call(ON_NEW, &[STREAM])?;
        let mut flow = self.flow_after(ON_NEW, action);
        for (callback, buffer) in [(ON_DOWNSTREAM, DOWNSTREAM), (ON_UPSTREAM, UPSTREAM)] {
            if let (Flow::Passed, Some(bytes)) = (&flow, sample.body) {
                let action = self.send_data(callback, buffer, bytes.into(), false)?;
                flow = self.flow_after(callback, action);
                self.stream().buffers[buffer].take_if(|_| matches!(flow, Flow::Passed));
            }
        }
        // The upstream hangs up, and the client follows.
        if matches!(flow, Flow::Passed) {
            self.send_data(ON_UPSTREAM, UPSTREAM, Vec::new(), true)?;
            self.stream().buffers[UPSTREAM] = None;
            self.call("proxy_on_upstream_connection_close", &[STREAM, PEER_UNKNOWN])?;
            self.send_data(ON_DOWNSTREAM, DOWNSTREAM, Vec::new(), true)?;
            self.stream().buffers[DOWNSTREAM] = None;
        }
        let summary = self.summarize(flow, "connection", "a connection went through");
        self.call("proxy_on_downstream_connection_close", &[STREAM, PEER_REMOTE])?;
        self.call("proxy_on_done", &[STREAM])?;
        self.call("proxy_on_log", &[STREAM])?;
        self.close_stream().map(|()| summary)
    }

    fn send_data(
        &mut self,
        callback: &'static str,
        buffer: usize,
        chunk: Vec<u8>,
        is_at_end: bool,
    ) -> Result<Option<u32>, Abort> {
        self.stream().is_at_end = is_at_end;
        let buffered = self.stream().buffers[buffer].get_or_insert_default();
        buffered.extend(chunk);
        let size = buffered.len() as u32;
        self.call(callback, &[STREAM, size, is_at_end.into()])
    }

    fn flow_after(&mut self, callback: &'static str, action: Option<u32>) -> Flow {
        let stream = self.stream();
        match (stream.reply.take(), action) {
            _ if stream.is_closed => Flow::Closed,
            (Some(reply), _) => Flow::Replied(reply),
            (None, None | Some(CONTINUE)) => Flow::Passed,
            (None, Some(_)) => {
                self.state().activity_count += 1;
                Flow::Paused(callback)
            }
        }
    }

    fn summarize(&mut self, flow: Flow, noun: &str, passed: &str) -> String {
        match flow {
            Flow::Passed => passed.to_owned(),
            Flow::Replied(reply) => format!("it answered the {noun} itself, with {}", reply.status),
            Flow::Closed => format!("it closed the {noun}"),
            Flow::Paused(callback) => {
                self.state()
                    .host
                    .log
                    .note_simulated_answer("a client that hangs up during a pause", b"");
                format!("it paused the {noun} in {callback}, so the later callbacks were not tried")
            }
        }
    }

    pub(super) fn open_stream(&mut self) -> Result<(), Abort> {
        self.state().stream = Some(Stream::default());
        self.call("proxy_on_context_create", &[STREAM, ROOT]).map(drop)
    }

    fn close_stream(&mut self) -> Result<(), Abort> {
        self.call("proxy_on_delete", &[STREAM])?;
        self.state().stream = None;
        Ok(())
    }

    fn stream(&mut self) -> &mut Stream {
        self.state().stream.get_or_insert_default()
    }
}

const CONTINUE: u32 = 0;
const STOP_ITERATION: u32 = 1;
/// Envoy treats this action on headers as `CONTINUE`.
const CONTINUE_AND_END_STREAM: u32 = 2;
const STOP_AND_BUFFER: u32 = 1;
const PEER_UNKNOWN: u32 = 0;
const PEER_REMOTE: u32 = 2;
const MAX_DELIVERIES: usize = 100;
