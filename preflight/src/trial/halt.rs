//! Why a run ended early, and whose fault that is.

use std::io;

use rustix::io::Errno;
use wasmtime::{FrameInfo, OutOfMemory, ThrownException, Trap, WasmBacktrace};

use super::{out_of_memory, out_of_time};
use crate::{Kind, Stage, child::Order, report::printable};

pub(super) struct Halt {
    pub(super) stage: Stage,
    pub(super) callback: &'static str,
    pub(super) error: wasmtime::Error,
    pub(super) later_vm: Option<LaterVm>,
}

/// The plugin was set up in its first VM, and then failed to be in another.
pub(super) struct LaterVm {
    /// Counted from 1.
    pub(super) number: usize,
    /// The key of the shared data on which it had lost a compare-and-swap.
    pub(super) lost_key: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    Plugin,
    /// The trial's time, memory or stack ran out.
    Limit,
    /// The trial lacks something.
    Trial,
}

/// What the plugin did that the proxy does not forgive. It completes a sentence about a callback.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Breach(pub(super) String);

/// The plugin paused, and nothing would ever call it again. It completes a sentence, as a breach does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Hang(pub(super) String);

#[derive(Debug, thiserror::Error)]
#[error("over the trial's memory")]
pub(super) struct Overdrawn;

impl Halt {
    pub(super) fn is_hang(&self) -> bool {
        self.error.is::<Hang>()
    }

    pub(super) fn blame(&self) -> Blame {
        match self.error.downcast_ref::<Trap>() {
            Some(Trap::Interrupt | Trap::StackOverflow | Trap::AllocationTooLarge) => Blame::Limit,
            Some(_) => Blame::Plugin,
            None if self.error.is::<Breach>()
                || self.is_hang()
                || self.error.is::<ThrownException>() =>
            {
                Blame::Plugin
            }
            None if is_out_of_memory(&self.error) => Blame::Limit,
            None => Blame::Trial,
        }
    }

    pub(super) fn describe(&self, order: &Order) -> String {
        let event = self.describe_event(order);
        let Some(LaterVm { number, lost_key }) = &self.later_vm else { return event };
        let cause = lost_key.as_ref().map_or_else(String::new, |key| {
            format!(
                " after it lost a compare-and-swap on the shared data {key}, as it can when \
                 workers start together"
            )
        });
        format!("{event} in VM {number}{cause}, though its first VM passed")
    }

    /// A sentence about what a certain failure leads to in the proxy, where that is not plain.
    pub(super) fn consequence(&self, order: &Order) -> &'static str {
        match (&self.later_vm, order.plugin.kind) {
            (Some(_), Some(Kind::Service)) | (None, _) => "",
            _ if !order.target.is_envoy() => "",
            _ => {
                ". Envoy would accept the plugin, and on each worker where this happens requests \
                 would bypass it, under every fail strategy"
            }
        }
    }

    fn describe_event(&self, order: &Order) -> String {
        let (callback, cause) =
            (self.callback, printable(&self.error.root_cause().to_string(), 400));
        match (self.error.downcast_ref::<Trap>(), self.blame()) {
            (Some(Trap::Interrupt), _) => {
                format!("{callback} did not return: {}", out_of_time(order.timeout))
            }
            (Some(Trap::StackOverflow), _) => format!("{callback} overflowed the trial's stack"),
            (_, Blame::Limit) => format!("{callback} was stopped: {}", out_of_memory(order.memory)),
            (_, Blame::Trial) => {
                format!("{callback} needs something that the trial lacks: {cause}")
            }
            (Some(_), _) => format!("{callback} trapped ({})", cause.replace("wasm trap: ", "")),
            _ if self.error.is::<Breach>() || self.is_hang() => format!("{callback} {cause}"),
            _ => format!("{callback} threw an exception that nothing caught"),
        }
    }

    pub(super) fn backtrace(&self) -> Vec<String> {
        let frames = self.error.downcast_ref::<WasmBacktrace>().map(WasmBacktrace::frames);
        let mut names: Vec<_> = frames.unwrap_or_default().iter().map(function_name).collect();
        names.dedup();
        names
    }
}

pub(super) fn is_out_of_memory(error: &wasmtime::Error) -> bool {
    let from_system = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref::<Errno>() == Some(&Errno::NOMEM)
            || cause
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == io::ErrorKind::OutOfMemory)
    };
    error.is::<Overdrawn>() || error.is::<OutOfMemory>() || error.chain().any(from_system)
}

fn function_name(frame: &FrameInfo) -> String {
    let Some(name) = frame.func_name() else {
        return format!("function {} (no name in the module)", frame.func_index());
    };
    printable(&format!("{:#}", rustc_demangle::demangle(&printable(name, 2000))), 200)
}
