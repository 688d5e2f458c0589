//! ECDS over gRPC, on its own service or on the aggregated one, which may be relayed.

mod courier;
mod protocol;
mod relay;
mod send_queue;
mod stream;

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream::BoxStream};
use tonic::{
    Status, Streaming,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    server::Grpc,
};

use self::protocol::Variant;
pub(crate) use self::relay::{Conversion, Relay};
use crate::plugins::Plugins;

pub(crate) fn router(plugins: Arc<Plugins>, relay: Option<Arc<Relay>>) -> Router {
    const OWN: &str = "/envoy.service.extension.v3.ExtensionConfigDiscoveryService";
    let routes = [
        (format!("{OWN}/StreamExtensionConfigs"), Variant::World, None),
        (format!("{OWN}/DeltaExtensionConfigs"), Variant::Delta, None),
        (aggregated(Variant::World).into(), Variant::World, relay.clone()),
        (aggregated(Variant::Delta).into(), Variant::Delta, relay),
    ];
    let router = routes.into_iter().fold(Router::new(), |router, (path, variant, relay)| {
        let plugins = plugins.clone();
        router.route(&path, post(move |request| serve(variant, plugins, relay, request)))
    });
    router.fallback(async || {
        Status::unimplemented("larder serves only streams of ECDS and ADS")
            .into_http::<axum::body::Body>()
    })
}

fn aggregated(variant: Variant) -> &'static str {
    match variant {
        Variant::World => {
            "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
        }
        Variant::Delta => {
            "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"
        }
    }
}

type Responses = BoxStream<'static, Result<Bytes, Status>>;

async fn serve(
    variant: Variant,
    plugins: Arc<Plugins>,
    relay: Option<Arc<Relay>>,
    request: Request,
) -> Response {
    let service = tower::service_fn(move |request: tonic::Request<Streaming<Bytes>>| {
        let (plugins, relay) = (plugins.clone(), relay.clone());
        let responses: Responses = match relay {
            Some(relay) => relay.open(variant, request, plugins).boxed(),
            None => stream::converse(variant, request.into_inner(), plugins).boxed(),
        };
        std::future::ready(Ok::<_, Status>(tonic::Response::new(responses)))
    });
    let mut grpc = Grpc::new(Undecoded).max_decoding_message_size(MAX_MESSAGE);
    grpc.streaming(service, request).await.into_response()
}

fn undecodable(error: prost::DecodeError) -> Status {
    Status::internal(error.to_string())
}

/// Leaves messages as their bytes.
struct Undecoded;

impl Codec for Undecoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

const MAX_MESSAGE: usize = 256 << 20;
