//! Where the resources of Istio and Envoy Gateway name their modules.

use std::{fmt::Display, str::FromStr};

use larder_fetcher::{Code, Request, Source};
use serde_json::Value;

use super::{Requests, parse};
use crate::{cli::complain, config::PullPolicy, wire::Problem};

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
    let modules = match (text("kind").to_ascii_lowercase().as_str(), group.as_str()) {
        ("wasmplugin", ISTIO | "") => vec![istio(spec)],
        ("trafficextension", ISTIO | "") if !spec["wasm"].is_null() => vec![istio(&spec["wasm"])],
        ("envoyextensionpolicy", "gateway.envoyproxy.io" | "") => match &spec["wasm"] {
            Value::Null => return,
            Value::Array(all) => all.iter().map(|wasm| gateway(&wasm["code"])).collect(),
            _ => vec![Err("spec.wasm is not a list".into())],
        },
        _ => return,
    };
    let name = document["metadata"]["name"].as_str().unwrap_or("with no name").escape_debug();
    let place = format!("{file}: {} {name}", text("kind"));
    for module in modules {
        match module {
            Ok(request) if request.source.is_file() => {
                complain(format_args!("note: {place}: {} is the proxy's own file", request.source));
            }
            other => requests.push(
                other.map_err(|detail| Problem::new(Code::InvalidRequest, detail).about(&place)),
            ),
        }
    }
}

fn istio(wasm: &Value) -> Result<Request, String> {
    request(wasm, field(wasm, "imagePullPolicy")?, field(wasm, "imagePullSecret")?)
}

fn gateway(code: &Value) -> Result<Request, String> {
    let kind: Option<String> = field(code, "type")?;
    let is_web = kind.map_or(code["image"].is_null(), |kind| kind.eq_ignore_ascii_case("http"));
    let place = &code[if is_web { "http" } else { "image" }];
    request(place, field(code, "pullPolicy")?, field(&place["pullSecretRef"], "name")?)
}

fn request(
    place: &Value,
    policy: Option<PullPolicy>,
    secret: Option<String>,
) -> Result<Request, String> {
    let mut request = Request::new(field::<Source>(place, "url")?.ok_or("it has no url")?);
    (request.policy, request.secret) = (policy.and_then(|policy| policy.0), secret);
    request.pin = field(place, "sha256")?;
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
