//! A loopback HTTP server that can misbehave at the level of bytes.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;

use crate::{certs::Identity, eventually};

/// A server that stops and closes its connections when dropped.
pub struct Server {
    address: SocketAddr,
    scheme: &'static str,
    state: Arc<ServerState>,
    acceptor: Option<JoinHandle<()>>,
}

struct ServerState {
    handler: Box<dyn Fn(&Request) -> Response + Send + Sync>,
    requests: Mutex<Vec<Request>>,
    connections: Mutex<HashMap<usize, TcpStream>>,
    stopped: AtomicBool,
}

impl Server {
    pub fn start(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self::start_with(None, handler)
    }

    pub fn start_with(
        tls: Option<&Identity>,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = crate::ports::listen();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(ServerState {
            handler: Box::new(handler),
            requests: Mutex::default(),
            connections: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        let (config, acceptor_state) = (tls.map(Identity::server_config), state.clone());
        let acceptor = thread::spawn(move || {
            let state = acceptor_state;
            let streams = listener.incoming().flatten().enumerate();
            for (number, stream) in streams.take_while(|_| !state.stopped.load(Ordering::SeqCst)) {
                stream.set_nodelay(true).unwrap();
                state.connections.lock().insert(number, stream.try_clone().unwrap());
                let (config, state) = (config.clone(), state.clone());
                thread::spawn(move || {
                    let tls = config.map(|config| rustls::ServerConnection::new(config).unwrap());
                    // A handler that panics must not leave its client waiting.
                    let _ = catch_unwind(AssertUnwindSafe(|| match tls {
                        Some(tls) => state.serve_connection(rustls::StreamOwned::new(tls, &stream)),
                        None => state.serve_connection(&stream),
                    }));
                    let _ = stream.shutdown(Shutdown::Both);
                    state.connections.lock().remove(&number);
                });
            }
        });
        Self {
            address,
            scheme: if tls.is_some() { "https" } else { "http" },
            state,
            acceptor: Some(acceptor),
        }
    }

    pub fn host(&self) -> String {
        self.address.to_string()
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", self.scheme, self.address)
    }

    pub fn open_connections(&self) -> usize {
        self.state.connections.lock().len()
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.requests.lock())
    }

    /// How many of the requests not yet taken have `part` in their path.
    pub fn count(&self, part: &str) -> usize {
        self.state.requests.lock().iter().filter(|request| request.path.contains(part)).count()
    }

    #[track_caller]
    pub fn await_request(&self, part: &str) {
        eventually(&format!("a request for {part}"), || (self.count(part) > 0).then_some(()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
        self.acceptor.take().map(JoinHandle::join);
        for connection in self.state.connections.lock().values() {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }
}

impl ServerState {
    fn serve_connection(&self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            if stream.fill_buf()?.first().is_none_or(|first| !first.is_ascii_alphabetic()) {
                return stream.get_mut().write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
            }
            let request = Request::read(&mut stream)?;
            self.requests.lock().push(request.clone());
            let is_head = request.method == "HEAD";
            (self.handler)(&request).write(stream.get_mut(), is_head, &self.stopped)?;
        }
    }
}

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The parameters of the query and of a form body.
    pub parameters: Vec<(String, String)>,
    headers: Headers,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        find(&self.parameters, name)
    }

    fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        let ([method, target], headers) = read_head(stream)?;
        let mut form =
            vec![0; find(&headers, "content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut form)?;
        let (path, query) = target.split_once('?').unwrap_or((&target, ""));
        let parameters = [query.as_bytes(), &form]
            .into_iter()
            .flat_map(|text| url::form_urlencoded::parse(text).into_owned());
        Ok(Self { method, path: path.to_owned(), parameters: parameters.collect(), headers })
    }
}

#[derive(Clone)]
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
    pub delivery: Delivery,
}

/// How a response is written to the connection.
#[derive(Clone)]
pub enum Delivery {
    Whole,
    /// Closes the connection without sending anything.
    Nothing,
    /// Promises the whole body, and closes after this much of it.
    CutAfter(usize),
    /// Like `CutAfter`, but with no `Content-Length` that would reveal the cut.
    UnframedCutAfter(usize),
    /// Sends this many bytes, but never the last, and the rest once the gate opens. A HEAD request
    /// gets nothing until then.
    HeldAfter(usize, Gate),
    /// Pieces of this size, with this pause before each.
    Paced(usize, Duration),
    /// The status line and the headers a byte at a time, with this pause before each.
    PacedHead(Duration),
    /// No length, and the body followed by up to 256 MiB of zeros.
    Overlong,
}

/// Holds responses back until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), delivery: Delivery::Whole }
    }

    pub fn redirect(location: &str) -> Self {
        Self::new(307, "").with("location", location)
    }

    /// The body, or the part of it that the request's `Range` asks for.
    pub fn ranged(request: &Request, body: &[u8]) -> Self {
        match request
            .header("range")
            .and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok())
        {
            Some(start) if start >= body.len() => Self::new(416, ""),
            Some(start) => {
                let range = format!("bytes {start}-{}/{}", body.len() - 1, body.len());
                Self::new(206, &body[start..]).with("content-range", &range)
            }
            None => Self::new(200, body),
        }
    }

    /// Sets a header, replacing any of that name.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.retain(|(known, _)| known != name);
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn delivered(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{} {}", self.status, self.text()))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// An error ends the connection.
    fn write(
        &self,
        stream: &mut impl Write,
        is_head: bool,
        stopped: &AtomicBool,
    ) -> io::Result<()> {
        let close = Err(io::ErrorKind::ConnectionAborted.into());
        let mut head = format!("HTTP/1.1 {} \r\n", self.status);
        head.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        match self.delivery {
            Delivery::Nothing => return close,
            Delivery::UnframedCutAfter(_) | Delivery::Overlong => head += "\r\n",
            _ => head += &format!("content-length: {}\r\n\r\n", self.body.len()),
        }
        let mut send = |bytes: &[u8]| stream.write_all(bytes).and_then(|()| stream.flush());
        let await_gate = |gate: &Gate| {
            while !gate.0.load(Ordering::SeqCst) && !stopped.load(Ordering::SeqCst) {
                thread::sleep(Duration::from_millis(2));
            }
        };
        if is_head {
            if let Delivery::HeldAfter(_, gate) = &self.delivery {
                await_gate(gate);
            }
            return send(head.as_bytes());
        }
        match self.delivery {
            Delivery::PacedHead(pause) => head.bytes().try_for_each(|byte| {
                thread::sleep(pause);
                send(&[byte])
            })?,
            _ => send(head.as_bytes())?,
        }
        let split = |at: &usize| self.body.split_at(self.body.len().min(*at));
        match &self.delivery {
            Delivery::CutAfter(at) | Delivery::UnframedCutAfter(at) => send(split(at).0).and(close),
            Delivery::HeldAfter(at, gate) => {
                let last = self.body.len().saturating_sub(1);
                let (first, rest) = split(at.min(&last));
                send(first)?;
                await_gate(gate);
                send(rest)
            }
            Delivery::Paced(size, pause) => self.body.chunks(*size).try_for_each(|piece| {
                thread::sleep(*pause);
                send(piece)
            }),
            Delivery::Overlong => {
                send(&self.body).and((0..4096).try_for_each(|_| send(&[0; 1 << 16]))).and(close)
            }
            _ => send(&self.body),
        }
    }
}

pub type Headers = Vec<(String, String)>;

/// The first two words of a request or a response, and its headers.
pub(crate) fn read_head(stream: &mut impl BufRead) -> io::Result<([String; 2], Headers)> {
    let lines = stream.split(b'\n');
    let mut lines =
        lines.map(|line| line.map(|it| String::from_utf8_lossy(&it).trim_end().to_owned()));
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut words = first.split(' ').map(str::to_owned);
    let words = [(); 2].map(|()| words.next().unwrap_or_default());
    let headers = lines.map_while(|line| {
        let line = line.ok()?;
        let (name, value) = line.split_once(':')?;
        Some((name.to_ascii_lowercase(), value.trim().to_owned()))
    });
    Ok((words, headers.collect()))
}

fn find<'a>(pairs: &'a [(String, String)], name: &str) -> Option<&'a str> {
    pairs.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}
