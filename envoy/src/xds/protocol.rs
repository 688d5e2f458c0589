//! The two variants of xDS, with their gRPC methods and the tags of their protobuf fields.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Variant {
    /// State-of-the-world: each request lists all names, and one version stands for the stream.
    Sotw,
    /// Requests add and remove names, and each resource has a version of its own.
    Delta,
}

impl Variant {
    pub(crate) fn ecds_path(self) -> &'static str {
        match self {
            Self::Sotw => {
                "/envoy.service.extension.v3.ExtensionConfigDiscoveryService/StreamExtensionConfigs"
            }
            Self::Delta => {
                "/envoy.service.extension.v3.ExtensionConfigDiscoveryService/DeltaExtensionConfigs"
            }
        }
    }

    pub(crate) fn ads_path(self) -> &'static str {
        match self {
            Self::Sotw => {
                "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
            }
            Self::Delta => {
                "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"
            }
        }
    }

    pub(crate) fn request_tags(self) -> RequestTags {
        match self {
            Self::Sotw => RequestTags { node: 2, type_url: 4, nonce: 5, error_detail: 6 },
            Self::Delta => RequestTags { node: 1, type_url: 2, nonce: 6, error_detail: 7 },
        }
    }
}

/// The tags of the request fields that the two variants number differently.
pub(crate) struct RequestTags {
    pub(crate) node: u32,
    pub(crate) type_url: u32,
    pub(crate) nonce: u32,
    pub(crate) error_detail: u32,
}

/// The version's tag in a response, in a `Resource` wrapper and in a state-of-the-world request.
pub(crate) const VERSION: u32 = 1;

// These tags belong to a response of either variant.
pub(crate) const RESOURCES: u32 = 2;
pub(crate) const TYPE_URL: u32 = 4;
pub(crate) const NONCE: u32 = 5;

/// The tag of a request's resource names: all of them, or in delta the ones to add.
pub(crate) const NAMES: u32 = 3;

// These tags belong to a delta request.
pub(crate) const UNSUBSCRIBE: u32 = 4;
pub(crate) const INITIAL_VERSIONS: u32 = 5;

/// The message that wraps each resource in delta, and may wrap one in state-of-the-world.
pub(crate) const WRAPPER_TYPE: &str = "type.googleapis.com/envoy.service.discovery.v3.Resource";
pub(crate) const WRAPPER_RESOURCE: u32 = 2;
pub(crate) const WRAPPER_NAME: u32 = 3;
pub(crate) const WRAPPER_TTL: u32 = 6;
