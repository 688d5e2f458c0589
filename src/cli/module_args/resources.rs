//! Where the resources of Istio, Envoy Gateway and Higress name their modules.

use std::{fmt::Display, str::FromStr};

use larder_fetcher::{
    Code,
    ControlPlane::{EnvoyGateway, Higress, Istio},
    Request, Source,
};
use serde_json::Value;

use super::{ModuleRequest, Requests, Resource, parse};
use crate::{cli::output::print_to_stderr, config::PullPolicy, http::api_types::Problem};

pub(super) fn add_requests(document: &Value, file: &str, requests: &mut Requests) {
    if let Some(items) = document.as_array().or(document["items"].as_array()) {
        let is_url = |item: &&str| document.is_array() && item.contains('/');
        for item in items {
            requests.extend(item.as_str().filter(is_url).map(parse));
            add_requests(item, file, requests);
        }
        return;
    }
    let text = |field: &str| document[field].as_str().unwrap_or_default().trim();
    let group = text("apiVersion").split('/').next().unwrap_or_default().to_ascii_lowercase();
    let spec = &document["spec"];
    let name = document["metadata"]["name"].as_str().unwrap_or("with no name").escape_debug();
    let place = || format!("{file}: {} {name}", text("kind").escape_debug());
    let (plane, modules) = match (text("kind").to_ascii_lowercase().as_str(), group.as_str()) {
        ("wasmplugin", ISTIO | "") => (Istio, vec![istio(spec)]),
        ("wasmplugin", HIGRESS) => (Higress, vec![istio(spec)]),
        ("trafficextension", ISTIO | "") if spec["wasm"].is_null() => return,
        ("trafficextension", ISTIO | "") => (Istio, vec![istio(&spec["wasm"])]),
        ("envoyextensionpolicy", "gateway.envoyproxy.io" | "") => match &spec["wasm"] {
            Value::Null => return,
            Value::Array(all) => {
                (EnvoyGateway, all.iter().map(|wasm| gateway(&wasm["code"])).collect())
            }
            _ => (EnvoyGateway, vec![Err("spec.wasm is not a list".into())]),
        },
        // A misspelt kind or group must not pass for a plugin that was checked.
        (kind, group)
            if KINDS.contains(&kind)
                || [ISTIO, HIGRESS].contains(&group)
                || spec["wasm"].is_array() =>
        {
            return print_to_stderr(format_args!(
                "note: {}: skipped, since no such kind is known in the group {group:?}",
                place()
            ));
        }
        _ => return,
    };
    for module in modules {
        match module {
            Ok(request) if request.source.is_file() => {
                print_to_stderr(format_args!(
                    "note: {}: {} is the proxy's own file",
                    place(),
                    request.source
                ));
            }
            Ok(request) => requests.push(Ok(ModuleRequest {
                request,
                resource: Some(Resource { plane, place: place() }),
            })),
            Err(detail) => {
                requests.push(Err(Problem::new(Code::InvalidRequest, detail).about(place())))
            }
        }
    }
}

/// Higress's resource has the same fields.
fn istio(wasm: &Value) -> Result<Request, String> {
    request(wasm, field(wasm, "imagePullPolicy")?, field(wasm, "imagePullSecret")?)
}

fn gateway(code: &Value) -> Result<Request, String> {
    let kind: Option<String> = field(code, "type")?;
    let is_web = kind.map_or(code["image"].is_null(), |kind| kind.eq_ignore_ascii_case("http"));
    let place = &code[if is_web { "http" } else { "image" }];
    let request =
        request(place, field(code, "pullPolicy")?, field(&place["pullSecretRef"], "name")?)?;
    if request.source.is_file() {
        return Err(
            "Envoy Gateway would refuse it: it loads no file:// URL; publish the module".into()
        );
    }
    Ok(request)
}

fn request(
    place: &Value,
    policy: Option<PullPolicy>,
    secret: Option<String>,
) -> Result<Request, String> {
    let mut request = Request::new(field::<Source>(place, "url")?.ok_or("it has no url")?);
    (request.policy, request.secret) = (policy.and_then(|policy| policy.0), secret);
    request.pin = field(place, "sha256")?;
    // All three systems compare it as text.
    if let Some(hex) = request.pin.map(|pin| pin.hex())
        && field::<String>(place, "sha256")?.as_ref() != Some(&hex)
    {
        return Err(format!(
            "sha256 would be refused, since it must be in lower case and have no prefix; write {hex}"
        ));
    }
    Ok(request)
}

/// `None` where it is absent, or a template left it empty.
fn field<T: FromStr<Err: Display>>(object: &Value, key: &str) -> Result<Option<T>, String> {
    // A pin that went unnoticed would be no pin. Istio also takes its protobuf names.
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

const ISTIO: &str = "extensions.istio.io";
const HIGRESS: &str = "extensions.higress.io";
const KINDS: [&str; 3] = ["wasmplugin", "trafficextension", "envoyextensionpolicy"];
