//! Timers, requests and connections, as Envoy passes them through a plugin.

use super::{
    halt::{Halt, Hang},
    pause,
    sample::Sample,
    state::{Pairs, ROOT, Reply, STREAM, Stream},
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

/// How far a plugin let something through.
enum Flow {
    Passed,
    Paused(&'static str),
    Replied(Reply),
    Closed,
}

impl Vm {
    pub(super) fn tick(&mut self) -> Result<(), Halt> {
        self.drain_queues()?;
        if let Some(period) = self.state().tick {
            self.state().world.skipped += period;
            self.call("proxy_on_tick", &[ROOT])?;
        }
        self.drain_queues()
    }

    fn drain_queues(&mut self) -> Result<(), Halt> {
        // A plugin may feed its own queue for ever.
        for _ in 0..MAX_DELIVERIES {
            let Some(queue) = self.state().world.ready_queues.pop_front() else { break };
            self.call("proxy_on_queue_ready", &[ROOT, queue])?;
        }
        Ok(())
    }

    pub(super) fn request(&mut self, sample: Sample) -> Result<String, Halt> {
        self.open_stream()?;
        let flow = match self.message(&REQUEST, sample.request_headers(), sample.chunks())? {
            Flow::Passed => self.message(&RESPONSE, sample.response_headers(), sample.chunks())?,
            Flow::Replied(reply) => {
                // The reply passes back through the plugin that made it.
                let body = (!reply.body.is_empty()).then(|| (reply.body.clone(), true));
                match self.message(&RESPONSE, reply.headers.clone(), body.into_iter().collect())? {
                    paused @ Flow::Paused(_) => paused,
                    _ => Flow::Replied(reply),
                }
            }
            stopped => stopped,
        };
        if let Flow::Paused(callback) = flow {
            self.expect_waking(callback)?;
        }
        let story = self.conclude(flow, "request", "a request and its response went through");
        self.stream().is_logging = true;
        self.call("proxy_on_log", &[STREAM])?;
        self.stream().is_logging = false;
        self.call("proxy_on_done", &[STREAM])?;
        self.close_stream().map(|()| story)
    }

    /// Fails if the request would stay paused for ever.
    fn expect_waking(&mut self, callback: &'static str) -> Result<(), Halt> {
        let state = self.state();
        if state.can_be_woken() || !pause::is_measured(&state.world.target) {
            return Ok(());
        }
        let advice = if callback.ends_with("_headers") {
            pause::advice(&state.world.target, &state.world.plugin)
        } else {
            "It must continue at the end of the body".to_owned()
        };
        let hang = format!(
            "paused with no outbound call, timer or queue to wake it, so the request hangs. {advice}"
        );
        Err(self.halt(callback, Hang(hang).into()))
    }

    fn message(
        &mut self,
        way: &Direction,
        headers: Pairs,
        chunks: Vec<(Vec<u8>, bool)>,
    ) -> Result<Flow, Halt> {
        let (count, is_at_end) = (headers.len() as u32, chunks.is_empty());
        let stream = self.stream();
        (stream.maps[way.map], stream.open[way.map], stream.is_at_end) =
            (Some(headers), true, is_at_end);
        stream.resumed = [false; 2];
        let awaited = self.state().awaited_answers;
        let action = self.call(way.on_headers, &[STREAM, count, is_at_end.into()])?;
        let awaits_answer = self.state().awaited_answers > awaited;
        let is_resumed = self.take_resumption(way);
        match self.flow(way.on_headers, action) {
            Flow::Passed => {}
            Flow::Paused(_) if action == Some(CONTINUE_AND_END_STREAM) => {}
            // With a body to come, the pause still stops that.
            Flow::Paused(_) if is_resumed && is_at_end => {}
            paused @ Flow::Paused(_) => {
                let world = &mut self.state().world;
                if !awaits_answer {
                    world.conduct.paused_on_headers = Some(way.on_headers);
                }
                let gets_body = pause::delivers_body(&world.target, &world.plugin);
                if !gets_body || is_at_end || action != Some(STOP_ITERATION) {
                    return Ok(paused);
                }
                // The headers go on with the first chunk that does, and stay within reach.
                let flow = self.body(way, chunks)?;
                self.state().world.conduct.did_not_await_answer |=
                    awaits_answer && matches!(flow, Flow::Passed);
                return Ok(flow);
            }
            ended => return Ok(ended),
        }
        self.stream().open[way.map] = false;
        self.body(way, chunks)
    }

    fn body(&mut self, way: &Direction, chunks: Vec<(Vec<u8>, bool)>) -> Result<Flow, Halt> {
        let mut flow = Flow::Passed;
        for (chunk, is_at_end) in chunks {
            let action = self.data(way.on_body, way.buffer, chunk, is_at_end)?;
            let is_resumed = self.take_resumption(way);
            flow = match self.flow(way.on_body, action) {
                Flow::Paused(_) if is_resumed => Flow::Passed,
                flow => flow,
            };
            match flow {
                Flow::Replied(_) | Flow::Closed => break,
                // Only this action keeps the chunk for the next call.
                Flow::Paused(_) if action == Some(STOP_AND_BUFFER) => {}
                _ => self.stream().buffers[way.buffer] = None,
            }
        }
        Ok(flow)
    }

    /// Whether the last callback resumed this direction. Either one puts the request's headers
    /// out of reach.
    fn take_resumption(&mut self, way: &Direction) -> bool {
        let stream = self.stream();
        let resumed = std::mem::take(&mut stream.resumed);
        stream.open[REQUEST.map] &= !resumed.contains(&true);
        resumed[way.buffer]
    }

    pub(super) fn connection(&mut self, sample: Sample) -> Result<String, Halt> {
        const ON_NEW: &str = "proxy_on_new_connection";
        const ON_DOWNSTREAM: &str = "proxy_on_downstream_data";
        const ON_UPSTREAM: &str = "proxy_on_upstream_data";
        const DOWNSTREAM: usize = 2;
        const UPSTREAM: usize = 3;
        self.open_stream()?;
        let action = self.call(ON_NEW, &[STREAM])?;
        let mut flow = self.flow(ON_NEW, action);
        for (callback, buffer) in [(ON_DOWNSTREAM, DOWNSTREAM), (ON_UPSTREAM, UPSTREAM)] {
            if let (Flow::Passed, Some(bytes)) = (&flow, sample.body) {
                let action = self.data(callback, buffer, bytes.into(), false)?;
                flow = self.flow(callback, action);
                self.stream().buffers[buffer].take_if(|_| matches!(flow, Flow::Passed));
            }
        }
        // The upstream hangs up, and the client follows.
        if matches!(flow, Flow::Passed) {
            self.data(ON_UPSTREAM, UPSTREAM, Vec::new(), true)?;
            self.stream().buffers[UPSTREAM] = None;
            self.call("proxy_on_upstream_connection_close", &[STREAM, PEER_UNKNOWN])?;
            self.data(ON_DOWNSTREAM, DOWNSTREAM, Vec::new(), true)?;
            self.stream().buffers[DOWNSTREAM] = None;
        }
        let story = self.conclude(flow, "connection", "a connection went through");
        self.call("proxy_on_downstream_connection_close", &[STREAM, PEER_REMOTE])?;
        self.call("proxy_on_done", &[STREAM])?;
        self.call("proxy_on_log", &[STREAM])?;
        self.close_stream().map(|()| story)
    }

    fn data(
        &mut self,
        callback: &'static str,
        buffer: usize,
        chunk: Vec<u8>,
        is_at_end: bool,
    ) -> Result<Option<u32>, Halt> {
        self.stream().is_at_end = is_at_end;
        let held = self.stream().buffers[buffer].get_or_insert_default();
        held.extend(chunk);
        let size = held.len() as u32;
        self.call(callback, &[STREAM, size, is_at_end.into()])
    }

    fn flow(&mut self, callback: &'static str, action: Option<u32>) -> Flow {
        let stream = self.stream();
        match (stream.reply.take(), action) {
            _ if stream.is_closed => Flow::Closed,
            (Some(reply), _) => Flow::Replied(reply),
            (None, None | Some(CONTINUE)) => Flow::Passed,
            (None, Some(_)) => {
                self.state().reactions += 1;
                Flow::Paused(callback)
            }
        }
    }

    fn conclude(&mut self, flow: Flow, noun: &str, passed: &str) -> String {
        match flow {
            Flow::Passed => passed.to_owned(),
            Flow::Replied(reply) => format!("it answered the {noun} itself, with {}", reply.status),
            Flow::Closed => format!("it closed the {noun}"),
            Flow::Paused(callback) => {
                self.state().world.journal.doubt("a client that hangs up during a pause", b"");
                format!("it paused the {noun} in {callback}, so the later callbacks were not tried")
            }
        }
    }

    pub(super) fn open_stream(&mut self) -> Result<(), Halt> {
        self.state().stream = Some(Stream::default());
        self.call("proxy_on_context_create", &[STREAM, ROOT]).map(drop)
    }

    fn close_stream(&mut self) -> Result<(), Halt> {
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
/// Envoy takes this action on headers for `CONTINUE`.
const CONTINUE_AND_END_STREAM: u32 = 2;
const STOP_AND_BUFFER: u32 = 1;
const PEER_UNKNOWN: u32 = 0;
const PEER_REMOTE: u32 = 2;
const MAX_DELIVERIES: usize = 100;
