//! gRPC streams with a blocking API.

use std::{
    future::poll_fn,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
        mpsc::{Receiver, channel},
    },
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use h2::{RecvStream, SendStream, client::SendRequest};
use http::{HeaderMap, Request, Response};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixStream},
    runtime::{Builder, Runtime},
    sync::mpsc,
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use super::{Proto, Variant};
use crate::certs::Identity;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// One end of a stream. It reads only when asked to, so a test can cause backpressure.
pub struct Peer {
    /// On the server's end, the headers that the client sent.
    pub headers: HeaderMap,
    pub variant: Variant,
    outgoing: mpsc::UnboundedSender<Result<Proto, &'static str>>,
    incoming: Mutex<mpsc::Receiver<Result<Proto, String>>>,
    written: Arc<AtomicUsize>,
    _tasks: JoinSet<Option<()>>,
}

/// A client's connection, which Envoy shares between its streams.
pub struct Connection(SendRequest<Bytes>);

impl Connection {
    /// Connects to `unix:PATH`.
    pub fn open(address: &str) -> Self {
        RUNTIME.block_on(async {
            let socket = UnixStream::connect(address.strip_prefix("unix:").unwrap()).await.unwrap();
            let mut builder = h2::client::Builder::new();
            // As large as Envoy's, so that a stream that is not read leaves room for the others.
            builder.initial_connection_window_size(24 << 20);
            let (client, connection) = builder.handshake(socket).await.unwrap();
            tokio::spawn(connection);
            Self(client)
        })
    }

    pub fn ads(&self, variant: Variant, headers: &[(&str, &str)]) -> Peer {
        let service = "envoy.service.discovery.v3.AggregatedDiscoveryService";
        self.stream(service, "AggregatedResources", variant, headers)
    }

    pub fn ecds(&self, variant: Variant) -> Peer {
        let service = "envoy.service.extension.v3.ExtensionConfigDiscoveryService";
        self.stream(service, "ExtensionConfigs", variant, &[])
    }

    pub fn statistics(&self) -> Peer {
        self.stream("envoy.service.metrics.v3.MetricsService", "Metrics", Variant::Sotw, &[])
    }

    fn stream(&self, service: &str, noun: &str, variant: Variant, more: &[(&str, &str)]) -> Peer {
        let verb = if variant == Variant::Delta { "Delta" } else { "Stream" };
        let request = Request::post(format!("http://larder/{service}/{verb}{noun}"));
        let headers = [("content-type", "application/grpc"), ("te", "trailers")].iter().chain(more);
        let request = headers.fold(request, |request, (name, value)| request.header(*name, *value));
        RUNTIME.block_on(async {
            let mut client = self.0.clone().ready().await.unwrap();
            let (response, out) = client.send_request(request.body(()).unwrap(), false).unwrap();
            Peer::new(HeaderMap::new(), variant, || Some(out), async {
                Some(response.await.ok()?.into_body())
            })
        })
    }
}

impl Peer {
    /// Opens ADS, as Envoy does, on `unix:PATH`.
    pub fn connect(address: &str, variant: Variant, headers: &[(&str, &str)]) -> Self {
        Connection::open(address).ads(variant, headers)
    }

    pub fn send(&self, message: Proto) {
        let _ = self.outgoing.send(Ok(message));
    }

    /// Ends the server's side with a gRPC status.
    pub fn end(&self, code: &'static str) {
        let _ = self.outgoing.send(Err(code));
    }

    /// How many messages flow control has let out.
    pub fn written(&self) -> usize {
        self.written.load(Ordering::SeqCst)
    }

    #[track_caller]
    pub fn next(&self) -> Proto {
        self.next_or_end().unwrap()
    }

    /// The next message. At the end of the stream, the error has the gRPC status and its message,
    /// if any.
    #[track_caller]
    pub fn next_or_end(&self) -> Result<Proto, String> {
        self.next_within(Duration::from_secs(60)).expect("no message came")
    }

    pub(super) fn next_within(&self, timeout: Duration) -> Option<Result<Proto, String>> {
        let mut incoming = self.incoming.lock();
        let next = RUNTIME.block_on(async { tokio::time::timeout(timeout, incoming.recv()).await });
        Some(next.ok()?.unwrap_or(Err(String::new())))
    }

