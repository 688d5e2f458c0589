//! Sends one HTTP request to the running sidecar, or to Envoy's admin interface.

use std::time::Duration;

use anyhow::Context;
use axum::{
    body::{Body, Bytes, to_bytes},
    http::{Method, Request, StatusCode, header::HOST},
};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};

use crate::config::Address;

/// Calls the sidecar's API. The inner error is the JSON problem with which the sidecar answered.
pub(super) async fn call_api<T: DeserializeOwned>(
    address: &Address,
    method: Method,
    target: &str,
) -> anyhow::Result<Result<T, Value>> {
    let answer = async {
        let (status, body) = send(address, method, target).await?;
        anyhow::Ok(if status.is_success() {
            Ok(serde_json::from_slice(&body)?)
        } else {
            Err(serde_json::from_slice(&body)?)
        })
    };
    answer.await.with_context(|| {
        format!("no sidecar answers on {address}; start `larder serve`, or give its --config or --listen")
    })
}

pub(super) async fn send(
    address: &Address,
    method: Method,
    target: &str,
) -> anyhow::Result<(StatusCode, Bytes)> {
    let request =
        Request::builder().method(method).uri(target).header(HOST, "larder").body(Body::empty())?;
    let answer = async {
        match address {
            Address::Tcp(address) => send_on(TcpStream::connect(address).await?, request).await,
            Address::Unix(path) => send_on(UnixStream::connect(path).await?, request).await,
        }
    };
    tokio::time::timeout(REQUEST_TIMEOUT, answer).await?
}

async fn send_on(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> anyhow::Result<(StatusCode, Bytes)> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await?;
    Ok((response.status(), to_bytes(Body::new(response.into_body()), MAX_BODY).await?))
}

/// This allows for a refresh, which may take a minute.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_BODY: usize = 64 << 20;
