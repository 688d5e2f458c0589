//! Routes each gRPC stream from Envoy to the local ECDS server or to the relay.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::Bytes;
use futures_util::StreamExt;
use larder_plugins::Plugins;
use tonic::{Status, Streaming, server::Grpc};

use crate::{
    delivery::EnvoyDelivery,
    relay::Relay,
    xds::{
        SnapshotSender,
        grpc::{MAX_MESSAGE_SIZE, RawCodec},
        protocol::Variant,
        server,
    },
};

/// Serves ECDS and ADS over gRPC, each as state-of-the-world and as delta.
///
/// `delivery` must be a clone of the one that `plugins` was created with. With a `relay`, ADS
/// streams go on to the control plane. The router needs a server that speaks HTTP/2.
pub fn router(
    plugins: Arc<Plugins>,
    delivery: &EnvoyDelivery,
    relay: Option<Arc<Relay>>,
) -> Router {
    let mut router = Router::new();
    for variant in [Variant::Sotw, Variant::Delta] {
        for (path, relay) in [(variant.ecds_path(), None), (variant.ads_path(), relay.clone())] {
            let (plugins, snapshot) = (plugins.clone(), delivery.snapshot.clone());
            let handler = move |request| handle_stream(variant, plugins, snapshot, relay, request);
            router = router.route(path, post(handler));
        }
    }
    router.fallback(async || {
        Status::unimplemented("larder serves only streams of ECDS and ADS")
            .into_http::<axum::body::Body>()
    })
}

async fn handle_stream(
    variant: Variant,
    plugins: Arc<Plugins>,
    snapshot: SnapshotSender,
    relay: Option<Arc<Relay>>,
    request: Request,
) -> Response {
    let service = tower::service_fn(move |request: tonic::Request<Streaming<Bytes>>| {
        let (plugins, snapshot) = (plugins.clone(), snapshot.clone());
        let responses = match relay.clone() {
            Some(relay) => relay.serve(variant, request, plugins, snapshot).boxed(),
            None => server::serve(variant, request.into_inner(), plugins, &snapshot).boxed(),
        };
        std::future::ready(Ok::<_, Status>(tonic::Response::new(responses)))
    });
    let mut grpc = Grpc::new(RawCodec).max_decoding_message_size(MAX_MESSAGE_SIZE);
    grpc.streaming(service, request).await.into_response()
}
