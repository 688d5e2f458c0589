//! A strict control plane: it ignores a request with a stale nonce, sends nothing that the client
//! says it has, and notes any nonce or version that it never sent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{EXTENSIONS, Listener, Peer, Proto};
use crate::{eventually, sha256};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Variant {
    World,
    Delta,
}

/// A request, read.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Heard {
    pub type_url: String,
    pub version: String,
    pub nonce: String,
    pub names: Vec<String>,
    pub dropped: Vec<String>,
    pub refusal: String,
}

impl Variant {
    pub const BOTH: [Self; 2] = [Self::World, Self::Delta];

    pub fn read(self, request: &Proto) -> Heard {
        let texts = |tag| request.all(tag).iter().map(|name| name.text(&[])).collect();
        let (type_url, nonce, refusal) = if self == Self::World { (4, 5, 6) } else { (2, 6, 7) };
        Heard {
            type_url: request.text(&[type_url]),
            version: if self == Self::World { request.text(&[1]) } else { String::new() },
            nonce: request.text(&[nonce]),
            names: texts(3),
            dropped: if self == Self::Delta { texts(4) } else { Vec::new() },
            refusal: request.text(&[refusal, 2]),
        }
    }

    /// As Envoy encodes it, with its fields in order.
    pub fn request(self, node: &str, heard: &Heard) -> Proto {
        let Heard { type_url, version, nonce, names, dropped, refusal } = heard.clone();
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let node = given(node.into()).map(|id| Proto::of(1, id));
        let refusal = given(refusal).map(|words| Proto::default().number(1, 13).and(2, words));
        match self {
            Self::World => (Proto::default().each(1, given(version)).each(2, node).each(3, names))
                .and(4, type_url)
                .each(5, given(nonce))
                .each(6, refusal),
            Self::Delta => (Proto::default().each(1, node).and(2, type_url).each(3, names))
                .each(4, dropped)
                .each(6, given(nonce))
                .each(7, refusal),
        }
    }

    /// Its nonce is `nonce-` and its version. Resources begin with their names.
    pub fn response(self, type_url: &str, version: &str, resources: &[Proto]) -> Proto {
        let entries = resources.iter().map(|resource| match self {
            Self::World => Proto::any(type_url, resource),
            Self::Delta => (Proto::of(1, version_of(resource))
                .and(2, Proto::any(type_url, resource)))
            .and(3, resource.at(&[1])),
        });
        Proto::of(1, version).each(2, entries).and(4, type_url).and(5, format!("nonce-{version}"))
    }

    pub fn resources(self, response: &Proto) -> Vec<Proto> {
        let path: &[usize] = if self == Self::World { &[2] } else { &[2, 2] };
        response.all(2).iter().map(|entry| entry.at(path)).collect()
    }
}

pub struct ControlPlane {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Each with its version, by type and name.
    resources: BTreeMap<String, BTreeMap<String, (Proto, String)>>,
    refuses_streams: bool,
    streams: Vec<Stream>,
    /// The type and the time of each response, by its version.
    sent: BTreeMap<String, (String, Instant)>,
    heard: Vec<(Heard, Instant)>,
    faults: Vec<String>,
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
                    thread::spawn(move || converse(&own, &weak));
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

    /// Cuts every stream, and forgets what its clients have.
    pub fn restart(&self) {
        self.state.lock().streams.clear();
    }

    /// Cuts every stream, and each new one at once.
    pub fn refuse_streams(&self) {
        self.state.lock().refuses_streams = true;
        self.restart();
    }

    /// Waits for the answer to the latest response of that type. Also gives the time that it took.
    #[track_caller]
    pub fn answer(&self, type_url: &str) -> (Heard, Duration) {
        eventually(&format!("an answer about {type_url}"), || {
            let state = self.state.lock();
            assert_eq!(state.faults, [""; 0]);
            let nonce = &state.streams.last()?.watches.get(type_url)?.nonce;
            let (_, sent_at) = state.sent.get(nonce.strip_prefix("nonce-")?)?;
            let (heard, at) = state.heard.iter().find(|(heard, _)| heard.nonce == *nonce)?;
            Some((heard.clone(), *at - *sent_at))
        })
    }

    /// How many responses of that type it has sent.
    pub fn pushes(&self, type_url: &str) -> usize {
        self.state.lock().sent.values().filter(|(sent, _)| sent == type_url).count()
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.state.lock().heard.iter().map(|(heard, _)| heard.clone()).collect()
    }
}

fn converse(peer: &Weak<Peer>, state: &Weak<Mutex<State>>) -> Option<()> {
    loop {
        let own = peer.upgrade()?;
        let Some(request) = own.next_within(POLL) else { continue };
        let (at, state) = (Instant::now(), state.upgrade()?);
        let mut state = state.lock();
        let place = state.streams.iter().position(|stream| Arc::ptr_eq(&stream.peer, &own))?;
        match request {
            Ok(request) => state.hear(place, &request, at),
            Err(_) => drop(state.streams.remove(place)),
        }
    }
}

impl State {
    fn hear(&mut self, place: usize, request: &Proto, at: Instant) {
        let stream = &mut self.streams[place];
        let (variant, heard) = (stream.peer.variant, stream.peer.variant.read(request));
        let versions = [heard.nonce.replace("nonce-", ""), heard.version.clone()];
        if versions.iter().any(|version| !version.is_empty() && !self.sent.contains_key(version)) {
            self.faults.push(format!("never sent: {heard:?}"));
        }
        let is_first = !stream.watches.contains_key(&heard.type_url);
        let watch = stream.watches.entry(heard.type_url.clone()).or_default();
        if variant == Variant::Delta {
            watch.names.retain(|name| !heard.dropped.contains(name));
            watch.names.extend(heard.names.iter().cloned());
            watch.known.retain(|name, _| !heard.names.contains(name));
            watch
                .known
                .extend(request.all(5).iter().map(|entry| (entry.text(&[1]), entry.text(&[2]))));
        } else if is_first || heard.nonce == watch.nonce {
            watch.names = heard.names.iter().cloned().collect();
        }
        let is_current = is_first && heard.type_url == EXTENSIONS && !heard.version.is_empty();
        if !is_current {
            self.push(place, &heard.type_url, is_first && heard.type_url != EXTENSIONS);
        }
        self.heard.push((heard, at));
    }

    fn push(&mut self, place: usize, type_url: &str, even_if_nothing: bool) {
        let Stream { peer, watches } = &mut self.streams[place];
        let Some(watch) = watches.get_mut(type_url) else { return };
        let all = self.resources.get(type_url).into_iter().flatten();
        let (mut resources, mut has_news) = (Vec::new(), even_if_nothing);
        for (name, (resource, version)) in
            all.filter(|(name, _)| type_url != EXTENSIONS || watch.names.contains(*name))
        {
            let is_news = watch.known.get(name) != Some(version);
            watch.known.extend(is_news.then(|| (name.clone(), version.clone())));
            has_news |= is_news;
            resources.extend((is_news || peer.variant == Variant::World).then(|| resource.clone()));
        }
        if has_news {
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
