//! What the host remembers.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use wasmtime::{Memory, TypedFunc};

use super::{allowance::Allowance, journal::Journal};
use crate::{Abi, Plugin, child::Order};

pub(super) type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) const ROOT: u32 = 1;
pub(super) const STREAM: u32 = 2;

/// What outlives a VM, as it does in a proxy.
pub(super) struct World {
    pub(super) plugin: Plugin,
    pub(super) is_envoy: bool,
    pub(super) journal: Journal,
    /// Each value, with its number for compare-and-swap.
    pub(super) shared_data: HashMap<Vec<u8>, (Vec<u8>, u32)>,
    /// A queue's token is its place here, plus one.
    pub(super) queues: Vec<(Vec<u8>, VecDeque<Vec<u8>>)>,
    pub(super) ready_queues: VecDeque<u32>,
    pub(super) began: Instant,
    /// Timers fire without waiting, and the clocks move on instead.
    pub(super) skipped: Duration,
}

impl World {
    pub(super) fn new(order: &Order) -> Self {
        Self {
            plugin: order.plugin.clone(),
            is_envoy: order.target.is_envoy(),
            journal: Journal::default(),
            shared_data: HashMap::new(),
            queues: Vec::new(),
            ready_queues: VecDeque::new(),
            began: Instant::now(),
            skipped: Duration::ZERO,
        }
    }
}

/// One VM.
pub(super) struct State {
    pub(super) world: World,
    pub(super) abi: Abi,
    pub(super) phase: Phase,
    pub(super) memory: Option<Memory>,
    pub(super) allocator: Option<TypedFunc<u32, u32>>,
    pub(super) allowance: Allowance,
    /// The context that the plugin's calls apply to.
    pub(super) context: u32,
    pub(super) offers_configuration: bool,
    pub(super) tick: Option<Duration>,
    /// Each metric's type and value. Its id is its place here, plus one.
    pub(super) metrics: Vec<(u32, u64)>,
    pub(super) outbound_calls: u32,
    pub(super) stream: Option<Stream>,
}

impl State {
    /// The stream, if the plugin's calls apply to it.
    pub(super) fn current_stream(&mut self) -> Option<&mut Stream> {
        self.stream.as_mut().filter(|_| self.context == STREAM)
    }
}

/// What is running, which decides the host functions that Envoy allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    StartSection,
    EntryPoint,
    Allocator,
    Callback,
}

/// A request or a connection. Maps and buffers stand at their numbers in the ABI.
#[derive(Default)]
pub(super) struct Stream {
    pub(super) maps: [Option<Pairs>; 4],
    /// A map can be used only until the plugin lets it pass, and be read again in the log.
    pub(super) open: [bool; 4],
    pub(super) is_logging: bool,
    pub(super) buffers: [Option<Vec<u8>>; 4],
    pub(super) is_at_end: bool,
    pub(super) properties: HashMap<Vec<u8>, Vec<u8>>,
    pub(super) reply: Option<Reply>,
    pub(super) is_closed: bool,
}

impl Stream {
    pub(super) fn readable(&self, map: usize) -> Option<&Pairs> {
        self.maps.get(map)?.as_ref().filter(|_| self.open[map] || self.is_logging)
    }
}

pub(super) struct Reply {
    pub(super) status: u32,
    pub(super) headers: Pairs,
    pub(super) body: Vec<u8>,
}
