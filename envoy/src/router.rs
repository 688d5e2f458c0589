//! Routes each gRPC stream from Envoy to the local ECDS server, to the relay, or to the reports.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    response::IntoResponse,
    routing::{MethodRouter, post},
};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryFutureExt, stream::BoxStream};
use larder_plugins::{Plugins, Supervisor};
use tonic::{Status, Streaming, server::Grpc};

use crate::{
    delivery::EnvoyDelivery,
    relay::Relay,
    reports::{self, MAX_REPORT_SIZE, Reports},
    xds::{
        grpc::{MAX_MESSAGE_SIZE, RawCodec},
        protocol::Variant,
        server,
    },
};

/// Serves ECDS and ADS over gRPC, each as state-of-the-world and as delta, and takes Envoy's reports.
///
/// `delivery` must be a clone of the one that `plugins` was created with. With a `relay`, ADS
/// streams go on to the control plane. The router needs a server that speaks HTTP/2.
pub fn router(
    plugins: Arc<Plugins>,
    delivery: &EnvoyDelivery,
    relay: Option<Arc<Relay>>,
    supervisor: &Supervisor,
) -> Router {
    let reports = Arc::new(Reports::new(plugins.clone()));
    supervisor.spawn("passes Envoy's reports on", reports.clone().deliver());
    let mut router = report_routes(reports, delivery);
    for variant in [Variant::Sotw, Variant::Delta] {
        for (path, relay) in [(variant.ecds_path(), None), (variant.ads_path(), relay.clone())] {
            let (plugins, snapshot) = (plugins.clone(), delivery.snapshot.clone());
            let serve = move |request| match relay.clone() {
                Some(relay) => {
                    relay.serve(variant, request, plugins.clone(), snapshot.clone()).boxed()
                }
                None => server::serve(variant, request, plugins.clone(), &snapshot).boxed(),
            };
            router = router.route(path, grpc_method(MAX_MESSAGE_SIZE, serve));
        }
    }
    router.fallback(async || {
        Status::unimplemented("larder serves only streams of ECDS and ADS, and takes reports")
            .into_http::<axum::body::Body>()
    })
}

fn report_routes(reports: Arc<Reports>, delivery: &EnvoyDelivery) -> Router {
    let route = |serve: fn(Arc<Reports>, Streaming<Bytes>) -> Responses| {
        let reports = reports.clone();
        grpc_method(MAX_REPORT_SIZE, move |request| serve(reports.clone(), request.into_inner()))
    };
    let router = Router::new()
        .route(reports::ACCESS_LOG_PATH, route(|it, log| empty_reply(it.read_access_log(log))))
        .route(
            reports::STATISTICS_PATH,
            route(|it, flushes| empty_reply(it.read_statistics(flushes))),
        );
    let snapshot = delivery.snapshot.clone();
    let sampling = move |request: Requests| {
        reports.clone().serve_sampling(request.into_inner(), snapshot.subscribe()).boxed()
    };
    router.route(reports::SAMPLING_PATH, grpc_method(MAX_REPORT_SIZE, sampling))
}

/// The one response that ends a stream in which only Envoy sends.
fn empty_reply(reading: impl Future<Output = Result<(), Status>> + Send + 'static) -> Responses {
    reading.map_ok(|()| Bytes::new()).into_stream().boxed()
}

type Requests = tonic::Request<Streaming<Bytes>>;
type Responses = BoxStream<'static, Result<Bytes, Status>>;

fn grpc_method(
    max_message_size: usize,
    serve: impl Fn(Requests) -> Responses + Clone + Send + Sync + 'static,
) -> MethodRouter {
    post(async move |request: Request| {
        let service = tower::service_fn(move |request| {
            std::future::ready(Ok::<_, Status>(tonic::Response::new(serve(request))))
        });
        let mut grpc = Grpc::new(RawCodec).max_decoding_message_size(max_message_size);
        grpc.streaming(service, request).await.into_response()
    })
}
