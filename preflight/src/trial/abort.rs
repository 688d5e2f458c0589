//! Why a run ended early, and whose fault that is.

use std::io;

use rustix::io::Errno;
use wasmtime::{FrameInfo, ThrownException, Trap, WasmBacktrace};

use super::{TrialRequest, out_of_memory, out_of_time};
use crate::types::{Kind, Stage, printable};

pub(super) struct Abort {
    pub(super) stage: Stage,
    pub(super) callback: &'static str,
    pub(super) error: wasmtime::Error,
    pub(super) later_vm: Option<LaterVm>,
}

/// The plugin was set up in its first VM, but failed in this later one.
pub(super) struct LaterVm {
    /// Counted from 1.
    pub(super) number: usize,
    /// The key of the shared data on which this VM lost a compare-and-swap.
    pub(super) lost_key: Option<String>,
}

/// Whose fault an [`Abort`] is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Plugin,
    /// The trial's time, memory or stack ran out.
    Limit,
    /// The trial does not support something that the plugin needs.
    Trial,
}

/// The plugin did something that makes the proxy fail it. The text follows a callback's name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct AbiViolation(pub(super) String);

/// The plugin paused, and nothing would ever call it again. The text follows a callback's name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Hang(pub(super) String);

#[derive(Debug, thiserror::Error)]
#[error("over the trial's memory")]
pub(super) struct OutOfMemory;

impl Abort {
    pub(super) fn is_hang(&self) -> bool {
        self.error.is::<Hang>()
    }

    pub(super) fn is_out_of_fuel(&self) -> bool {
        self.error.downcast_ref() == Some(&Trap::OutOfFuel)
    }

    pub(super) fn fault(&self) -> Fault {
        match self.error.downcast_ref::<Trap>() {
            Some(Trap::Interrupt | Trap::StackOverflow | Trap::AllocationTooLarge) => Fault::Limit,
            Some(_) => Fault::Plugin,
            None if self.error.is::<AbiViolation>()
                || self.is_hang()
                || self.error.is::<ThrownException>() =>
            {
                Fault::Plugin
            }
            None if is_out_of_memory(&self.error) => Fault::Limit,
            None => Fault::Trial,
        }
    }

    pub(super) fn describe(&self, request: &TrialRequest) -> String {
        let event = self.describe_event(request);
        let Some(LaterVm { number, lost_key }) = &self.later_vm else { return event };
        let cause = lost_key.as_ref().map_or_else(String::new, |key| {
            format!(
                " after it lost a compare-and-swap on the shared data {key}, as it can when \
                 workers start together"
            )
        });
        format!("{event} in VM {number}{cause}, though its first VM passed")
    }

    /// A sentence on what this failure would lead to in the proxy. Empty where that is obvious.
    pub(super) fn consequence(&self, request: &TrialRequest) -> &'static str {
        match (&self.later_vm, request.plugin.kind) {
            (Some(_), Some(Kind::Service)) | (None, _) => "",
            _ if !request.target.is_envoy() => "",
            _ => {
                ". Envoy would accept the plugin, and on each worker where this happens requests \
                 would bypass it, under every fail strategy"
            }
        }
    }

    fn describe_event(&self, request: &TrialRequest) -> String {
        let (callback, cause) =
            (self.callback, printable(&self.error.root_cause().to_string(), 400));
        match (self.error.downcast_ref::<Trap>(), self.fault()) {
            (Some(Trap::Interrupt), _) => {
                format!("{callback} did not return: {}", out_of_time(request.timeout))
            }
            (Some(Trap::OutOfFuel), _) => {
                format!("{callback} did not return within the work that a request may take")
            }
            (Some(Trap::StackOverflow), _) => format!("{callback} overflowed the trial's stack"),
            (_, Fault::Limit) => {
                format!("{callback} was stopped: {}", out_of_memory(request.memory))
            }
            (_, Fault::Trial) => {
                format!("{callback} needs something that the trial lacks: {cause}")
            }
            (Some(_), _) => format!("{callback} trapped ({})", cause.replace("wasm trap: ", "")),
            _ if self.error.is::<AbiViolation>() || self.is_hang() => format!("{callback} {cause}"),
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
    error.is::<OutOfMemory>()
        || error.is::<wasmtime::OutOfMemory>()
        || error.chain().any(from_system)
}

fn function_name(frame: &FrameInfo) -> String {
    let Some(name) = frame.func_name() else {
        return format!("function {} (no name in the module)", frame.func_index());
    };
    printable(&format!("{:#}", rustc_demangle::demangle(&printable(name, 2000))), 200)
}
