//! The two variants of xDS, with the fields that we use.

use std::collections::{BTreeMap, BTreeSet};

use prost::{DecodeError, Message};

use super::courier::Update;
use crate::{
    envoy::{
        fields::{self, Draft},
        messages::EXTENSION_CONFIG,
    },
    plugins::Node,
    words::shortened,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variant {
    World,
    Delta,
}

/// The tags of a request's fields.
pub(super) struct Tags {
    pub(super) node: u32,
    pub(super) type_url: u32,
    pub(super) nonce: u32,
    pub(super) refusal: u32,
}

/// Of both responses.
pub(super) const VERSION: u32 = 1;
pub(super) const RESOURCES: u32 = 2;
pub(super) const TYPE_URL: u32 = 4;
pub(super) const NONCE: u32 = 5;
/// Of a request: all the names, or in delta the new ones.
pub(super) const NAMES: u32 = 3;
pub(super) const DROPPED_NAMES: u32 = 4;
pub(super) const KNOWN_VERSIONS: u32 = 5;
/// Of a `Resource`, which delta always wraps a resource in.
pub(super) const WRAPPED: u32 = 2;
pub(super) const WRAPPED_NAME: u32 = 3;
pub(super) const WRAPPER: &str = "type.googleapis.com/envoy.service.discovery.v3.Resource";

/// A request for ECDS.
#[derive(Default)]
pub(super) struct Ask {
    /// State-of-the-world: the version that Envoy has last accepted, if any.
    version: String,
    /// Delta: the same for each name.
    versions: BTreeMap<String, String>,
    /// Delta: the names that Envoy has, each with its entry in the request.
    pub(super) known: Vec<(String, Vec<u8>)>,
    pub(super) names: BTreeSet<String>,
    /// `None` in state-of-the-world, where all that is not named is dropped.
    pub(super) dropped: Option<BTreeSet<String>>,
    pub(super) nonce: String,
    pub(super) refusal: Option<Refusal>,
}

impl Ask {
    pub(super) fn version_of(&self, name: &str) -> &str {
        self.versions.get(name).unwrap_or(&self.version)
    }

    /// By its first request, the names for which Envoy has a filter from an earlier stream.
    pub(super) fn may_have(&self) -> BTreeSet<String> {
        let all = self.names.iter().filter(|_| !self.version.is_empty());
        all.chain(self.known.iter().map(|(name, _)| name)).cloned().collect()
    }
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

/// A `google.rpc.Status`.
#[derive(Clone, Message)]
pub(super) struct Refusal {
    #[prost(int32, tag = "1")]
    pub(super) code: i32,
    #[prost(string, tag = "2")]
    pub(super) message: String,
}

impl Refusal {
    pub(super) fn new(message: String) -> Self {
        Self { code: tonic::Code::Internal.into(), message }
    }
}

/// What a control plane had around a resource, and what goes around its replacement.
#[derive(Clone, Default)]
pub(super) struct Packing {
    /// The response without its resources, version and nonce.
    pub(super) response: Draft,
    /// The `Resource` without its contents and version, such as a time to live.
    pub(super) wrapper: Option<Draft>,
    pub(super) version: String,
}

impl Packing {
    pub(super) fn has_time_to_live(&self) -> bool {
        self.wrapper.as_ref().is_some_and(|wrapper| wrapper.has(6))
    }
}

impl Variant {
    pub(super) fn tags(self) -> Tags {
        match self {
            Self::World => Tags { node: 2, type_url: 4, nonce: 5, refusal: 6 },
            Self::Delta => Tags { node: 1, type_url: 2, nonce: 6, refusal: 7 },
        }
    }

    pub(super) fn read(self, request: &[u8]) -> Result<Ask, DecodeError> {
        let (tags, text) = (self.tags(), |bytes| String::from_utf8_lossy(bytes).into_owned());
        let dropped = (self == Self::Delta).then(BTreeSet::new);
        let mut ask = Ask { dropped, ..Ask::default() };
        for field in fields::fields(request) {
            let field = field?;
            match (field.tag, &mut ask.dropped) {
                (NAMES, _) => drop(ask.names.insert(text(field.contents))),
                (DROPPED_NAMES, Some(dropped)) => drop(dropped.insert(text(field.contents))),
                (KNOWN_VERSIONS, Some(_)) => {
                    let name = text(fields::last(field.contents, 1)?);
                    ask.versions.insert(name.clone(), text(fields::last(field.contents, 2)?));
                    ask.known.push((name, field.contents.to_vec()));
                }
                (VERSION, None) => ask.version = text(field.contents),
                (tag, _) if tag == tags.nonce => ask.nonce = text(field.contents),
                (tag, _) if tag == tags.refusal => {
                    ask.refusal = Some(Refusal::decode(field.contents)?)
                }
                _ => {}
            }
        }
        Ok(ask)
    }

    pub(super) fn read_node(self, request: &[u8]) -> Result<Node, DecodeError> {
        /// `user_agent_build_version.version`
        const RELEASE: [u32; 2] = [8, 1];
        let node = fields::merged(request, self.tags().node)?;
        let release = fields::merged(&fields::merged(&node, RELEASE[0])?, RELEASE[1])?;
        let SemanticVersion { major, minor, patch } = SemanticVersion::decode(&release[..])?;
        Ok(Node {
            id: shortened(&String::from_utf8_lossy(fields::last(&node, 1)?)),
            release: (major > 0).then_some([major, minor, patch]),
        })
    }

    /// One resource each, so that a NACK is about one plugin.
    pub(super) fn respond(self, update: &Update, packing: Option<&Packing>) -> Vec<u8> {
        let Update { resource, version_info, nonce } = update;
        let Packing { response, wrapper, version } = packing.cloned().unwrap_or_default();
        // It differs from the control plane's, which therefore sends its own again on a new stream.
        let version = match packing {
            Some(_) => format!("{version}/{version_info}"),
            None => version_info.clone(),
        };
        let any = resource.encoded.encode_to_vec();
        let entry = match (self, wrapper) {
            (Self::World, None) => any,
            (variant, wrapper) => {
                let wrapper =
                    wrapper.unwrap_or_else(|| Draft::default().with(WRAPPED_NAME, &resource.name));
                variant.entry(wrapper.with(VERSION, &version).with(WRAPPED, any).finish())
            }
        };
        let response = response.with(VERSION, version).with(RESOURCES, entry);
        response.with(TYPE_URL, EXTENSION_CONFIG).with(NONCE, nonce).finish()
    }

    /// How a `Resource` stands among a response's resources.
    pub(super) fn entry(self, wrapper: Vec<u8>) -> Vec<u8> {
        match self {
            Self::World => Draft::default().with(1, WRAPPER).with(2, wrapper).finish(),
            Self::Delta => wrapper,
        }
    }
}
