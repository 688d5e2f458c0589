//! Encodes the discovery responses that Envoy gets.

use std::sync::Arc;

use bytes::Bytes;
use larder_plugins::Publication;
use prost::{DecodeError, Message};

use super::{
    protocol::{
        NONCE, RESOURCES, TYPE_URL, VERSION, Variant, WRAPPER_NAME, WRAPPER_RESOURCE, WRAPPER_TTL,
        WRAPPER_TYPE,
    },
    version_info,
};
use crate::{
    filter::composite,
    proto::{
        fields::{self, MessageEditor},
        messages::{Any, EXTENSION_CONFIG},
    },
};

/// An ECDS response of the sidecar's own.
///
/// A version that is new to Envoy has a response to itself, so that a NACK is about one plugin.
/// Versions that Envoy already runs share a response.
pub(crate) struct DiscoveryResponse {
    /// Each publication, and whether it is sent with its routing.
    pub(super) publications: Vec<(Arc<Publication>, bool)>,
    pub(super) version_info: String,
    pub(super) nonce: String,
}

impl DiscoveryResponse {
    /// `envelope_of` gives a relayed plugin's envelope by the resource's name.
    pub(crate) fn encode<'a>(
        &self,
        variant: Variant,
        envelope_of: impl Fn(&str) -> Option<&'a Envelope>,
    ) -> Bytes {
        // The version must differ from the control plane's, so that the control plane sends the
        // resource again on a new stream.
        let version = |envelope: Option<&Envelope>, ours: &str| match envelope {
            Some(envelope) => format!("{}/{ours}", envelope.version),
            None => ours.to_owned(),
        };
        let entries = self.publications.iter().map(|(publication, has_routing)| {
            let value = match has_routing {
                true => composite::encode(publication),
                false => publication.filter.bytes.clone(),
            };
            let envelope = envelope_of(&publication.name);
            let any = Any { type_url: EXTENSION_CONFIG.into(), value };
            let wrapper = match (variant, envelope.and_then(|it| it.wrapper.clone())) {
                (_, Some(wrapper)) => wrapper,
                (Variant::Delta, None) => {
                    MessageEditor::default().with(WRAPPER_NAME, &publication.name)
                }
                (Variant::Sotw, None) => return any.encode_to_vec(),
            };
            let wrapper = wrapper.with(VERSION, version(envelope, &version_info::of(publication)));
            wrapper_entry(variant, wrapper.with(WRAPPER_RESOURCE, any.encode_to_vec()).finish())
        });
        let first = self.publications.first().and_then(|(it, _)| envelope_of(&it.name));
        let response = first.map(|envelope| envelope.response.clone()).unwrap_or_default();
        response
            .with(VERSION, version(first, &self.version_info))
            .with_each(RESOURCES, entries)
            .with(TYPE_URL, EXTENSION_CONFIG)
            .with(NONCE, &self.nonce)
            .finish()
            .into()
    }
}

/// The fields that a control plane sent around a resource. The rewritten resource gets them too.
#[derive(Clone, Default)]
pub(crate) struct Envelope {
    /// The response without its resources, version and nonce.
    pub(crate) response: MessageEditor,
    /// The `Resource` wrapper without its resource and version. It may hold a time to live.
    pub(crate) wrapper: Option<MessageEditor>,
    /// The control plane's version of the resource.
    pub(crate) version: String,
}

impl Envelope {
    pub(crate) fn has_ttl(&self) -> bool {
        self.wrapper.as_ref().is_some_and(|wrapper| wrapper.has(WRAPPER_TTL))
    }
}

/// Makes a `Resource` wrapper an entry of a response's resources. State-of-the-world needs an
/// `Any` there.
pub(crate) fn wrapper_entry(variant: Variant, wrapper: Vec<u8>) -> Vec<u8> {
    match variant {
        Variant::Sotw => MessageEditor::default().with(1, WRAPPER_TYPE).with(2, wrapper).finish(),
        Variant::Delta => wrapper,
    }
}

/// Appends version labels to the version of a control plane's response. Every response needs them,
/// because Envoy reports only its last version when it reconnects.
pub(crate) fn append_labels(response: Bytes, labels: &str) -> Result<Bytes, DecodeError> {
    if labels.is_empty() {
        return Ok(response);
    }
    let version = [fields::last(&response, VERSION)?, b"/", labels.as_bytes()].concat();
    Ok(MessageEditor::without(&response, &[VERSION])?.with(VERSION, version).finish().into())
}
