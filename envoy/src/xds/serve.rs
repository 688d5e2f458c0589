//! A stream from Envoy that only we answer.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, future::OptionFuture, stream};
use tokio::time::sleep_until;
use tonic::{Status, Streaming};

use super::{
    courier::{Courier, Offer},
    protocol::Variant,
    undecodable,
};
use crate::{
    envoy::{fields, messages::EXTENSION_CONFIG},
    plugins::Plugins,
    words::shortened,
};

pub(super) fn converse(
    variant: Variant,
    requests: Streaming<Bytes>,
    plugins: Arc<Plugins>,
) -> impl Stream<Item = Result<Bytes, Status>> + Send {
    let state =
        (requests, Courier::new(variant, plugins.clone()), plugins.board().subscribe(), plugins);
    stream::try_unfold(state, move |mut state| async move {
        loop {
            let (requests, courier, board, plugins) = &mut state;
            board.mark_unchanged();
            if let Some(update) = courier.news() {
                let response = variant.respond(&update, |_| None);
                return Ok(Some((response.into(), state)));
            }
            tokio::select! {
                request = requests.message() => match request? {
                    Some(request) => hear(variant, &request, courier, plugins)?,
                    None => return Ok(None),
                },
                Ok(()) = board.changed() => {}
                Some(()) = OptionFuture::from(courier.next_wake().map(sleep_until)) => {}
            }
        }
    })
}

fn hear(
    variant: Variant,
    request: &[u8],
    courier: &mut Courier,
    plugins: &Plugins,
) -> Result<(), Status> {
    courier.read_node(request).map_err(undecodable)?;
    // The type may be left out where the service implies it.
    let type_url = fields::last(request, variant.tags().type_url).map_err(undecodable)?;
    if !type_url.is_empty() && type_url != EXTENSION_CONFIG.as_bytes() {
        return Ok(());
    }
    let ask = variant.read(request).map_err(undecodable)?;
    let added = courier.hear(&ask)?.added;
    added.iter().for_each(|name| courier.assign(name, Some(name), Offer::All));
    if let Some(name) = added.iter().find(|name| !plugins.knows(name)) {
        let name = shortened(name);
        tracing::warn!(name, "Envoy asks for a plugin that is not declared, and will wait for it");
    }
    Ok(())
}
