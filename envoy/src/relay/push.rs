//! Decodes an ECDS response from the control plane, and encodes what Envoy gets of it at once.

use bytes::Bytes;
use larder_plugins::{RelayedSpec, TrialMode};
use prost::{DecodeError, Message};

use crate::{
    filter::rewrite::{self, Rewrite},
    proto::{
        fields::{self, MessageEditor},
        messages::{Any, EXTENSION_CONFIG, message_name},
    },
    xds::{
        protocol::{
            NONCE, RESOURCES, TYPE_URL, VERSION, Variant, WRAPPER_NAME, WRAPPER_RESOURCE,
            WRAPPER_TYPE,
        },
        response::{Envelope, wrapper_entry},
    },
};

pub(super) struct Push {
    pub(super) version: String,
    pub(super) nonce: String,
    /// An error says why that resource cannot be decoded.
    pub(super) resources: Vec<Result<Resource, String>>,
    original: Bytes,
    without_resources: MessageEditor,
    /// Whether the response has `resource_errors`, which Envoy must get even with no resource.
    has_resource_errors: bool,
}

/// One resource of a push, or the removal of one.
pub(super) struct Resource {
    pub(super) name: String,
    pub(super) kind: ResourceKind,
    pub(super) envelope: Envelope,
    /// In state-of-the-world, the contents of a local filter that has a time to live.
    pub(super) for_heartbeats: Option<Vec<u8>>,
    /// The tag and the contents of the field that is forwarded to Envoy.
    field: (u32, Vec<u8>),
    is_changed: bool,
}

pub(super) enum ResourceKind {
    /// A filter of any type that has no remote code.
    Local,
    /// A Wasm filter with remote code, which becomes a plugin.
    Remote(Box<RelayedSpec>),
    /// A wrapper with no contents, which only renews a resource's time to live.
    Heartbeat,
    Removed,
}

impl Push {
    pub(super) fn decode(
        variant: Variant,
        original: Bytes,
        trial: TrialMode,
    ) -> Result<Self, DecodeError> {
        const REMOVED: u32 = 6;
        const REMOVED_WITH_PARAMETERS: u32 = 8;
        let (resource_tags, errors_tag): (&[u32], _) = match variant {
            Variant::Sotw => (&[RESOURCES], 7),
            Variant::Delta => (&[RESOURCES, REMOVED, REMOVED_WITH_PARAMETERS], 9),
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (version, nonce) =
            (text(fields::last(&original, VERSION)?), text(fields::last(&original, NONCE)?));
        let replaced = [resource_tags, &[VERSION, TYPE_URL, NONCE, errors_tag]].concat();
        let response = MessageEditor::without(&original, &replaced)?;
        let (mut resources, mut has_resource_errors) = (Vec::new(), false);
        for field in fields::iter(&original) {
            let field = field?;
            has_resource_errors |= field.tag == errors_tag;
            if !resource_tags.contains(&field.tag) {
                continue;
            }
            let mut resource = Resource {
                name: String::new(),
                kind: ResourceKind::Removed,
                envelope: Envelope {
                    response: response.clone(),
                    wrapper: None,
                    version: version.clone(),
                },
                for_heartbeats: None,
                field: (field.tag, field.contents.to_vec()),
                is_changed: false,
            };
            resources.push(match field.tag {
                RESOURCES => resource.decode(variant, trial).map(|()| resource),
                REMOVED => Ok(Resource { name: text(field.contents), ..resource }),
                _ => Ok(Resource { name: text(fields::last(field.contents, 1)?), ..resource }),
            });
        }
        Ok(Self {
            version,
            nonce,
            resources,
            without_resources: MessageEditor::without(&original, resource_tags)?,
            original,
            has_resource_errors,
        })
    }

    /// Encodes the push with only these of its `total` resources. Returns `None` if that leaves
    /// nothing for Envoy.
    pub(super) fn encode_with(self, forwarded: Vec<Resource>, total: usize) -> Option<Bytes> {
        if forwarded.len() == total && forwarded.iter().all(|resource| !resource.is_changed) {
            return Some(self.original);
        }
        (self.has_resource_errors || !forwarded.is_empty()).then(|| {
            let add = |editor: MessageEditor, resource: Resource| {
                editor.with(resource.field.0, resource.field.1)
            };
            forwarded.into_iter().fold(self.without_resources, add).finish().into()
        })
    }
}

impl Resource {
    /// Turns a heartbeat into the full resource, which also renews it. Envoy accepts a heartbeat
    /// only under the version that it has for the whole stream, and that may be the sidecar's.
    pub(super) fn fill_heartbeat(&mut self, variant: Variant, contents: &[u8]) {
        let wrapper = self.envelope.wrapper.clone().unwrap_or_default();
        let wrapper =
            wrapper.with(VERSION, &self.envelope.version).with(WRAPPER_RESOURCE, contents);
        (self.field.1, self.is_changed) = (wrapper_entry(variant, wrapper.finish()), true);
    }

