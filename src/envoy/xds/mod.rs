//! ECDS over gRPC, on its own service or on the aggregated one.

mod protocol;
mod stream;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use tonic::{Status, Streaming, server::Grpc};
use tonic_prost::ProstCodec;

use self::protocol::{DeltaRequest, Protocol, WorldRequest};
use crate::plugins::Plugins;

pub(crate) fn router(plugins: Arc<Plugins>) -> Router {
    const OWN: &str = "/envoy.service.extension.v3.ExtensionConfigDiscoveryService";
    const AGGREGATED: &str = "/envoy.service.discovery.v3.AggregatedDiscoveryService";
    Router::new()
        .route(&format!("{OWN}/StreamExtensionConfigs"), post(serve::<WorldRequest>))
        .route(&format!("{OWN}/DeltaExtensionConfigs"), post(serve::<DeltaRequest>))
        .route(&format!("{AGGREGATED}/StreamAggregatedResources"), post(serve::<WorldRequest>))
        .route(&format!("{AGGREGATED}/DeltaAggregatedResources"), post(serve::<DeltaRequest>))
        .fallback(async || {
            Status::unimplemented("larder serves only streams of ECDS")
                .into_http::<axum::body::Body>()
        })
        .with_state(plugins)
}

async fn serve<P: Protocol>(State(plugins): State<Arc<Plugins>>, request: Request) -> Response {
    let service = tower::service_fn(move |request: tonic::Request<Streaming<P>>| {
        let responses = stream::converse(request.into_inner(), plugins.clone());
        std::future::ready(Ok::<_, Status>(tonic::Response::new(responses)))
    });
    Grpc::new(ProstCodec::<P::Response, P>::default())
        .streaming(service, request)
        .await
        .into_response()
}
