//! A strict control plane. It ignores a request with a stale nonce, sends nothing that the client
//! says it has, and records any nonce or version that it never sent as a protocol error.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{EXTENSIONS, Listener, Peer, Proto};
use crate::{eventually, sha256};

/// The xDS protocol variant: state-of-the-world or delta.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Variant {
    Sotw,
    Delta,
}

/// The fields of a request, in either variant.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DiscoveryRequest {
    pub type_url: String,
    pub version: String,
    pub nonce: String,
    pub names: Vec<String>,
    pub unsubscribed: Vec<String>,
    /// The message of a NACK. Empty in any other request.
    pub error_detail: String,
}

impl Variant {
    pub const BOTH: [Self; 2] = [Self::Sotw, Self::Delta];

    pub fn read(self, request: &Proto) -> DiscoveryRequest {
        let texts = |tag| request.all(tag).iter().map(|name| name.text(&[])).collect();
        let (type_url, nonce, error_detail) =
            if self == Self::Sotw { (4, 5, 6) } else { (2, 6, 7) };
        DiscoveryRequest {
            type_url: request.text(&[type_url]),
            version: if self == Self::Sotw { request.text(&[1]) } else { String::new() },
            nonce: request.text(&[nonce]),
            names: texts(3),
            unsubscribed: if self == Self::Delta { texts(4) } else { Vec::new() },
            error_detail: request.text(&[error_detail, 2]),
        }
    }

    /// Encodes a request as Envoy does, with its fields in order.
    pub fn request(self, node: &str, request: &DiscoveryRequest) -> Proto {
        let DiscoveryRequest { type_url, version, nonce, names, unsubscribed, error_detail } =
            request.clone();
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let node = given(node.into()).map(|id| Proto::of(1, id));
        let error_detail =
            given(error_detail).map(|message| Proto::default().number(1, 13).and(2, message));
        match self {
            Self::Sotw => (Proto::default().each(1, given(version)).each(2, node).each(3, names))
                .and(4, type_url)
                .each(5, given(nonce))
                .each(6, error_detail),
            Self::Delta => (Proto::default().each(1, node).and(2, type_url).each(3, names))
                .each(4, unsubscribed)
                .each(6, given(nonce))
                .each(7, error_detail),
        }
    }

    /// Encodes a response whose nonce is `nonce-` and the version. A resource's first field must be
    /// its name.
    pub fn response(self, type_url: &str, version: &str, resources: &[Proto]) -> Proto {
        let entries = resources.iter().map(|resource| match self {
            Self::Sotw => Proto::any(type_url, resource),
            Self::Delta => (Proto::of(1, version_of(resource))
                .and(2, Proto::any(type_url, resource)))
            .and(3, resource.at(&[1])),
        });
        Proto::of(1, version).each(2, entries).and(4, type_url).and(5, format!("nonce-{version}"))
    }

    pub fn resources(self, response: &Proto) -> Vec<Proto> {
        let path: &[usize] = if self == Self::Sotw { &[2] } else { &[2, 2] };
        response.all(2).iter().map(|entry| entry.at(path)).collect()
    }
}

pub struct ControlPlane {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Each resource with its version, by type and name.
    resources: BTreeMap<String, BTreeMap<String, (Proto, String)>>,
    refuses_streams: bool,
    streams: Vec<Stream>,
    /// The type and the time of each response, by its version.
    sent: BTreeMap<String, (String, Instant)>,
    requests: Vec<(DiscoveryRequest, Instant)>,
    protocol_errors: Vec<String>,
}

struct Stream {
    peer: Arc<Peer>,
    watches: BTreeMap<String, Watch>,
}

#[derive(Default)]
struct Watch {
    names: BTreeSet<String>,
    /// The version of each resource that the client has.
    known: BTreeMap<String, String>,
    nonce: String,
}

impl ControlPlane {
    pub fn start() -> Self {
        let (listener, state) = (Listener::start(), Arc::<Mutex<State>>::default());
        let (port, weak) = (listener.port, Arc::downgrade(&state));
        thread::spawn(move || {
            while weak.strong_count() > 0 {
                if let Some((peer, state)) = listener.accept_within(POLL).zip(weak.upgrade()) {
                    if state.lock().refuses_streams {
                        continue;
                    }
                    let peer = Arc::new(peer);
                    let (own, weak) = (Arc::downgrade(&peer), weak.clone());
                    state.lock().streams.push(Stream { peer, watches: BTreeMap::new() });
                    thread::spawn(move || serve_stream(&own, &weak));
                }
            }
        });
        Self { port, state }
    }

