//! Runs a gRPC stream from Envoy that the sidecar answers alone, with no control plane.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, future::OptionFuture, stream};
use larder_plugins::{Plugins, text::printable};
use tokio::time::sleep_until;
use tonic::{Status, Streaming};

use super::{
    SnapshotSender,
    ecds_stream::{EcdsStream, SendPolicy},
    grpc::undecodable,
    protocol::Variant,
    request::DiscoveryRequest,
};
use crate::{
    proto::{fields, messages::EXTENSION_CONFIG},
    setup::COMPOSITE_HEADER,
};

/// Returns the responses for one stream from Envoy.
pub(crate) fn serve(
    variant: Variant,
    request: tonic::Request<Streaming<Bytes>>,
    plugins: Arc<Plugins>,
    snapshot: &SnapshotSender,
) -> impl Stream<Item = Result<Bytes, Status>> + Send + use<> {
    let mut ecds = EcdsStream::new(variant, plugins.clone(), snapshot.subscribe());
    ecds.takes_routing = request.metadata().contains_key(COMPOSITE_HEADER);
    let state = (request.into_inner(), ecds, snapshot.subscribe(), plugins);
    stream::try_unfold(state, move |mut state| async move {
        loop {
            let (requests, ecds, snapshot, plugins) = &mut state;
            snapshot.mark_unchanged();
            if let Some(response) = ecds.next_response() {
                return Ok(Some((response.encode(variant, |_| None), state)));
            }
            tokio::select! {
                request = requests.message() => match request? {
                    Some(request) => handle_request(variant, &request, ecds, plugins)?,
                    None => return Ok(None),
                },
                Ok(()) = snapshot.changed() => {}
                Some(()) = OptionFuture::from(ecds.next_wake().map(sleep_until)) => {}
            }
        }
    })
}

fn handle_request(
    variant: Variant,
    message: &[u8],
    ecds: &mut EcdsStream,
    plugins: &Plugins,
) -> Result<(), Status> {
    ecds.read_node(message).map_err(undecodable)?;
    // Envoy may leave the type out where the service implies it.
    let type_url = fields::last(message, variant.request_tags().type_url).map_err(undecodable)?;
    if !type_url.is_empty() && type_url != EXTENSION_CONFIG.as_bytes() {
        return Ok(());
    }
    let request = DiscoveryRequest::decode(variant, message).map_err(undecodable)?;
    let added = ecds.on_request(&request)?.added;
    added.iter().for_each(|name| ecds.assign(name, Some(name), SendPolicy::All));
    if let Some(name) = added.iter().find(|name| !plugins.serves(name)) {
        let name = printable(name);
        tracing::warn!(name, "Envoy asks for a plugin that is not declared, and will wait for it");
    }
    Ok(())
}
