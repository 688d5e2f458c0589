//! Decodes Envoy's discovery requests.

use std::{borrow::Cow, collections::BTreeSet};

use larder_plugins::{Node, text::printable};
use prost::{DecodeError, Message};

use super::protocol::{INITIAL_VERSIONS, NAMES, UNSUBSCRIBE, VERSION, Variant};
use crate::proto::fields;

/// An ECDS request of either variant. One request can both change the subscribed names, and ACK
/// or NACK a response.
#[derive(Default)]
pub(crate) struct DiscoveryRequest<'a> {
    /// In state-of-the-world, the last version that Envoy has accepted, if any.
    version_info: Cow<'a, str>,
    /// In delta, the resources that Envoy has from an earlier stream.
    pub(crate) initial_versions: Vec<InitialVersion<'a>>,
    /// All subscribed names, or in delta the ones to add.
    pub(crate) names: Vec<Cow<'a, str>>,
    /// `None` in state-of-the-world, where leaving a name out unsubscribes from it.
    pub(super) unsubscribe: Option<Vec<Cow<'a, str>>>,
    /// The nonce of the response that this request answers.
    pub(crate) nonce: Cow<'a, str>,
    /// Makes the request a NACK.
    pub(crate) error_detail: Option<ErrorDetail>,
}

impl<'a> DiscoveryRequest<'a> {
    pub(crate) fn decode(variant: Variant, message: &'a [u8]) -> Result<Self, DecodeError> {
        let (tags, text) = (variant.request_tags(), String::from_utf8_lossy);
        let unsubscribe = (variant == Variant::Delta).then(Vec::new);
        let mut request = Self { unsubscribe, ..Self::default() };
        for field in fields::iter(message) {
            let field = field?;
            match (field.tag, &mut request.unsubscribe) {
                (NAMES, _) => request.names.push(text(field.contents)),
                (UNSUBSCRIBE, Some(names)) => names.push(text(field.contents)),
                (INITIAL_VERSIONS, Some(_)) => request.initial_versions.push(InitialVersion {
                    name: text(fields::last(field.contents, 1)?),
                    version: text(fields::last(field.contents, 2)?),
                    encoded: field.contents,
                }),
                (VERSION, None) => request.version_info = text(field.contents),
                (tag, _) if tag == tags.nonce => request.nonce = text(field.contents),
                (tag, _) if tag == tags.error_detail => {
                    request.error_detail = Some(ErrorDetail::decode(field.contents)?)
                }
                _ => {}
            }
        }
        Ok(request)
    }

    /// The version strings that Envoy says it has accepted.
    pub(super) fn versions(&self) -> impl Iterator<Item = &str> {
        let initial = self.initial_versions.iter().map(|initial| &initial.version);
        initial.chain([&self.version_info]).map(AsRef::as_ref)
    }

    /// The names for which Envoy may have a filter from an earlier stream. Only a stream's first
    /// request can tell.
    pub(crate) fn names_from_earlier_stream(&self) -> BTreeSet<String> {
        let sotw = self.names.iter().filter(|_| !self.version_info.is_empty());
        let delta = self.initial_versions.iter().map(|initial| &initial.name);
        sotw.chain(delta).map(|name| name.to_string()).collect()
    }
}

/// An entry of a delta request's `initial_resource_versions`.
pub(crate) struct InitialVersion<'a> {
    pub(crate) name: Cow<'a, str>,
    version: Cow<'a, str>,
    /// The entry as Envoy has encoded it, for the relay to forward.
    pub(crate) encoded: &'a [u8],
}

/// The reason for a NACK, which is a `google.rpc.Status`.
#[derive(Clone, Message)]
pub(crate) struct ErrorDetail {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    pub(super) message: String,
}

impl ErrorDetail {
    pub(crate) fn new(message: String) -> Self {
        Self { code: tonic::Code::Internal.into(), message }
    }
}

/// Reads Envoy's node id and release from a request of any type.
pub(super) fn decode_node(variant: Variant, request: &[u8]) -> Result<Node, DecodeError> {
    const USER_AGENT_BUILD_VERSION: u32 = 8;
    let node = fields::merged(request, variant.request_tags().node)?;
    let version_fields = fields::merged(&fields::merged(&node, USER_AGENT_BUILD_VERSION)?, 1)?;
    let SemanticVersion { major, minor, patch } = SemanticVersion::decode(&version_fields[..])?;
    Ok(Node {
        id: printable(&String::from_utf8_lossy(fields::last(&node, 1)?)),
        version: (major > 0).then_some([major, minor, patch]),
    })
}

#[derive(Message)]
struct SemanticVersion {
    #[prost(uint32, tag = "1")]
    major: u32,
    #[prost(uint32, tag = "2")]
    minor: u32,
    #[prost(uint32, tag = "3")]
    patch: u32,
}

#[cfg(test)]
mod tests {
    use larder_testkit::{fuzz, xds::Proto};

    use super::*;

    #[test]
    fn fuzz_a_damaged_request_causes_no_panic_and_no_control_character_in_a_node_id() {
        for variant in [Variant::Sotw, Variant::Delta] {
            let tags = variant.request_tags();
            let node = Proto::of(1, "envoy").and(8, Proto::of(1, Proto::default().number(1, 1)));
            let request = Proto::of(tags.node as usize, node)
                .and(NAMES as usize, "auth")
                .and(tags.nonce as usize, "7")
                .and(tags.error_detail as usize, Proto::of(2, "refused"));
            assert_eq!(DiscoveryRequest::decode(variant, &request.0).unwrap().names, ["auth"]);
            assert_eq!(decode_node(variant, &request.0).unwrap().version, Some([1, 0, 0]));
            for mut case in fuzz::cases(2000) {
                let damaged = case.mutate(&request.0, &["\n", "\x1b"]);
                let names = DiscoveryRequest::decode(variant, &damaged).map(|it| it.names.len());
                assert!(names.unwrap_or(0) <= damaged.len());
                let id = decode_node(variant, &damaged).map(|node| node.id).unwrap_or_default();
                assert!(!id.contains(char::is_control), "{id:?}");
            }
        }
    }
}