    /// Adds or replaces resources, and pushes them.
    pub fn set(&self, type_url: &str, resources: impl IntoIterator<Item = Proto>) {
        let named = resources.into_iter().map(|resource| {
            let version = version_of(&resource);
            (resource.text(&[1]), (resource, version))
        });
        let mut state = self.state.lock();
        state.resources.entry(type_url.into()).or_default().extend(named);
        (0..state.streams.len()).for_each(|stream| state.push(stream, type_url, false));
    }

    /// Closes every stream, and forgets what its clients have.
    pub fn restart(&self) {
        self.state.lock().streams.clear();
    }

    /// Closes every stream, and from now on each new one at once.
    pub fn refuse_streams(&self) {
        self.state.lock().refuses_streams = true;
        self.restart();
    }

    /// Waits for the ACK or NACK of the latest response of that type. Also returns the time it
    /// took.
    #[track_caller]
    pub fn await_reply(&self, type_url: &str) -> (DiscoveryRequest, Duration) {
        eventually(&format!("an answer about {type_url}"), || {
            let state = self.state.lock();
            assert_eq!(state.protocol_errors, [""; 0]);
            let nonce = &state.streams.last()?.watches.get(type_url)?.nonce;
            let (_, sent_at) = state.sent.get(nonce.strip_prefix("nonce-")?)?;
            let (request, at) =
                state.requests.iter().find(|(request, _)| request.nonce == *nonce)?;
            Some((request.clone(), *at - *sent_at))
        })
    }

    /// How many responses of that type it has sent.
    pub fn pushes(&self, type_url: &str) -> usize {
        self.state.lock().sent.values().filter(|(sent, _)| sent == type_url).count()
    }

    pub fn requests(&self) -> Vec<DiscoveryRequest> {
        self.state.lock().requests.iter().map(|(request, _)| request.clone()).collect()
    }
}

fn serve_stream(peer: &Weak<Peer>, state: &Weak<Mutex<State>>) -> Option<()> {
    loop {
        let own = peer.upgrade()?;
        let Some(request) = own.next_within(POLL) else { continue };
        let (at, state) = (Instant::now(), state.upgrade()?);
        let mut state = state.lock();
        let index = state.streams.iter().position(|stream| Arc::ptr_eq(&stream.peer, &own))?;
        match request {
            Ok(request) => state.on_request(index, &request, at),
            Err(_) => drop(state.streams.remove(index)),
        }
    }
}

impl State {
    fn on_request(&mut self, index: usize, message: &Proto, at: Instant) {
        let stream = &mut self.streams[index];
        let (variant, request) = (stream.peer.variant, stream.peer.variant.read(message));
        let versions = [request.nonce.replace("nonce-", ""), request.version.clone()];
        if versions.iter().any(|version| !version.is_empty() && !self.sent.contains_key(version)) {
            self.protocol_errors.push(format!("never sent: {request:?}"));
        }
        let is_first = !stream.watches.contains_key(&request.type_url);
        let watch = stream.watches.entry(request.type_url.clone()).or_default();
        if variant == Variant::Delta {
            watch.names.retain(|name| !request.unsubscribed.contains(name));
            watch.names.extend(request.names.iter().cloned());
            watch.known.retain(|name, _| !request.names.contains(name));
            watch
                .known
                .extend(message.all(5).iter().map(|entry| (entry.text(&[1]), entry.text(&[2]))));
        } else if is_first || request.nonce == watch.nonce {
            watch.names = request.names.iter().cloned().collect();
        }
        let is_current = is_first && request.type_url == EXTENSIONS && !request.version.is_empty();
        if !is_current {
            self.push(index, &request.type_url, is_first && request.type_url != EXTENSIONS);
        }
        self.requests.push((request, at));
    }

    fn push(&mut self, index: usize, type_url: &str, even_if_nothing: bool) {
        let Stream { peer, watches } = &mut self.streams[index];
        let Some(watch) = watches.get_mut(type_url) else { return };
        let all = self.resources.get(type_url).into_iter().flatten();
        let (mut resources, mut has_changes) = (Vec::new(), even_if_nothing);
        for (name, (resource, version)) in
            all.filter(|(name, _)| type_url != EXTENSIONS || watch.names.contains(*name))
        {
            let has_changed = watch.known.get(name) != Some(version);
            watch.known.extend(has_changed.then(|| (name.clone(), version.clone())));
            has_changes |= has_changed;
            resources
                .extend((has_changed || peer.variant == Variant::Sotw).then(|| resource.clone()));
        }
        if has_changes {
            let version = format!("v{}", self.sent.len() + 1);
            let response = peer.variant.response(type_url, &version, &resources);
            watch.nonce = response.text(&[5]);
            self.sent.insert(version, (type_url.into(), Instant::now()));
            peer.send(response);
        }
    }
}

fn version_of(resource: &Proto) -> String {
    sha256(resource)[..8].to_owned()
}

const POLL: Duration = Duration::from_millis(20);
