//! One plugin of a resource, and the module that it names.

use larder_fetcher::{ControlPlane, Policy, Request, Source};
use serde_json::Value;

use super::{ResourceSettings, fields::field, settings};

/// The part of a resource that describes one plugin.
pub struct Entry {
    /// The system that will load the module.
    pub plane: ControlPlane,
    /// The entry's name or index, in a kind that has a list of plugins.
    pub name: Option<String>,
    wasm: Value,
}

impl Entry {
    pub(super) fn new(plane: ControlPlane, name: Option<String>, wasm: &Value) -> Self {
        Self { plane, name, wasm: wasm.clone() }
    }

    /// The pull that the entry's system would make, or why it would refuse the entry.
    pub fn request(&self) -> Result<Request, String> {
        match self.plane {
            ControlPlane::EnvoyGateway => gateway_request(&self.wasm["code"]),
            _ => istio_request(&self.wasm),
        }
    }

    /// Returns `None` if the resource turns the plugin off.
    pub fn settings(&self) -> Result<Option<ResourceSettings>, String> {
        settings::read(self.plane, &self.wasm)
    }

    /// Only Envoy Gateway can name a pull Secret in another namespace.
    pub(super) fn secret_namespace(&self) -> Option<&str> {
        self.wasm["code"]["image"]["pullSecretRef"]["namespace"].as_str()
    }
}

/// Reads Istio's fields, which Higress's resource shares.
fn istio_request(wasm: &Value) -> Result<Request, String> {
    request(wasm, field(wasm, "imagePullPolicy")?, field(wasm, "imagePullSecret")?)
}

fn gateway_request(code: &Value) -> Result<Request, String> {
    let kind: Option<String> = field(code, "type")?;
    let is_web = kind.map_or(code["image"].is_null(), |kind| kind.eq_ignore_ascii_case("http"));
    let object = &code[if is_web { "http" } else { "image" }];
    let request =
        request(object, field(code, "pullPolicy")?, field(&object["pullSecretRef"], "name")?)?;
    if request.source.is_file() {
        return Err(
            "Envoy Gateway would refuse it: it loads no file:// URL; publish the module".into()
        );
    }
    Ok(request)
}

fn request(
    object: &Value,
    policy: Option<String>,
    secret: Option<String>,
) -> Result<Request, String> {
    let mut request = Request::new(field::<Source>(object, "url")?.ok_or("it has no url")?);
    let policy = Policy::parse_field(&policy.unwrap_or_default());
    (request.policy, request.secret) =
        (policy.map_err(|error| format!("the pull policy: {error}"))?, secret);
    request.pin = field(object, "sha256")?;
    // Istio, Envoy Gateway and Higress all compare `sha256` as text.
    if let Some(hex) = request.pin.map(|pin| pin.hex())
        && field::<String>(object, "sha256")?.as_ref() != Some(&hex)
    {
        return Err(format!(
            "sha256 would be refused, since it must be in lower case and have no prefix; write {hex}"
        ));
    }
    Ok(request)
}
