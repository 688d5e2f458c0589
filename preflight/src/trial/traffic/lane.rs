//! One direction of an HTTP stream: what has yet to reach the plugin, what Envoy holds back while
//! the plugin pauses, and what has gone on. This follows Envoy's filter manager.

use std::collections::VecDeque;

use super::CONTINUE;
use crate::trial::{
    message::{Message, Pairs},
    state::Stream,
};

/// The callbacks, maps and buffer of one direction.
pub(super) struct Direction {
    pub(super) on_headers: &'static str,
    pub(super) on_body: &'static str,
    pub(super) on_trailers: &'static str,
    pub(super) headers: usize,
    pub(super) trailers: usize,
    pub(super) buffer: usize,
}

pub(super) const DIRECTIONS: [Direction; 2] = [
    Direction {
        on_headers: "proxy_on_request_headers",
        on_body: "proxy_on_request_body",
        on_trailers: "proxy_on_request_trailers",
        headers: 0,
        trailers: 1,
        buffer: 0,
    },
    Direction {
        on_headers: "proxy_on_response_headers",
        on_body: "proxy_on_response_body",
        on_trailers: "proxy_on_response_trailers",
        headers: 2,
        trailers: 3,
        buffer: 1,
    },
];

pub(super) enum Part {
    Headers(Pairs),
    Chunk(Vec<u8>),
    Trailers(Pairs),
}

pub(super) struct Lane {
    pub(super) direction: &'static Direction,
    input: VecDeque<Part>,
    pub(super) has_begun: bool,
    /// The plugin has been given the last part.
    has_ended: bool,
    /// The plugin has paused on the headers, and gets nothing more until it resumes.
    stops_all: bool,
    /// The plugin has resumed after such a pause, and is getting what arrived meanwhile.
    is_catching_up: bool,
    /// Envoy's buffer, once there is one. While `is_buffering`, its end is in the stream's buffer,
    /// where the plugin can change it.
    withheld: Option<Vec<u8>>,
    is_buffering: bool,
    /// What has gone on, from the headers onwards.
    pub(super) output: Option<Message>,
    pub(super) is_complete: bool,
}

impl Lane {
    pub(super) fn new(direction: &'static Direction) -> Self {
        Self {
            direction,
            input: VecDeque::new(),
            has_begun: false,
            has_ended: false,
            stops_all: false,
            is_catching_up: false,
            withheld: None,
            is_buffering: false,
            output: None,
            is_complete: false,
        }
    }

    /// HTTP/1 marks the end of a body with an empty chunk, and HTTP/2 on the last one.
    pub(super) fn begin(&mut self, message: Message, is_http1: bool) {
        let Message { headers, mut chunks, trailers } = message;
        if is_http1 && !chunks.is_empty() && trailers.is_empty() {
            chunks.push(Vec::new());
        }
        self.input.push_back(Part::Headers(headers));
        self.input.extend(chunks.into_iter().map(Part::Chunk));
        self.input.extend((!trailers.is_empty()).then_some(Part::Trailers(trailers)));
        self.has_begun = true;
    }

    /// The next part for the plugin, and whether it is the last.
    pub(super) fn next_part(&mut self) -> Option<(Part, bool)> {
        let part = self.input.pop_front_if(|_| !self.stops_all)?;
        self.has_ended = self.input.is_empty();
        Some((part, self.has_ended))
    }

    pub(super) fn stop_all(&mut self) {
        self.stops_all = true;
    }

    /// Deals with the chunk that the plugin has just seen, as its action says.
    pub(super) fn apply_body_action(&mut self, action: u32, stream: &mut Stream) {
        let was_buffering = std::mem::replace(&mut self.is_buffering, action == STOP_AND_BUFFER);
        let visible = &mut stream.buffers[self.direction.buffer];
        let chunk = visible.take().unwrap_or_default();
        if was_buffering || action <= STOP_AND_WATERMARK {
            append(self.withheld.get_or_insert_default(), chunk);
        } else if self.has_ended {
            // The chunk is dropped, but a later resume must still end the message.
            self.withheld.get_or_insert_default();
        }
        match action {
            CONTINUE => self.go_on(stream),
            STOP_AND_BUFFER => *visible = self.withheld.as_mut().map(std::mem::take),
            _ => {}
        }
    }

    /// Sends on all that was held back.
    pub(super) fn go_on(&mut self, stream: &mut Stream) {
        let Direction { headers, trailers, buffer, .. } = *self.direction;
        let Some(headers) = stream.maps[headers].as_ref().filter(|_| !self.is_complete) else {
            return;
        };
        let sends_headers = self.output.is_none();
        let output = self
            .output
            .get_or_insert_with(|| Message { headers: headers.clone(), ..Message::default() });
        output.chunks.extend(self.withheld.as_mut().map(std::mem::take));
        output.chunks.extend(stream.buffers[buffer].take_if(|_| self.is_buffering));
        let trailers = stream.maps[trailers].as_ref();
        if self.has_ended && (sends_headers || self.withheld.is_some() || trailers.is_some()) {
            output.trailers = trailers.cloned().unwrap_or_default();
            self.is_complete = true;
        }
        if std::mem::take(&mut self.stops_all) {
            self.join_chunks();
            self.is_catching_up = true;
        }
    }

    /// Whether the plugin gets the trailers a second time. Envoy does that, and loses the body, if
    /// the plugin buffers a body that arrived during a pause and then lets its trailers continue.
    pub(super) fn repeats_trailers(&mut self, stream: &mut Stream) -> bool {
        let repeats = std::mem::take(&mut self.is_catching_up) && self.is_buffering;
        if repeats {
            stream.buffers[self.direction.buffer] = Some(Vec::new());
        }
        repeats
    }

    /// The chunks that arrived during a pause reach the plugin as one.
    fn join_chunks(&mut self) {
        let mut body = None;
        while let Some(Part::Chunk(chunk)) =
            self.input.pop_front_if(|part| matches!(part, Part::Chunk(_)))
        {
            append(body.get_or_insert_default(), chunk);
        }
        if let Some(body) = body {
            self.input.push_front(Part::Chunk(body));
        }
    }
}

fn append(buffer: &mut Vec<u8>, chunk: Vec<u8>) {
    if buffer.is_empty() { *buffer = chunk } else { buffer.extend(chunk) }
}

const STOP_AND_BUFFER: u32 = 1;
const STOP_AND_WATERMARK: u32 = 2;