    fn new(
        headers: HeaderMap,
        variant: Variant,
        out: impl FnOnce() -> Option<SendStream<Bytes>> + Send + 'static,
        body: impl Future<Output = Option<RecvStream>> + Send + 'static,
    ) -> Self {
        let ((outgoing, queue), (inbox, incoming)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let (written, mut tasks) = (Arc::<AtomicUsize>::default(), JoinSet::new());
        tasks.spawn(write(out, queue, written.clone()));
        tasks.spawn(async move { read(body.await?, inbox).await });
        Self { headers, variant, outgoing, incoming: Mutex::new(incoming), written, _tasks: tasks }
    }
}

async fn write(
    out: impl FnOnce() -> Option<SendStream<Bytes>>,
    mut queue: mpsc::UnboundedReceiver<Result<Proto, &'static str>>,
    written: Arc<AtomicUsize>,
) -> Option<()> {
    // As real servers do, it sends its headers with its first message.
    let (mut next, mut out) = (queue.recv().await?, out()?);
    loop {
        let message = match next {
            Ok(message) => message.0,
            Err(code) => {
                let status = ("grpc-status".parse().unwrap(), code.parse().unwrap());
                return out.send_trailers(HeaderMap::from_iter([status])).ok();
            }
        };
        let length = u32::try_from(message.len()).unwrap().to_be_bytes();
        let mut frame = Bytes::from([&[0][..], &length, &message].concat());
        while !frame.is_empty() {
            out.reserve_capacity(frame.len());
            let room = poll_fn(|context| out.poll_capacity(context)).await?.ok()?;
            out.send_data(frame.split_to(room.min(frame.len())), false).ok()?;
        }
        written.fetch_add(1, Ordering::SeqCst);
        next = queue.recv().await?;
    }
}

async fn read(mut body: RecvStream, inbox: mpsc::Sender<Result<Proto, String>>) -> Option<()> {
    let mut buffer = BytesMut::new();
    while let Some(chunk) = body.data().await {
        let chunk = chunk.ok()?;
        buffer.extend_from_slice(&chunk);
        while let Some(length) = buffer.get(1..5).map(|mut length| length.get_u32() as usize)
            && buffer.len() >= 5 + length
        {
            inbox.send(Ok(Proto(buffer.split_to(5 + length)[5..].to_vec()))).await.ok()?;
        }
        body.flow_control().release_capacity(chunk.len()).ok()?;
    }
    let trailers = body.trailers().await.ok()??;
    let text = |name| trailers.get(name).map_or("", |value| value.to_str().unwrap());
    inbox.send(Err(format!("{} {}", text("grpc-status"), text("grpc-message")))).await.ok()
}

/// A gRPC server on loopback. Dropping it cuts its connections.
pub struct Listener {
    pub port: u16,
    peers: Mutex<Receiver<Peer>>,
    tls: Arc<Mutex<Option<TlsAcceptor>>>,
    task: JoinHandle<()>,
}

impl Listener {
    pub fn start() -> Self {
        let socket = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, (sender, peers)) = (socket.local_addr().unwrap().port(), channel());
        let tls = Arc::<Mutex<Option<TlsAcceptor>>>::default();
        let current = tls.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = socket.accept().await {
                let (tls, sender) = (current.lock().clone(), sender.clone());
                socket.set_nodelay(true).unwrap();
                connections.spawn(async move {
                    match tls {
                        Some(tls) => serve(tls.accept(socket).await.ok()?, sender).await,
                        None => serve(socket, sender).await,
                    }
                });
            }
        });
        Self { port, peers: Mutex::new(peers), tls, task }
    }

    /// Uses TLS for the connections that come from now on.
    pub fn use_tls(&self, identity: &Identity) {
        *self.tls.lock() = Some(identity.server_config().into());
    }

    #[track_caller]
    pub fn accept(&self) -> Peer {
        self.accept_within(Duration::from_secs(60)).expect("no stream came")
    }

    pub(super) fn accept_within(&self, timeout: Duration) -> Option<Peer> {
        self.peers.lock().recv_timeout(timeout).ok()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    peers: std::sync::mpsc::Sender<Peer>,
) -> Option<()> {
    let mut connection = h2::server::handshake(socket).await.ok()?;
    loop {
        let (request, mut respond) = connection.accept().await?.ok()?;
        let variant =
            if request.uri().path().contains("Delta") { Variant::Delta } else { Variant::Sotw };
        let response = Response::builder().header("content-type", "application/grpc");
        let out = move || respond.send_response(response.body(()).unwrap(), false).ok();
        let (head, body) = request.into_parts();
        peers.send(Peer::new(head.headers, variant, out, async { Some(body) })).ok()?;
    }
}
