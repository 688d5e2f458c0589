//! Serves the connections of one listener, within limits that depend on who can reach it.

use std::{sync::Arc, time::Duration};

use axum::Router;
use futures_util::FutureExt;
use hyper::{
    Request, StatusCode,
    body::Incoming,
    server::conn::{http1, http2},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::graceful::{GracefulShutdown, Watcher},
    service::TowerToHyperService,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::oneshot,
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig};

use super::{
    Accept,
    connection_limiter::{Activity, ConnectionLimiter},
};

#[derive(Clone)]
pub(crate) enum Protocol {
    /// The API and the probes use HTTP/1.
    Http1,
    /// xDS uses gRPC over HTTP/2.
    Grpc,
    /// A listener that faces a network uses HTTP/1, with TLS if it has a certificate. It takes more
    /// connections, and gives each less memory.
    Remote(Option<Arc<ServerConfig>>),
}

pub(super) async fn accept_all(
    mut listener: impl Accept,
    router: Router,
    protocol: Protocol,
    mut stopped: oneshot::Receiver<()>,
) {
    let limit = match protocol {
        Protocol::Http1 | Protocol::Grpc => MAX_LOCAL_CONNECTIONS,
        Protocol::Remote(_) => remote_connection_limit(),
    };
    let (connections, mut limiter) = (GracefulShutdown::new(), ConnectionLimiter::new(limit));
    let mut maintenance = tokio::time::interval(Duration::from_secs(5));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = maintenance.tick() => {
                limiter.close_idle();
                listener.restore().await;
                continue;
            }
            _ = &mut stopped => break,
        };
        let Ok(stream) =
            accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
        else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        limiter.make_room().await;
        let connection = Connection {
            router: router.clone(),
            protocol: protocol.clone(),
            activity: Activity::new(),
            shutdown: connections.watcher(),
        };
        limiter.spawn(connection.activity.clone(), async move {
            if let Err(error) = connection.serve(stream).await {
                tracing::trace!(%error, "a connection ended early");
            }
        });
    }
    drop(listener);
    connections.shutdown().await;
}

struct Connection {
    router: Router,
    protocol: Protocol,
    activity: Activity,
    shutdown: Watcher,
}

impl Connection {
    /// A client in the middle of its TLS handshake counts as idle, so the limiter bounds that too.
    async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> anyhow::Result<()> {
        let stream = self.activity.track(stream);
        let Protocol::Remote(Some(config)) = &self.protocol else {
            return Box::pin(self.serve_http(stream)).await;
        };
        let acceptor = TlsAcceptor::from(config.clone());
        let handshake =
            acceptor.accept_with(stream, |tls| tls.set_buffer_limit(Some(MAX_REMOTE_BUFFER)));
        let stream = Box::new(Box::pin(handshake).await?);
        Box::pin(self.serve_http(stream)).await
    }

    async fn serve_http(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> anyhow::Result<()> {
        let Self { router, protocol, activity, shutdown } = self;
        let (router, is_grpc) =
            (TowerToHyperService::new(router), matches!(protocol, Protocol::Grpc));
        let service = service_fn(move |request: Request<Incoming>| {
            let activity = activity.clone();
            activity.begin_request();
            router.call(request).inspect(move |result| {
                // An xDS stream may rightly be silent for days, so it never counts as idle.
                if !is_grpc {
                    activity.end_request(
                        result.as_ref().is_ok_and(|it| it.status() == StatusCode::UNAUTHORIZED),
                    )
                }
            })
        });
        let io = TokioIo::new(stream);
        let max_buffer = match protocol {
            Protocol::Http1 => MAX_LOCAL_BUFFER,
            Protocol::Remote(_) => MAX_REMOTE_BUFFER,
            Protocol::Grpc => {
                let mut grpc = http2::Builder::new(TokioExecutor::new());
                grpc.max_concurrent_streams(MAX_STREAMS)
                    .initial_connection_window_size(CONNECTION_WINDOW);
                return Ok(Box::pin(shutdown.watch(grpc.serve_connection(io, service))).await?);
            }
        };
        let mut http = http1::Builder::new();
        http.header_read_timeout(None).max_buf_size(max_buffer);
        Ok(shutdown.watch(http.serve_connection(io, service)).await?)
    }
}

/// Raises the process's limit on open files if it may, and leaves room below that for pulls. Clients
/// must not be able to use up the file descriptors that a release needs.
fn remote_connection_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(WANTED_OPEN_FILES);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
    let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (open_files.min(WANTED_OPEN_FILES) / 4) as usize
}

/// This allows 2,048 connections on each remote listener.
const WANTED_OPEN_FILES: u64 = 8192;
const MAX_LOCAL_CONNECTIONS: usize = 512;
/// How many lookups may wait for a pull that another one started. Together with the refreshes and
/// the 128 lookups that may start a pull, this leaves 64 connections that no slow source can tie
/// up.
pub(in crate::http) const MAX_JOINED_LOOKUPS: u16 = 256;
pub(in crate::http) const MAX_REFRESHES: usize = 64;
/// Envoy opens one HTTP/2 stream for each plugin.
const MAX_STREAMS: u32 = 4096;
/// This is far above one stream's window, so that a stuck stream holds up no other.
const CONNECTION_WINDOW: u32 = 64 << 20;
/// These bound a request's headers, and the bytes that are queued for a slow reader.
const MAX_LOCAL_BUFFER: usize = 64 << 10;
const MAX_REMOTE_BUFFER: usize = 16 << 10;
