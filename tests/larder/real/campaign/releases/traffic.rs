//! Sends requests at a steady rate, however Envoy answers, and counts the ones that are harmed.

use std::{
    collections::{BTreeSet, VecDeque},
    io::{BufReader, Write},
    os::unix::net::UnixStream,
    sync::{Arc, mpsc},
    thread::JoinHandle,
};

use larder_testkit::{client, server::Response};

use super::{requests::Request, *};

pub(super) struct Traffic {
    tally: Arc<Mutex<Tally>>,
    stop: mpsc::Sender<()>,
    sender: JoinHandle<()>,
}

#[derive(Default)]
struct Tally {
    address: String,
    idle_connections: Vec<UnixStream>,
    /// When each request began that is waiting for its answer, with its number.
    waiting: BTreeSet<(Instant, u32)>,
    requests: usize,
    answered: usize,
    harmed: usize,
    /// The releases that answered the latest requests for `/healthz`, or `None` for no answer.
    probes: VecDeque<Option<String>>,
}

impl Traffic {
    pub(super) fn start(address: String) -> Self {
        let tally = Arc::new(Mutex::new(Tally { address, ..Tally::default() }));
        let ((stop, stopped), shared) = (mpsc::channel(), tally.clone());
        let sender = thread::spawn(move || {
            let (tally, began) = (&*shared, Instant::now());
            // Each request has a thread, of which `PATIENCE` bounds the number.
            thread::scope(|scope| {
                for (number, request) in (0..).zip(requests::endless()) {
                    let delay =
                        (began + INTERVAL * number).saturating_duration_since(Instant::now());
                    if stopped.recv_timeout(delay) != Err(mpsc::RecvTimeoutError::Timeout) {
                        break;
                    }
                    scope.spawn(move || send(&request, number, tally));
                }
            });
        });
        Self { tally, stop, sender }
    }

    pub(super) fn redirect(&self, address: String) {
        let mut tally = self.tally.lock().unwrap();
        (tally.address, tally.idle_connections) = (address, Vec::new());
    }

    pub(super) fn answered(&self) -> usize {
        self.tally.lock().unwrap().answered
    }

    pub(super) fn is_any_request_stuck(&self) -> bool {
        let oldest = self.tally.lock().unwrap().waiting.first().copied();
        oldest.is_some_and(|(began, _)| began.elapsed() > PATIENCE / 10)
    }

    pub(super) fn await_release(&self, name: &str) {
        self.tally.lock().unwrap().probes.push_front(None);
        let is_served =
            || self.tally.lock().unwrap().probes.iter().all(|it| it.as_deref() == Some(name));
        eventually(name, || is_served().then_some(()));
    }

    /// Returns how many requests were sent, and how many of them were harmed.
    pub(super) fn stop(self) -> (usize, usize) {
        drop(self.stop);
        self.sender.join().unwrap();
        let tally = self.tally.lock().unwrap();
        (tally.requests, tally.harmed)
    }
}

fn send(request: &Request, number: u32, tally: &Mutex<Tally>) {
    let began = (Instant::now(), number);
    tally.lock().unwrap().waiting.insert(began);
    let response = exchange(&request.bytes, tally).ok();
    let mut tally = tally.lock().unwrap();
    tally.waiting.remove(&began);
    tally.requests += 1;
    tally.answered += usize::from(response.is_some());
    tally.harmed += usize::from(!response.as_ref().is_some_and(|it| request.is_answered_by(it)));
    if request.bytes.starts_with(b"GET /healthz") {
        tally.probes.truncate(PROBES - 1);
        let release = response.map(|it| it.header("x-release").unwrap_or_default().to_owned());
        tally.probes.push_front(release);
    }
}

fn exchange(request: &[u8], tally: &Mutex<Tally>) -> std::io::Result<Response> {
    let (address, idle) = {
        let mut tally = tally.lock().unwrap();
        (tally.address.replace("unix:", ""), tally.idle_connections.pop())
    };
    let mut stream = idle.map_or_else(|| UnixStream::connect(address), Ok)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    for (number, piece) in request.chunks(PIECE).enumerate() {
        thread::sleep(INTERVAL * number as u32);
        stream.write_all(piece)?;
    }
    let response = client::read_response(&mut BufReader::new(&stream))?;
    // Envoy may close a connection after a refusal.
    if response.status == 200 {
        tally.lock().unwrap().idle_connections.push(stream);
    }
    Ok(response)
}

/// A longer request arrives in pieces, as it would over a network.
const PIECE: usize = 6000;
const INTERVAL: Duration = Duration::from_millis(5);
/// A client goes away after so long without an answer.
const PATIENCE: Duration = Duration::from_secs(10);
const PROBES: usize = 20;
