//! The state of the simulated proxy: what all VMs share, each VM's own state, and its stream.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use wasmtime::{Memory, TypedFunc};

use super::{
    TrialRequest,
    allocations::Allocations,
    clock::Clock,
    log::TrialLog,
    memory_limiter::MemoryLimiter,
    message::{Message, Pairs},
    shared_data::SharedData,
};
use crate::{
    interface::abi::Abi,
    types::{Plugin, Since, Target},
};

pub(super) const ROOT: u32 = 1;

/// The state that outlives a single VM, as it does in a proxy.
pub(super) struct HostState {
    pub(super) plugin: Plugin,
    pub(super) target: Target,
    pub(super) log: TrialLog,
    pub(super) observations: Observations,
    pub(super) shared_data: SharedData,
    /// Each queue's name and items. A queue's token is its index plus one.
    pub(super) queues: Vec<(Vec<u8>, VecDeque<Vec<u8>>)>,
    pub(super) ready_queues: VecDeque<u32>,
    /// The size of all the queues' items.
    pub(super) queued_bytes: usize,
    pub(super) clock: Clock,
    /// A trial's random numbers protect nothing, so any generator will do.
    pub(super) random: fastrand::Rng,
    /// The attributes that a test gives, by their paths with dots. `None` makes one absent.
    pub(super) properties: HashMap<String, Option<Vec<u8>>>,
}

impl HostState {
    pub(super) fn new(request: &TrialRequest) -> Self {
        Self {
            plugin: request.plugin.clone(),
            target: request.target.clone(),
            log: TrialLog::default(),
            observations: Observations::default(),
            shared_data: SharedData::default(),
            queues: Vec::new(),
            ready_queues: VecDeque::new(),
            queued_bytes: 0,
            clock: Clock::of_processor(),
            random: fastrand::Rng::new(),
            properties: HashMap::new(),
        }
    }

    /// Whether the proxy has an ability that the plugin is using. For a version that was not
    /// measured, this notes a simulated answer and follows the next newer measured Envoy, or else
    /// the newest.
    pub(super) fn proxy_has(&mut self, since: Since) -> bool {
        self.target.has(since).unwrap_or_else(|| {
            self.log.note_simulated_answer(
                &format!("the rules of {}, which was not measured", self.target),
                b"",
            );
            !matches!(since, Since::Never)
        })
    }
}

/// Behaviour of the plugin that is not a failure, but may point to one.
#[derive(Default)]
pub(super) struct Observations {
    /// The callback that paused on headers and sent nothing whose answer it could be waiting for.
    pub(super) paused_on_headers: Option<&'static str>,
    /// The plugin paused on headers for an outbound call, but its body callback let them continue.
    pub(super) did_not_await_answer: bool,
    /// The plugin read its root id, by which some SDKs choose the code to run, and then ignored the
    /// traffic.
    pub(super) ignored_traffic: bool,
    /// The fuel that the traffic and the ticks used, with any work that the plugin does only once.
    pub(super) traffic_fuel: u64,
}

/// The state of one VM.
pub(super) struct VmState {
    pub(super) host: HostState,
    pub(super) abi: Abi,
    pub(super) phase: Phase,
    pub(super) memory: Option<Memory>,
    pub(super) allocator: Option<TypedFunc<u32, u32>>,
    pub(super) memory_limiter: MemoryLimiter,
    /// The context that the plugin's calls apply to.
    pub(super) context: u32,
    /// Whether the plugin's configuration can be read now.
    pub(super) is_configuration_readable: bool,
    pub(super) tick: Option<Duration>,
    /// Each metric's type and value. A metric's id is its index plus one.
    pub(super) metrics: Vec<(u32, u64)>,
    pub(super) outbound_calls: u32,
    /// The HTTP calls that have no answer yet, oldest first.
    pub(super) calls: VecDeque<OutboundCall>,
    /// The answer that `proxy_on_http_call_response` can read now. Its body is one chunk.
    pub(super) call_response: Option<Message>,
    /// How often the plugin has sent something that a trial never answers, such as a gRPC call.
    pub(super) unanswerable: u64,
    /// How often the plugin has looked for shared data or a queue's item, and found none.
    pub(super) shared_misses: u64,
    /// How often the plugin has sent something whose answer may call it back.
    pub(super) awaited_answers: u64,
    /// How often the plugin has called the host or paused, which shows that its own code runs.
    pub(super) activity_count: u64,
    pub(super) has_read_root_id: bool,
    /// The first few headers that the plugin has looked for in a request that lacked them.
    pub(super) missed_headers: BTreeSet<String>,
    pub(super) allocations: Allocations,
    pub(super) stream: Option<Stream>,
    /// The id of the latest stream.
    pub(super) last_context: u32,
    /// Whether the plugin is working for a stream, and not for its start, its timer or a queue.
    pub(super) serves_stream: bool,
    /// The fuel that the VM has used, plus what it has left.
    pub(super) granted_fuel: u64,
}

impl VmState {
    /// Whether Envoy would call the plugin again if no more traffic came.
    pub(super) fn can_be_woken(&self) -> bool {
        self.awaited_answers > 0 || self.tick.is_some() || !self.host.queues.is_empty()
    }

    /// The stream, if the plugin's calls apply to it.
    pub(super) fn current_stream(&mut self) -> Option<&mut Stream> {
        self.stream.as_mut().filter(|stream| self.context == stream.id)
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

/// A request or a connection. Maps and buffers are indexed by their numbers in the ABI.
#[derive(Default)]
pub(super) struct Stream {
    pub(super) id: u32,
    pub(super) maps: [Option<Pairs>; 4],
    /// Whether each map can be used. A map closes when the plugin lets it pass, and can be read
    /// again in `proxy_on_log`.
    pub(super) open: [bool; 4],
    pub(super) is_logging: bool,
    pub(super) buffers: [Option<Vec<u8>>; 4],
    pub(super) is_at_end: bool,
    pub(super) properties: HashMap<Vec<u8>, Vec<u8>>,
    pub(super) reply: Option<LocalReply>,
    pub(super) is_closed: bool,
    /// The plugin has asked, in the current callback, for the request, the response or the client's
    /// data to go on.
    pub(super) resumed: [bool; 3],
}

impl Stream {
    pub(super) fn readable(&self, map: usize) -> Option<&Pairs> {
        const REQUEST_TRAILERS: usize = 1;
        let pairs = self.maps.get(map)?.as_ref();
        pairs.filter(|_| if self.is_logging { map != REQUEST_TRAILERS } else { self.open[map] })
    }
}

pub(super) struct OutboundCall {
    pub(super) token: u32,
    pub(super) cluster: Vec<u8>,
    pub(super) timeout: Duration,
    /// See [`VmState::serves_stream`].
    pub(super) is_for_stream: bool,
    /// Whether the stream is paused when the call is answered.
    pub(super) is_awaited: bool,
}

#[derive(Default)]
pub(super) struct LocalReply {
    pub(super) status: u32,
    pub(super) grpc_status: Option<u32>,
    pub(super) headers: Pairs,
    pub(super) body: Vec<u8>,
}