    fn decode(&mut self, variant: Variant, trial: TrialMode) -> Result<(), String> {
        let undecodable = |error: DecodeError| error.to_string();
        let entry = &self.field.1;
        let wrapper = match variant {
            Variant::Delta => Some(entry.clone()),
            Variant::Sotw => {
                let any = Any::decode(&entry[..]).map_err(undecodable)?;
                (message_name(&any.type_url) == message_name(WRAPPER_TYPE))
                    .then(|| any.value.into())
            }
        };
        let mut any = entry.clone();
        if let Some(wrapper) = &wrapper {
            let text =
                |tag| fields::last(wrapper, tag).map(|it| String::from_utf8_lossy(it).into_owned());
            self.name = text(WRAPPER_NAME).map_err(undecodable)?;
            if variant == Variant::Delta {
                self.envelope.version = text(VERSION).map_err(undecodable)?;
            }
            let other_fields = MessageEditor::without(wrapper, &[VERSION, WRAPPER_RESOURCE]);
            self.envelope.wrapper = Some(other_fields.map_err(undecodable)?);
            any = fields::merged(wrapper, WRAPPER_RESOURCE).map_err(undecodable)?;
            if any.is_empty() {
                self.kind = ResourceKind::Heartbeat;
                return Ok(());
            }
        }
        let mut any = Any::decode(&any[..]).map_err(undecodable)?;
        if message_name(&any.type_url) != message_name(EXTENSION_CONFIG) {
            return Err("a resource is no TypedExtensionConfig".into());
        }
        let rewrite;
        (self.name, rewrite) = rewrite::read(&any.value, trial)?;
        self.kind = ResourceKind::Local;
        match rewrite {
            Rewrite::Unchanged => {}
            Rewrite::Remote(spec) => {
                (self.kind, self.field.1) = (ResourceKind::Remote(spec), Vec::new());
                return Ok(());
            }
            Rewrite::WithoutIstioVariables(resource) => {
                any.value = resource.into();
                self.is_changed = true;
                self.field.1 = match wrapper {
                    None => any.encode_to_vec(),
                    Some(wrapper) => {
                        let wrapper = MessageEditor::without(&wrapper, &[WRAPPER_RESOURCE])
                            .map_err(undecodable)?;
                        let wrapper = wrapper.with(WRAPPER_RESOURCE, any.encode_to_vec());
                        wrapper_entry(variant, wrapper.finish())
                    }
                };
            }
        }
        if variant == Variant::Sotw && self.envelope.has_ttl() {
            self.for_heartbeats = Some(any.encode_to_vec());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use larder_testkit::{
        fuzz,
        xds::{
            self, EXTENSIONS,
            resources::{Wasm, rbac},
        },
    };

    use super::*;

    #[test]
    fn fuzz_a_damaged_push_causes_no_panic_and_what_is_forwarded_decodes_alike() {
        let filters = [Wasm::new("auth", "oci://registry.example/auth").resource(), rbac("local")];
        for (variant, theirs) in [Variant::Sotw, Variant::Delta].into_iter().zip(xds::Variant::BOTH)
        {
            let decode = |bytes: Bytes| Push::decode(variant, bytes, TrialMode::Enforce);
            let original = theirs.response(EXTENSIONS, "1", &filters).0;
            assert_eq!(
                decode(original.clone().into()).unwrap().resources.iter().flatten().count(),
                2
            );
            for mut case in fuzz::cases(1000) {
                let Ok(mut push) = decode(case.mutate(&original, &["auth"]).into()) else {
                    continue;
                };
                let (resources, nonce) = (std::mem::take(&mut push.resources), push.nonce.clone());
                let total = resources.len();
                let is_local = |it: &Resource| matches!(it.kind, ResourceKind::Local);
                let local: Vec<_> = resources.into_iter().flatten().filter(is_local).collect();
                let count = local.len();
                if let Some(forwarded) = push.encode_with(local, total) {
                    let again = decode(forwarded).unwrap();
                    assert_eq!((again.nonce, again.resources.len()), (nonce, count));
                }
            }
        }
    }
}
