//! Sends timer ticks, requests and connections through a plugin, with the callbacks that Envoy
//! makes.

mod connection;
mod http;
mod lane;
mod local_reply;
pub(super) mod pause;
pub(super) mod sample;
mod waking;

use std::mem::take;

pub(super) use self::{
    connection::{Connection, Side},
    http::{Exchange, Meanwhile, Transcript},
    waking::{Answer, Answerer},
};
use super::{
    abort::Abort,
    state::{ROOT, Stream},
    vm::Vm,
};

/// How a request or a connection ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Passed,
    /// The plugin answered with this status.
    Replied(u32),
    Closed,
    ClientLeft,
    /// The plugin paused in this callback, and what was there to wake it did not.
    Stuck(&'static str),
    /// The plugin paused in this callback, and may be waiting for something that it did not get.
    Waiting(&'static str),
}

impl Vm {
    /// Returns the id of the new stream.
    pub(super) fn open_stream(&mut self) -> Result<u32, Abort> {
        let state = self.state();
        state.last_context += 1;
        let id = state.last_context;
        state.stream = Some(Stream { id, ..Stream::default() });
        state.serves_stream = true;
        self.call("proxy_on_context_create", &[id, ROOT]).map(|_| id)
    }

    /// Runs other traffic, which neither sees the open stream nor answers its calls.
    fn set_stream_aside(&mut self, meanwhile: &mut Meanwhile<'_>) -> Result<(), Abort> {
        let state = self.state();
        let (stream, serves_stream) = (state.stream.take(), state.serves_stream);
        let (mut calls, properties) = (take(&mut state.calls), take(&mut state.host.properties));
        meanwhile(self)?;
        let state = self.state();
        calls.append(&mut state.calls);
        (state.stream, state.serves_stream) = (stream, serves_stream);
        (state.calls, state.host.properties) = (calls, properties);
        Ok(())
    }

    fn close_stream(&mut self, id: u32) -> Result<(), Abort> {
        self.call("proxy_on_delete", &[id])?;
        let state = self.state();
        (state.stream, state.serves_stream) = (None, false);
        Ok(())
    }

    /// Appends a chunk to what the plugin has buffered, and shows it the whole.
    fn send_data(
        &mut self,
        callback: &'static str,
        buffer: usize,
        chunk: &[u8],
        is_at_end: bool,
    ) -> Result<u32, Abort> {
        let stream = self.stream();
        stream.is_at_end = is_at_end;
        let buffered = stream.buffers[buffer].get_or_insert_default();
        buffered.extend_from_slice(chunk);
        let size = buffered.len() as u32;
        self.ask(callback, &[size, is_at_end.into()])
    }

    /// Calls a callback of the stream, and returns its action.
    fn ask(&mut self, callback: &'static str, arguments: &[u32]) -> Result<u32, Abort> {
        let arguments = [&[self.stream().id], arguments].concat();
        let action = self.call(callback, &arguments)?.unwrap_or(CONTINUE);
        self.state().activity_count += u64::from(action != CONTINUE);
        Ok(action)
    }

    fn stream(&mut self) -> &mut Stream {
        self.state().stream.get_or_insert_default()
    }
}

const CONTINUE: u32 = 0;
