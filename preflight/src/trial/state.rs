//! What the host remembers.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, SystemTime},
};

use wasmtime::{Memory, TypedFunc};

use super::{allowance::Allowance, journal::Journal, shared_data::SharedData};
use crate::{Abi, Plugin, Target, child::Order, cpu_time, envoy_version::Since};

pub(super) type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) const ROOT: u32 = 1;
pub(super) const STREAM: u32 = 2;

/// What outlives a VM, as it does in a proxy.
pub(super) struct World {
    pub(super) plugin: Plugin,
    pub(super) target: Target,
    pub(super) journal: Journal,
    pub(super) conduct: Conduct,
    pub(super) shared_data: SharedData,
    /// A queue's token is its place here, plus one.
    pub(super) queues: Vec<(Vec<u8>, VecDeque<Vec<u8>>)>,
    pub(super) ready_queues: VecDeque<u32>,
    pub(super) began: SystemTime,
    /// Timers fire without waiting, and the clocks move on instead.
    pub(super) skipped: Duration,
}

impl World {
    pub(super) fn new(order: &Order) -> Self {
        Self {
            plugin: order.plugin.clone(),
            target: order.target.clone(),
            journal: Journal::default(),
            conduct: Conduct::default(),
            shared_data: SharedData::default(),
            queues: Vec::new(),
            ready_queues: VecDeque::new(),
            began: SystemTime::now() - cpu_time::of_thread(),
            skipped: Duration::ZERO,
        }
    }

    /// The time since `began`. It stands still while the trial waits for the processor.
    pub(super) fn elapsed(&self) -> Duration {
        cpu_time::of_thread() + self.skipped
    }

    /// Whether the proxy has an ability that the plugin is using. Where no measurement tells, this
    /// notes a doubt and goes by the next newer Envoy that was measured, or else by the newest.
    pub(super) fn proxy_has(&mut self, since: Since) -> bool {
        self.target.has(since).unwrap_or_else(|| {
            self.journal
                .doubt(&format!("the rules of {}, which was not measured", self.target), b"");
            !matches!(since, Since::Never)
        })
    }
}

/// What a plugin did that is no failure, but may be the sign of one.
#[derive(Default)]
pub(super) struct Conduct {
    /// The callback that paused on headers and sent nothing whose answer it could be waiting for.
    pub(super) paused_on_headers: Option<&'static str>,
    /// It paused on headers for an outbound call, and then let them go on with the body.
    pub(super) did_not_await_answer: bool,
    /// It read its root id, by which some SDKs choose the code to run, and then ignored the traffic.
    pub(super) ignored_traffic: bool,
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
    /// How often the plugin has sent something whose answer may call it back.
    pub(super) awaited_answers: u64,
    /// How often the plugin has called the host or paused, which shows that its own code runs.
    pub(super) reactions: u64,
    pub(super) has_read_root_id: bool,
    pub(super) stream: Option<Stream>,
}

impl State {
    /// Whether Envoy would call the plugin again if no more traffic came.
    pub(super) fn can_be_woken(&self) -> bool {
        self.awaited_answers > 0 || self.tick.is_some() || !self.world.queues.is_empty()
    }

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
    /// The plugin has asked, in the current callback, for the request or the response to go on.
    pub(super) resumed: [bool; 2],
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
