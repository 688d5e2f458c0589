//! Takes a control plane's ECDS response apart.

use bytes::Bytes;
use prost::{DecodeError, Message};

use crate::{
    envoy::{
        fields::{self, Draft},
        messages::{Any, EXTENSION_CONFIG},
        rewrite::{self, Reading, message_name},
        xds::protocol::{
            NONCE, Packing, RESOURCES, TYPE_URL, VERSION, Variant, WRAPPED, WRAPPED_NAME, WRAPPER,
        },
    },
    plugins::{TrialMode, Wish},
};

pub(super) struct Push {
    pub(super) version: String,
    pub(super) nonce: String,
    /// An error is why a resource cannot be decoded.
    pub(super) parts: Vec<Result<Part, String>>,
    whole: Bytes,
    /// Without its parts.
    shell: Draft,
    has_errors: bool,
}

pub(super) struct Part {
    pub(super) name: String,
    pub(super) meaning: Meaning,
    pub(super) packing: Packing,
    /// State-of-the-world: the contents of a resource that has a time to live and is no plugin.
    pub(super) renewable: Option<Vec<u8>>,
    /// The field that Envoy gets, unless the plugin is ours to deliver.
    field: (u32, Vec<u8>),
    is_changed: bool,
}

pub(super) enum Meaning {
    Plain,
    Remote(Box<Wish>),
    /// It only renews the resource's time to live.
    Heartbeat,
    Removed,
}

impl Push {
    pub(super) fn read(
        variant: Variant,
        whole: Bytes,
        trial: TrialMode,
    ) -> Result<Self, DecodeError> {
        const REMOVED: u32 = 6;
        const REMOVED_WITH_PARAMETERS: u32 = 8;
        let (listed, errors): (&[u32], _) = match variant {
            Variant::World => (&[RESOURCES], 7),
            Variant::Delta => (&[RESOURCES, REMOVED, REMOVED_WITH_PARAMETERS], 9),
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (version, nonce) =
            (text(fields::last(&whole, VERSION)?), text(fields::last(&whole, NONCE)?));
        let response =
            Draft::without(&whole, &[listed, &[VERSION, TYPE_URL, NONCE, errors]].concat())?;
        let (mut parts, mut has_errors) = (Vec::new(), false);
        for field in fields::fields(&whole) {
            let field = field?;
            has_errors |= field.tag == errors;
            if !listed.contains(&field.tag) {
                continue;
            }
            let mut part = Part {
                name: String::new(),
                meaning: Meaning::Removed,
                packing: Packing {
                    response: response.clone(),
                    wrapper: None,
                    version: version.clone(),
                },
                renewable: None,
                field: (field.tag, field.contents.to_vec()),
                is_changed: false,
            };
            parts.push(match field.tag {
                RESOURCES => part.read_resource(variant, trial).map(|()| part),
                REMOVED => Ok(Part { name: text(field.contents), ..part }),
                _ => Ok(Part { name: text(fields::last(field.contents, 1)?), ..part }),
            });
        }
        Ok(Self {
            version,
            nonce,
            parts,
            shell: Draft::without(&whole, listed)?,
            whole,
            has_errors,
        })
    }

    /// The response with only these of its `count` parts, if there is anything to say.
    pub(super) fn rest(self, passing: Vec<Part>, count: usize) -> Option<Bytes> {
        if passing.len() == count && passing.iter().all(|part| !part.is_changed) {
            return Some(self.whole);
        }
        (self.has_errors || !passing.is_empty()).then(|| {
            let add = |draft: Draft, part: Part| draft.with(part.field.0, part.field.1);
            passing.into_iter().fold(self.shell, add).finish().into()
        })
    }
}

impl Part {
    /// Envoy takes a heartbeat only under the version that it has for the whole stream, which may be
    /// ours. So it gets the resource again, which renews it too.
    pub(super) fn fill_heartbeat(&mut self, variant: Variant, contents: &[u8]) {
        let wrapper = self.packing.wrapper.clone().unwrap_or_default();
        let wrapper = wrapper.with(VERSION, &self.packing.version).with(WRAPPED, contents);
        (self.field.1, self.is_changed) = (variant.entry(wrapper.finish()), true);
    }

    fn read_resource(&mut self, variant: Variant, trial: TrialMode) -> Result<(), String> {
        let undecodable = |error: DecodeError| error.to_string();
        let entry = &self.field.1;
        let wrapper = match variant {
            Variant::Delta => Some(entry.clone()),
            Variant::World => {
                let any = Any::decode(&entry[..]).map_err(undecodable)?;
                (message_name(&any.type_url) == message_name(WRAPPER)).then_some(any.value)
            }
        };
        let mut any = entry.clone();
        if let Some(wrapper) = &wrapper {
            let text =
                |tag| fields::last(wrapper, tag).map(|it| String::from_utf8_lossy(it).into_owned());
            self.name = text(WRAPPED_NAME).map_err(undecodable)?;
            if variant == Variant::Delta {
                self.packing.version = text(VERSION).map_err(undecodable)?;
            }
            self.packing.wrapper =
                Some(Draft::without(wrapper, &[VERSION, WRAPPED]).map_err(undecodable)?);
            any = fields::merged(wrapper, WRAPPED).map_err(undecodable)?;
            if any.is_empty() {
                self.meaning = Meaning::Heartbeat;
                return Ok(());
            }
        }
        let mut any = Any::decode(&any[..]).map_err(undecodable)?;
        if message_name(&any.type_url) != message_name(EXTENSION_CONFIG) {
            return Err("a resource is no TypedExtensionConfig".into());
        }
        let reading;
        (self.name, reading) = rewrite::read(&any.value, trial)?;
        self.meaning = Meaning::Plain;
        match reading {
            Reading::Untouched => {}
            Reading::Remote(wish) => {
                (self.meaning, self.field.1) = (Meaning::Remote(wish), Vec::new());
                return Ok(());
            }
            Reading::Scrubbed(resource) => {
                any.value = resource;
                self.is_changed = true;
                self.field.1 = match wrapper {
                    None => any.encode_to_vec(),
                    Some(wrapper) => {
                        let wrapper = Draft::without(&wrapper, &[WRAPPED]).map_err(undecodable)?;
                        variant.entry(wrapper.with(WRAPPED, any.encode_to_vec()).finish())
                    }
                };
            }
        }
        if variant == Variant::World && self.packing.has_time_to_live() {
            self.renewable = Some(any.encode_to_vec());
        }
        Ok(())
    }
}
