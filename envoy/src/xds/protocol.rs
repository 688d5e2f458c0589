//! The two variants of xDS, with the fields that we use.

use std::{borrow::Cow, collections::BTreeSet};

use bytes::Bytes;
use prost::{DecodeError, Message};

use super::courier::Update;
use crate::{
    envoy::{
        fields::{self, Draft},
        messages::EXTENSION_CONFIG,
        version_info,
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
pub(super) struct Ask<'a> {
    /// State-of-the-world: the version that Envoy has last accepted, if any.
    version: Cow<'a, str>,
    /// Delta: the same for each name.
    versions: Vec<Cow<'a, str>>,
    /// Delta: the names that Envoy has, each with its entry in the request.
    pub(super) known: Vec<(Cow<'a, str>, &'a [u8])>,
    pub(super) names: Vec<Cow<'a, str>>,
    /// `None` in state-of-the-world, where all that is not named is dropped.
    pub(super) dropped: Option<Vec<Cow<'a, str>>>,
    pub(super) nonce: Cow<'a, str>,
    pub(super) refusal: Option<Refusal>,
}

impl Ask<'_> {
    /// The version strings that Envoy repeats.
    pub(super) fn versions(&self) -> impl Iterator<Item = &str> {
        self.versions.iter().chain([&self.version]).map(AsRef::as_ref)
    }

    /// By its first request, the names for which Envoy has a filter from an earlier stream.
    pub(super) fn may_have(&self) -> BTreeSet<String> {
        let all = self.names.iter().filter(|_| !self.version.is_empty());
        all.chain(self.known.iter().map(|(name, _)| name)).map(|name| name.to_string()).collect()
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

    pub(super) fn read(self, request: &[u8]) -> Result<Ask<'_>, DecodeError> {
        let (tags, text) = (self.tags(), String::from_utf8_lossy);
        let dropped = (self == Self::Delta).then(Vec::new);
        let mut ask = Ask { dropped, ..Ask::default() };
        for field in fields::fields(request) {
            let field = field?;
            match (field.tag, &mut ask.dropped) {
                (NAMES, _) => ask.names.push(text(field.contents)),
                (DROPPED_NAMES, Some(dropped)) => dropped.push(text(field.contents)),
                (KNOWN_VERSIONS, Some(_)) => {
                    ask.versions.push(text(fields::last(field.contents, 2)?));
                    ask.known.push((text(fields::last(field.contents, 1)?), field.contents));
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

    /// `packing_of` gives what a control plane had around the resource of that name.
    pub(super) fn respond<'a>(
        self,
        update: &Update,
        packing_of: impl Fn(&str) -> Option<&'a Packing>,
    ) -> Vec<u8> {
        let Update { resources, version_info, nonce } = update;
        // It differs from the control plane's, which therefore sends its own again on a new stream.
        let version = |packing: Option<&Packing>, ours: &str| match packing {
            Some(packing) => format!("{}/{ours}", packing.version),
            None => ours.to_owned(),
        };
        let entries = resources.iter().map(|resource| {
            let (packing, any) = (packing_of(&resource.name), resource.encoded.encode_to_vec());
            let wrapper = match (self, packing.and_then(|it| it.wrapper.clone())) {
                (_, Some(wrapper)) => wrapper,
                (Self::Delta, None) => Draft::default().with(WRAPPED_NAME, &resource.name),
                (Self::World, None) => return any,
            };
            let version = version(packing, &version_info::of(resource, []));
            self.entry(wrapper.with(VERSION, version).with(WRAPPED, any).finish())
        });
        let first = resources.first().and_then(|resource| packing_of(&resource.name));
        let response = first.map(|packing| packing.response.clone()).unwrap_or_default();
        (response.with(VERSION, version(first, version_info)).with_each(RESOURCES, entries))
            .with(TYPE_URL, EXTENSION_CONFIG)
            .with(NONCE, nonce)
            .finish()
    }

    /// How a `Resource` stands among a response's resources.
    pub(super) fn entry(self, wrapper: Vec<u8>) -> Vec<u8> {
        match self {
            Self::World => Draft::default().with(1, WRAPPER).with(2, wrapper).finish(),
            Self::Delta => wrapper,
        }
    }
}

/// Adds labels to the version of a control plane's response, since Envoy repeats only the last one.
pub(super) fn with_labels(response: Bytes, labels: &str) -> Result<Bytes, DecodeError> {
    if labels.is_empty() {
        return Ok(response);
    }
    let version = [fields::last(&response, VERSION)?, b"/", labels.as_bytes()].concat();
    Ok(Draft::without(&response, &[VERSION])?.with(VERSION, version).finish().into())
}
