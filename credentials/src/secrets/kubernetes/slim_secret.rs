//! A Secret as kube parses it from the API server, without the parts that this crate does not use.

use std::{borrow::Cow, collections::HashMap, fmt};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::{
    Resource,
    core::{NamespaceResourceScope, ObjectMeta},
};
use serde::{Deserialize, Deserializer};

use crate::secrets::secret::{SecretData, used_keys};

#[derive(Clone, Deserialize)]
pub(super) struct SlimSecret {
    #[serde(default, deserialize_with = "name_and_version")]
    metadata: ObjectMeta,
    #[serde(default, deserialize_with = "used_data")]
    pub(super) data: SecretData,
}

/// Skips the annotations, in which `kubectl apply` keeps a copy of the whole Secret.
fn name_and_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        name: Option<String>,
        resource_version: Option<String>,
    }
    let Metadata { name, resource_version } = Metadata::deserialize(deserializer)?;
    Ok(ObjectMeta { name, resource_version, ..ObjectMeta::default() })
}

/// A value that is not base64 is recorded as a problem of its key, so the list still parses.
fn used_data<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SecretData, D::Error> {
    let all =
        Option::<HashMap<String, Option<String>>>::deserialize(deserializer)?.unwrap_or_default();
    let decode = |value: &Option<String>| {
        STANDARD.decode(value.as_deref().unwrap_or_default()).map_err(|_| "is not base64".into())
    };
    Ok(SecretData(used_keys().filter_map(|key| Some((key, decode(all.get(key)?)))).collect()))
}

/// kube requires `Debug`. This prints only the name.
impl fmt::Debug for SlimSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlimSecret").field("name", &self.metadata.name).finish_non_exhaustive()
    }
}

impl Resource for SlimSecret {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "Secret".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "secrets".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
