//! Builds the client that kube's `watcher` uses, with the limits that the watcher lacks.
//!
//! On its own, the watcher waits forever for a list, buffers a response of any size, repeats a
//! watch that has ended with no pause, and does not say when a watch has been accepted.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, Either, Limited, StreamBody};
use kube::{Client, Config, client::Body};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until, timeout},
};

use super::error::ApiError;
use crate::task;

/// Returns a client whose default namespace is `namespace`, or else that of its configuration. It calls
/// `on_watch_accepted` each time that the API server accepts a watch.
pub async fn connect(
    namespace: Option<String>,
    on_watch_accepted: impl Fn() + Clone + Send + 'static,
) -> Result<Client, ApiError> {
    // kube reads files and runs exec plugins without yielding.
    let client = task::blocking(|| Handle::current().block_on(client_from_environment())).await?;
    let namespace = namespace.unwrap_or_else(|| client.default_namespace().trim().to_owned());
    let mut next_watch = Instant::now();
    let service = tower::service_fn(move |request: Request<Body>| {
        let query = request.uri().query().unwrap_or_default();
        let watch_at = query.split('&').any(|pair| pair == "watch=true").then(|| {
            let start = next_watch.max(Instant::now());
            next_watch = start + MIN_WATCH_INTERVAL;
            start
        });
        let (client, on_watch_accepted) = (client.clone(), on_watch_accepted.clone());
        async move {
            let Some(watch_at) = watch_at else {
                let page = read_page(send(&client, request).await?).await?;
                return Ok::<_, ApiError>(Response::new(Either::Left(page)));
            };
            sleep_until(watch_at).await;
            let events = BodyStream::new(send(&client, request).await?);
            on_watch_accepted();
            let mut line_length = 0;
            let events = events.map(move |frame| {
                let frame = frame.map_err(ApiError::from_transport)?;
                check_event_size(&mut line_length, frame.data_ref().map_or(&[], |data| data))?;
                Ok::<_, ApiError>(frame)
            });
            Ok(Response::new(Either::Right(StreamBody::new(events))))
        }
    });
    Ok(Client::new(service, namespace))
}

/// Uses `KUBECONFIG` or `~/.kube/config`, or else the pod's service account.
async fn client_from_environment() -> Result<Client, ApiError> {
    // kube's own errors can quote the kubeconfig or the output of an exec plugin.
    const NO_CONFIG: &str =
        "there is neither a usable kubeconfig nor a mounted service account token";
    const NO_CLIENT: &str = "the kubeconfig's token, certificates, proxy or exec plugin cannot be used; try it with kubectl";
    let mut config = Config::infer().await.map_err(|_| ApiError::Other(NO_CONFIG.into()))?;
    // The caller backs off and retries, so kube must not retry as well.
    config.default_retry = false;
    // kube panics on a token with a line break. The user may correct the token before the retry.
    let client = catch_unwind(AssertUnwindSafe(|| Client::try_from(config).ok()));
    client.ok().flatten().ok_or_else(|| ApiError::Other(NO_CLIENT.into()))
}

/// Returns the body of a successful response. The body of any other response is never read.
async fn send(client: &Client, request: Request<Body>) -> Result<Body, ApiError> {
    let response = with_timeout(client.send(request)).await?.map_err(ApiError::from_transport)?;
    match response.status() {
        status if status.is_success() => Ok(response.into_body()),
        status => Err(ApiError::from_status(status.as_u16())),
    }
}

async fn read_page(body: Body) -> Result<Body, ApiError> {
    match with_timeout(Limited::new(body, MAX_PAGE_BYTES).collect()).await? {
        Ok(page) => Ok(page.to_bytes().into()),
        Err(error) => Err(ApiError::Other(format!("reading the answer: {error}"))),
    }
}

/// Each event is one line. `line_length` counts the bytes that came after the last line break.
fn check_event_size(line_length: &mut usize, received: &[u8]) -> Result<(), ApiError> {
    *line_length = match received.iter().rposition(|byte| *byte == b'\n') {
        Some(line_break) => received.len() - line_break - 1,
        None => *line_length + received.len(),
    };
    if *line_length > MAX_EVENT_BYTES {
        return Err(ApiError::Other("the API server sent an oversized event".into()));
    }
    Ok(())
}

async fn with_timeout<T>(future: impl Future<Output = T>) -> Result<T, ApiError> {
    let timed_out = |_| ApiError::Other("the API server does not answer".into());
    timeout(REQUEST_TIMEOUT, future).await.map_err(timed_out)
}

/// A server that ends every watch at once must not cause a hot loop.
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(500);
const MAX_EVENT_BYTES: usize = 4 << 20;
const MAX_PAGE_BYTES: usize = 64 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
