//! The two variants of xDS, with the fields that we use.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;

use crate::envoy::{
    Resource,
    messages::{Any, EXTENSION_CONFIG},
};

/// The names that a stream wants, each with what it was last sent.
pub(super) type Subscriptions = BTreeMap<String, Option<Arc<Resource>>>;

/// Implemented by a variant's request.
pub(super) trait Protocol: Message + Default + 'static {
    type Response: Message + 'static;

    /// Updates the subscriptions, and gives the nonce that is answered, with the error of a NACK.
    fn read(self, subscriptions: &mut Subscriptions) -> Option<(String, Option<Refusal>)>;

    /// One resource each, so that a NACK is about one plugin.
    fn respond(resource: &Resource, nonce: String) -> Self::Response;
}

#[derive(Message)]
pub(super) struct Refusal {
    #[prost(string, tag = "2")]
    pub(super) message: String,
}

#[derive(Message)]
pub(super) struct WorldRequest {
    #[prost(string, repeated, tag = "3")]
    resource_names: Vec<String>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    response_nonce: String,
    #[prost(message, tag = "6")]
    error_detail: Option<Refusal>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(super) struct WorldResponse {
    #[prost(string, tag = "1")]
    version_info: String,
    #[prost(message, repeated, tag = "2")]
    resources: Vec<Any>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    nonce: String,
}

impl Protocol for WorldRequest {
    type Response = WorldResponse;

    fn read(self, subscriptions: &mut Subscriptions) -> Option<(String, Option<Refusal>)> {
        is_ours(&self.type_url).then(|| {
            let mut before = std::mem::take(subscriptions);
            for name in self.resource_names {
                subscriptions.entry(name).or_insert_with_key(|name| before.remove(name).flatten());
            }
            (self.response_nonce, self.error_detail)
        })
    }

    fn respond(resource: &Resource, nonce: String) -> WorldResponse {
        WorldResponse {
            version_info: resource.version.clone(),
            resources: vec![resource.encoded.clone()],
            type_url: EXTENSION_CONFIG.into(),
            nonce,
        }
    }
}

#[derive(Message)]
pub(super) struct DeltaRequest {
    #[prost(string, tag = "2")]
    type_url: String,
    #[prost(string, repeated, tag = "3")]
    resource_names_subscribe: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    resource_names_unsubscribe: Vec<String>,
    #[prost(string, tag = "6")]
    response_nonce: String,
    #[prost(message, tag = "7")]
    error_detail: Option<Refusal>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(super) struct DeltaResponse {
    #[prost(string, tag = "1")]
    system_version_info: String,
    #[prost(message, repeated, tag = "2")]
    resources: Vec<DeltaResource>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    nonce: String,
}

#[derive(Message)]
#[prost(skip_debug)]
struct DeltaResource {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(message, tag = "2")]
    resource: Option<Any>,
    #[prost(string, tag = "3")]
    name: String,
}

impl Protocol for DeltaRequest {
    type Response = DeltaResponse;

    /// What Envoy says that it has is sent all the same. It ignores the repeat, and ACKs it.
    fn read(self, subscriptions: &mut Subscriptions) -> Option<(String, Option<Refusal>)> {
        is_ours(&self.type_url).then(|| {
            for name in &self.resource_names_unsubscribe {
                subscriptions.remove(name);
            }
            subscriptions
                .extend(self.resource_names_subscribe.into_iter().map(|name| (name, None)));
            (self.response_nonce, self.error_detail)
        })
    }

    fn respond(resource: &Resource, nonce: String) -> DeltaResponse {
        DeltaResponse {
            system_version_info: resource.version.clone(),
            resources: vec![DeltaResource {
                version: resource.version.clone(),
                resource: Some(resource.encoded.clone()),
                name: resource.name.clone(),
            }],
            type_url: EXTENSION_CONFIG.into(),
            nonce,
        }
    }
}

/// The type may be left out where the service implies it.
fn is_ours(type_url: &str) -> bool {
    type_url.is_empty() || type_url == EXTENSION_CONFIG
}
