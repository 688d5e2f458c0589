//! Finds the modules that the Kubernetes resources of Istio, Envoy Gateway and Higress name.

use std::{fmt::Display, str::FromStr};

use larder_fetcher::{
    Code,
    ControlPlane::{EnvoyGateway, Higress, Istio},
    Request, Source,
};
use serde_json::Value;

use super::{ModuleRequest, Requests, Resource, parse_url};
use crate::{cli::output::print_to_stderr, config::PullPolicy, http::api_types::Problem};

pub(super) fn add_requests(document: &Value, file: &str, requests: &mut Requests) {
    if let Some(items) = document.as_array().or(document["items"].as_array()) {
        let is_url = |item: &&str| document.is_array() && item.contains('/');
        for item in items {
            requests.extend(item.as_str().filter(is_url).map(parse_url));
            add_requests(item, file, requests);
        }
        return;
    }
    let text = |field: &str| document[field].as_str().unwrap_or_default().trim();
    let group = text("apiVersion").split('/').next().unwrap_or_default().to_ascii_lowercase();
    let spec = &document["spec"];
    let name = document["metadata"]["name"].as_str().unwrap_or("with no name").escape_debug();
    let location = || format!("{file}: {} {name}", text("kind").escape_debug());
    let (plane, modules) = match (text("kind").to_ascii_lowercase().as_str(), group.as_str()) {
        ("wasmplugin", ISTIO_GROUP | "") => (Istio, vec![istio_request(spec)]),
        ("wasmplugin", HIGRESS_GROUP) => (Higress, vec![istio_request(spec)]),
        ("trafficextension", ISTIO_GROUP | "") if spec["wasm"].is_null() => return,
        ("trafficextension", ISTIO_GROUP | "") => (Istio, vec![istio_request(&spec["wasm"])]),
        ("envoyextensionpolicy", "gateway.envoyproxy.io" | "") => match &spec["wasm"] {
            Value::Null => return,
            Value::Array(all) => {
                (EnvoyGateway, all.iter().map(|wasm| gateway_request(&wasm["code"])).collect())
            }
            _ => (EnvoyGateway, vec![Err("spec.wasm is not a list".into())]),
        },
        // A resource with a misspelt kind or group gets a note, so that no one assumes it was
        // checked.
        (kind, group)
            if KINDS.contains(&kind)
                || [ISTIO_GROUP, HIGRESS_GROUP].contains(&group)
                || spec["wasm"].is_array() =>
        {
            return print_to_stderr(format_args!(
                "note: {}: skipped, since no such kind is known in the group {group:?}",
                location()
            ));
        }
        _ => return,
    };
    for module in modules {
        match module {
            Ok(request) if request.source.is_file() => {
                print_to_stderr(format_args!(
                    "note: {}: {} is the proxy's own file",
                    location(),
                    request.source
                ));
            }
            Ok(request) => requests.push(Ok(ModuleRequest {
                request,
                resource: Some(Resource { plane, location: location() }),
            })),
            Err(detail) => {
                requests.push(Err(Problem::new(Code::InvalidRequest, detail).with_url(location())))
            }
        }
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
    policy: Option<PullPolicy>,
    secret: Option<String>,
) -> Result<Request, String> {
    let mut request = Request::new(field::<Source>(object, "url")?.ok_or("it has no url")?);
    (request.policy, request.secret) = (policy.and_then(|policy| policy.0), secret);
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

/// Parses a field. Returns `None` if it is absent, or if a template left it empty.
fn field<T: FromStr<Err: Display>>(object: &Value, key: &str) -> Result<Option<T>, String> {
    // Keys match loosely, since a `sha256` that went unnoticed would not be checked, and since
    // Istio also accepts the protobuf names, such as `image_pull_policy`.
    let is_key = |name: &str| name.replace('_', "").eq_ignore_ascii_case(key);
    let value = object.as_object().and_then(|fields| fields.iter().find(|(name, _)| is_key(name)));
    match value.map(|(_, value)| value) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) if text.trim().is_empty() => Ok(None),
        Some(Value::String(text)) => {
            text.trim().parse().map(Some).map_err(|problem| format!("{key}: {problem}"))
        }
        Some(_) => Err(format!("{key} is not a string; put it in quotes")),
    }
}

const ISTIO_GROUP: &str = "extensions.istio.io";
const HIGRESS_GROUP: &str = "extensions.higress.io";
const KINDS: [&str; 3] = ["wasmplugin", "trafficextension", "envoyextensionpolicy"];
