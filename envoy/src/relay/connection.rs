//! Connects to the control plane. Each stream has a connection of its own, which reads the TLS files
//! and the token anew.

use std::{
    fs,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use axum::http::{HeaderValue, Uri, header::AUTHORIZATION, uri::PathAndQuery};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream::BoxStream};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use larder_credentials::Authorities;
use larder_plugins::text::{error_text, printable};
use rustix::net::{Shutdown, shutdown, sockopt};
use rustls::{ClientConfig, RootCertStore, pki_types::ServerName, sign::SingleCertAndKey};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::{JoinSet, spawn_blocking},
    time::timeout,
};
use tonic::{Status, body::Body, client::Grpc, metadata::MetadataMap};

use super::Relay;
use crate::xds::{
    grpc::{MAX_MESSAGE_SIZE, RawCodec},
    protocol::Variant,
};

/// An open gRPC call to the control plane. Dropping it closes the connection.
pub(super) struct UpstreamCall {
    responses: BoxStream<'static, Result<Bytes, Status>>,
    relay: Arc<Relay>,
    _connection: Connection,
}

#[derive(Default)]
struct Connection {
    task: JoinSet<hyper::Result<()>>,
    socket: Option<OwnedFd>,
}

impl Relay {
    /// Opens an ADS stream with Envoy's own headers, such as the `ClusterID` that istiod needs.
    pub(super) async fn call(
        self: Arc<Self>,
        variant: Variant,
        metadata: MetadataMap,
        requests: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<UpstreamCall, Status> {
        let mut connection = Connection::default();
        let connected = timeout(CONNECT_TIMEOUT, self.connect(&mut connection)).await;
        let (mut sender, authorization, origin) = connected
            .unwrap_or_else(|_| Err(anyhow!("no answer within {CONNECT_TIMEOUT:?}")))
            .map_err(|error| {
                let problem = format!("cannot reach the control plane: {}", error_text(&error));
                self.record_failure(Status::unavailable(problem))
            })?;

        let mut headers = metadata.into_headers();
        for encoding in ["grpc-encoding", "grpc-accept-encoding"] {
            headers.remove(encoding);
        }
        if let Some(value) = authorization {
            headers.insert(AUTHORIZATION, value);
        }
        let mut request = tonic::Request::new(requests);
        *request.metadata_mut() = MetadataMap::from_headers(headers);
        let service = tower::service_fn(move |request| sender.send_request(request));
        let mut grpc =
            Grpc::with_origin(service, origin).max_decoding_message_size(MAX_MESSAGE_SIZE);
        let path = PathAndQuery::from_static(variant.ads_path());
        // The response is awaited later. A server sends no headers before its first message, and
        // the sidecar's own responses must not wait for that message.
        let response = async move { grpc.streaming(request, path, RawCodec).await };
        let responses = response.map_ok(tonic::Response::into_inner).try_flatten_stream().boxed();
        self.add_to_stream_count(1);
        Ok(UpstreamCall { responses, relay: self, _connection: connection })
    }

    async fn connect(
        self: &Arc<Self>,
        connection: &mut Connection,
    ) -> anyhow::Result<(SendRequest<Body>, Option<HeaderValue>, Uri)> {
        let (relay, url) = (self.clone(), &self.options.url);
        let read = move || anyhow::Ok((relay.tls_config()?, relay.authorization()?));
        let (tls, authorization) = spawn_blocking(read).await??;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let socket =
            TcpStream::connect((host, url.port_or_known_default().unwrap_or_default())).await?;
        connection.socket = Some(socket.as_fd().try_clone_to_owned()?);
        socket.set_nodelay(true)?;
        // TCP keepalive finds a lost host sooner than the infrequent HTTP/2 pings do.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(30))?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(10))?;
        sockopt::set_tcp_keepcnt(&socket, 3)?;
        let sender = match tls {
            Some(tls) => {
                let name = ServerName::try_from(host.to_owned())?;
                let socket = tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, socket);
                http2_handshake(socket.await.context("TLS failed")?, connection).await?
            }
            None => http2_handshake(socket, connection).await?,
        };
        Ok((sender, authorization, url.as_str().parse()?))
    }

    /// Reads the TLS files, which blocks. Returns `None` for plain HTTP.
    pub(super) fn tls_config(&self) -> anyhow::Result<Option<ClientConfig>> {
        if self.options.url.scheme() == "http" {
            return Ok(None);
        }
        let (files, mut roots) = (self.tls.reload()?, RootCertStore::empty());
        let secret = files.value();
        match secret.and_then(|secret| secret.authorities()).map(Authorities::certificates) {
            Some(own) => roots.add_parsable_certificates(own.map(Into::into)),
            None => roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
        };
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match secret.and_then(|secret| secret.identity()) {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(
                identity.certified_key(),
            ))),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Some(config))
    }

    /// Reads the token file into an `authorization` header, which blocks.
    pub(super) fn authorization(&self) -> anyhow::Result<Option<HeaderValue>> {
        let Some(path) = &self.options.token_file else { return Ok(None) };
        let read = || {
            let text = fs::read_to_string(path)?;
            let token = text.trim_start_matches('\u{feff}').trim();
            let token = token.strip_prefix("Bearer ").unwrap_or(token);
            let value =
                HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| !token.is_empty());
            let mut value = value.context("it must hold one token, on one line")?;
            value.set_sensitive(true);
            anyhow::Ok(Some(value))
        };
        read().with_context(|| format!("tokenFile {}", path.display()))
    }

    fn add_to_stream_count(&self, change: isize) {
        let mut status = self.status.lock();
        status.streams = status.streams.saturating_add_signed(change);
    }

    /// Puts a failure in the status. It is logged only once, since Envoy retries every few seconds.
    fn record_failure(&self, failure: Status) -> Status {
        let causes = std::iter::successors(std::error::Error::source(&failure), |it| it.source());
        let cause = causes.last().map(|cause| format!(" ({cause})")).unwrap_or_default();
        let error = printable(&format!("{:?}: {}{cause}", failure.code(), failure.message()));
        if self.status.lock().error.replace(error.clone()).as_ref() != Some(&error) {
            tracing::warn!(error, "the stream to the control plane has failed");
        }
        failure
    }
}

async fn http2_handshake(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    connection: &mut Connection,
) -> hyper::Result<SendRequest<Body>> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL);
    let (sender, driver) = builder.handshake(TokioIo::new(socket)).await?;
    connection.task.spawn(driver);
    Ok(sender)
}

impl UpstreamCall {
    pub(super) async fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        let message =
            self.responses.try_next().await.map_err(|it| self.relay.record_failure(it))?;
        if message.is_some() && self.relay.status.lock().error.take().is_some() {
            tracing::info!("the control plane answers again");
        }
        Ok(message)
    }
}

impl Drop for UpstreamCall {
    fn drop(&mut self) {
        self.relay.add_to_stream_count(-1);
    }
}

impl Drop for Connection {
    /// Shuts the socket down. Otherwise hyper's tasks would wait for ever to write to a server that
    /// does not read, and the stream's memory would never be freed.
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            let _ = shutdown(socket, Shutdown::Both);
        }
    }
}

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// By default, gRPC servers hang up on pings that are less than five minutes apart.
const PING_INTERVAL: Duration = Duration::from_secs(330);
