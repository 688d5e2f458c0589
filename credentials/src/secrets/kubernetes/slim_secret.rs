//! A Secret as kube parses it from the API server, without the parts that this crate does not use.

use std::{borrow::Cow, collections::HashMap, fmt};

use base64::{DecodeError, Engine, engine::general_purpose::STANDARD};
use kube::{
    Resource,
    core::{NamespaceResourceScope, ObjectMeta},
};
use serde::{Deserialize, Deserializer};

use crate::secrets::{
    SecretValue,
    secret::{SecretData, used_keys},
};

#[derive(Clone, Deserialize)]
pub(super) struct SlimSecret {
    #[serde(default, deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    data: Option<HashMap<String, Option<String>>>,
}

/// Skips the annotations, in which `kubectl apply` keeps a copy of the whole Secret.
fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
    }
    let Metadata { name, uid, resource_version } = Metadata::deserialize(deserializer)?;
    Ok(ObjectMeta { name, uid, resource_version, ..ObjectMeta::default() })
}

impl SlimSecret {
    /// A value that is not base64 is recorded as a problem of its key.
    pub(super) fn used_data(&self) -> SecretData {
        let decode = |key| Some((key, self.decode(key)?.map_err(|_| "is not base64".into())));
        SecretData(used_keys().filter_map(decode).collect())
    }

    pub(super) fn value(&self, key: &str) -> Option<SecretValue> {
        let ObjectMeta { uid, resource_version, .. } = &self.metadata;
        Some(SecretValue::new(
            self.decode(key)?.ok()?,
            format!("secret {uid:?} {resource_version:?}"),
        ))
    }

    fn decode(&self, key: &str) -> Option<Result<Vec<u8>, DecodeError>> {
        Some(STANDARD.decode(self.data.as_ref()?.get(key)?.as_deref().unwrap_or_default()))
    }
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
