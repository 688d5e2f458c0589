//! Runs one connection through a network filter.

use super::{Answerer, CONTINUE, Ending, Transcript, waking::Wait};
use crate::trial::{abort::Abort, vm::Vm};

pub(crate) struct Connection {
    /// What each side sends, in order. A side does not answer data that the plugin holds back.
    pub(crate) data: Vec<(Side, Vec<u8>)>,
    /// The client breaks the connection off. Otherwise the upstream hangs up, and it follows.
    pub(crate) client_leaves: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Upstream,
}

impl Side {
    fn callback_and_buffer(self) -> (&'static str, usize) {
        match self {
            Self::Client => ("proxy_on_downstream_data", 2),
            Self::Upstream => ("proxy_on_upstream_data", 3),
        }
    }
}

impl Vm {
    /// Without an `answerer`, a pause is not waited for, and the client goes away.
    pub(crate) fn send_connection(
        &mut self,
        connection: &Connection,
        mut answerer: Option<&mut Answerer<'_>>,
    ) -> Result<Transcript, Abort> {
        const ON_NEW: &str = "proxy_on_new_connection";
        let (fuel, mut wait) = (self.used_fuel(), self.begin_wait());
        let id = self.open_stream()?;
        let action = self.ask(ON_NEW, &[])?;
        let mut ending = self.await_resume(ON_NEW, action, &mut wait, &mut answerer)?;
        for turn in connection.data.chunk_by(|a, b| a.0 == b.0) {
            for (index, (side, chunk)) in turn.iter().enumerate() {
                if ending != Ending::Passed {
                    break;
                }
                let (callback, buffer) = side.callback_and_buffer();
                let action = self.send_data(callback, buffer, chunk, false)?;
                // The plugin may be waiting for the rest of a message.
                if action != CONTINUE && index + 1 < turn.len() && !self.stream().is_closed {
                    continue;
                }
                ending = self.await_resume(callback, action, &mut wait, &mut answerer)?;
                self.stream().buffers[buffer].take_if(|_| ending == Ending::Passed);
            }
        }
        if ending == Ending::Passed && !connection.client_leaves {
            self.send_end(Side::Upstream)?;
            self.call("proxy_on_upstream_connection_close", &[id, PEER_UNKNOWN])?;
            self.send_end(Side::Client)?;
        }
        self.call("proxy_on_downstream_connection_close", &[id, PEER_REMOTE])?;
        self.call("proxy_on_done", &[id])?;
        self.call("proxy_on_log", &[id])?;
        self.close_stream(id)?;
        let cost = self.used_fuel() - fuel - wait.timer_fuel;
        Ok(Transcript { ending, forwarded: None, response: None, cost })
    }

    fn send_end(&mut self, side: Side) -> Result<(), Abort> {
        let (callback, buffer) = side.callback_and_buffer();
        self.send_data(callback, buffer, &[], true)?;
        self.stream().buffers[buffer] = None;
        Ok(())
    }

    /// Returns [`Ending::Passed`] once the connection may go on.
    fn await_resume(
        &mut self,
        callback: &'static str,
        action: u32,
        wait: &mut Wait,
        answerer: &mut Option<&mut Answerer<'_>>,
    ) -> Result<Ending, Abort> {
        loop {
            let stream = self.stream();
            let [.., is_resumed] = std::mem::take(&mut stream.resumed);
            if stream.is_closed {
                return Ok(Ending::Closed);
            }
            if action == CONTINUE || is_resumed {
                return Ok(Ending::Passed);
            }
            let Some(answerer) = answerer else {
                self.note_hang_up();
                return Ok(Ending::Waiting(callback));
            };
            if !self.wake(wait, answerer)? {
                return Ok(self.give_up(wait, callback));
            }
        }
    }

    pub(super) fn note_hang_up(&mut self) {
        self.state().host.log.note_simulated_answer("a client that hangs up during a pause", b"");
    }
}

const PEER_UNKNOWN: u32 = 0;
const PEER_REMOTE: u32 = 2;
