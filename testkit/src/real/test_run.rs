//! Runs a plugin's declared tests in real Envoy, with a client and upstreams that speak HTTP/1.
//! It shares no code with larder's own way to run them.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Envoy,
    envoy::{LISTENER, filter, http},
};
use crate::{eventually, items};

/// The upstream, and the clusters that the plugin may call.
const CLUSTERS: [&str; 3] = ["app", "authz", "audit"];

/// For each test, the names of what did not meet its expectations.
pub fn run_tests_in_envoy(module: &Path, configuration: &str, tests: &Value) -> Vec<Vec<String>> {
    let (dir, scene) = (TempDir::new().unwrap(), Arc::<Mutex<Scene>>::default());
    for cluster in CLUSTERS {
        let (listener, scene) =
            (UnixListener::bind(dir.path().join(cluster)).unwrap(), scene.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let scene = scene.clone();
                thread::spawn(move || serve(cluster, stream, &scene));
            }
        });
    }
    let module = fs::canonicalize(module).unwrap();
    let envoy = Envoy::start(&bootstrap(dir.path(), &module, configuration));
    let run = |test: &Value| {
        *scene.lock() = Scene { test: test.clone(), ..Scene::default() };
        let response = send(&envoy, &test["request"]);
        // Envoy may give up on a call before the upstream's thread has run.
        if items(&test["calls"]).iter().any(|call| call["error"] == "timeout") {
            eventually("the call", || (!scene.lock().called.is_empty()).then_some(()));
        }
        if response.as_ref().is_some_and(|it| it.status() == "503" && it.body.is_empty())
            && scene.lock().test["expect"]["status"] != 503
        {
            eventually("a crash", || envoy.process.log().contains("Function: ").then_some(()));
            return vec!["plugin".to_owned()];
        }
        scene.lock().mismatches(response.as_ref())
    };
    items(tests).iter().map(run).collect()
}

/// The current test, and what the upstreams have seen of it.
#[derive(Default)]
struct Scene {
    test: Value,
    called: Vec<&'static str>,
    forwarded: Option<Message>,
}

impl Scene {
    fn mismatches(&self, response: Option<&Message>) -> Vec<String> {
        let (expect, calls) = (&self.test["expect"], items(&self.test["calls"]));
        let mut found = Vec::new();
        for index in 0..calls.len().max(self.called.len()) {
            let pair = calls.get(index).zip(self.called.get(index));
            if !pair.is_some_and(|(call, cluster)| fits(call, cluster)) {
                found.push(format!("call {}", index + 1));
            }
        }
        if expect["forwarded"] == self.forwarded.is_none() {
            found.push("forwarded".into());
        }
        match response {
            None => found.push("response".into()),
            Some(response) => {
                if expect.get("status").is_some_and(|status| text(status) != response.status()) {
                    found.push("status".into());
                }
                found.extend(response.mismatches("response", expect, "body"));
            }
        }
        let of_request = |request: &Message| request.mismatches("request", expect, "requestBody");
        found.extend(self.forwarded.iter().flat_map(of_request));
        found
    }
}

fn fits(call: &Value, cluster: &str) -> bool {
    call.get("cluster").is_none_or(|wanted| wanted == cluster)
}

fn send(envoy: &Envoy, request: &Value) -> Option<Message> {
    let mut stream = eventually("Envoy listens", || UnixStream::connect(envoy.socket()).ok());
    // This only ends a test that hangs.
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let [method, path] = [("method", "GET"), ("path", "/")]
        .map(|(key, default)| request[key].as_str().unwrap_or(default));
    let start = format!("{method} {path} HTTP/1.1\r\nhost: example.com");
    // Envoy may answer and close before it has read everything.
    let _ = stream.write_all(encode(&start, request).as_bytes());
    Message::read(&mut BufReader::new(stream), method != "HEAD").ok()
}

fn serve(cluster: &'static str, mut stream: UnixStream, scene: &Mutex<Scene>) -> io::Result<()> {
    let request = Message::read(&mut BufReader::new(&stream), true)?;
    let mut scene = scene.lock();
    let answer = if cluster == "app" {
        scene.forwarded = Some(request);
        scene.test["upstream"].clone()
    } else {
        scene.called.push(cluster);
        let call = scene.test["calls"].get(scene.called.len() - 1);
        call.filter(|call| fits(call, cluster)).cloned().unwrap_or(json!({"error": "unreachable"}))
    };
    drop(scene);
    match answer["error"].as_str() {
        Some("timeout") => io::copy(&mut stream, &mut io::sink()).map(drop),
        Some("reset") => stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf"),
        Some(_) => Ok(()),
        None => {
            let start = format!("HTTP/1.1 {} Any", answer["status"].as_u64().unwrap_or(200));
            stream.write_all(encode(&start, &answer).as_bytes())
        }
    }
}

fn encode(start: &str, message: &Value) -> String {
    let lines = |key: &str| -> String {
        let fields = message[key].as_object().into_iter().flatten();
        fields.map(|(name, value)| format!("{name}: {}\r\n", text(value))).collect()
    };
    let head = format!("{start}\r\nconnection: close\r\n{}", lines("headers"));
    let chunks: Vec<_> = match &message["body"] {
        Value::Null => Vec::new(),
        Value::Array(chunks) => chunks.iter().map(text).collect(),
        body => vec![text(body)],
    };
    if chunks.len() < 2 && message["trailers"].is_null() {
        let body = chunks.concat();
        return format!("{head}content-length: {}\r\n\r\n{body}", body.len());
    }
    let body: String = chunks.iter().map(|it| format!("{:x}\r\n{it}\r\n", it.len())).collect();
    format!("{head}transfer-encoding: chunked\r\n\r\n{body}0\r\n{}\r\n", lines("trailers"))
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

type Fields = Vec<(String, String)>;

struct Message {
    start: String,
    headers: Fields,
    body: String,
    trailers: Fields,
    /// The body ended before its `content-length`.
    is_short: bool,
}

impl Message {
    fn read(stream: &mut impl BufRead, has_body: bool) -> io::Result<Self> {
        let (start, headers) = (read_line(stream)?, read_fields(stream)?);
        let (mut body, mut trailers, mut is_short) = (String::new(), Vec::new(), false);
        if has_body && field(&headers, "transfer-encoding").is_some() {
            while let size @ 1.. = u64::from_str_radix(&read_line(stream)?, 16).unwrap() {
                stream.by_ref().take(size).read_to_string(&mut body)?;
                read_line(stream)?;
            }
            trailers = read_fields(stream)?;
        } else if let Some(length) = field(&headers, "content-length").filter(|_| has_body) {
            let length = length.parse().unwrap();
            is_short = (stream.take(length).read_to_string(&mut body)? as u64) < length;
        }
        // An upstream does not act on half a request.
        if is_short && !start.starts_with("HTTP/") {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self { start, headers, body, trailers, is_short })
    }

    fn status(&self) -> &str {
        self.start.split(' ').nth(1).unwrap()
    }

    fn mismatches(&self, side: &str, expect: &Value, body_key: &str) -> Vec<String> {
        let mut found = Vec::new();
        let maps = [("Headers", "header", &self.headers), ("Trailers", "trailer", &self.trailers)];
        for (key, noun, fields) in maps {
            for (name, wanted) in expect[format!("{side}{key}")].as_object().into_iter().flatten() {
                let name = name.to_lowercase();
                if !accepts(wanted, field(fields, &name).as_deref()) {
                    found.push(format!("{side} {noun} {name}"));
                }
            }
        }
        let body = Some(self.body.as_str()).filter(|body| !body.is_empty());
        if self.is_short {
            found.push(format!("{side} header content-length"));
        } else if expect.get(body_key).is_some_and(|wanted| !accepts(wanted, body)) {
            found.push(format!("{side} body"));
        }
        found
    }
}

fn accepts(wanted: &Value, value: Option<&str>) -> bool {
    let Some(value) = value else { return wanted.is_null() };
    match (wanted["contains"].as_str(), wanted["matches"].as_str()) {
        (Some(part), _) => value.contains(part),
        (_, Some(pattern)) => regex::Regex::new(pattern).unwrap().is_match(value),
        _ => !wanted.is_null() && text(wanted) == value,
    }
}

fn field(fields: &Fields, wanted: &str) -> Option<String> {
    let values = fields.iter().filter(|(name, _)| name == wanted).map(|(_, value)| value.clone());
    values.reduce(|all, value| format!("{all},{value}"))
}

fn read_fields(stream: &mut impl BufRead) -> io::Result<Fields> {
    let mut fields = Vec::new();
    while let Some((name, value)) = read_line(stream)?.split_once(':') {
        fields.push((name.to_lowercase(), value.trim().to_owned()));
    }
    Ok(fields)
}

fn read_line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    Ok(line.strip_suffix("\r\n").ok_or(io::ErrorKind::UnexpectedEof)?.to_owned())
}

fn bootstrap(dir: &Path, module: &Path, configuration: &str) -> String {
    let text = "type.googleapis.com/google.protobuf.StringValue";
    let plugin = json!({"config": {
        "configuration": {"@type": text, "value": configuration},
        "vm_config": {"runtime": "envoy.wasm.runtime.v8", "code": {"local": {"filename": module}}},
    }});
    let mut manager =
        http(vec![filter("http.wasm.v3.Wasm", plugin)], json!({"route": {"cluster": "app"}}));
    let trailers = json!({"enable_trailers": true});
    manager["typed_config"]["http_protocol_options"] = trailers.clone();
    let clusters = CLUSTERS.map(|name| {
        let endpoint = json!({"endpoint": {"address": {"pipe": {"path": dir.join(name)}}}});
        let endpoints = json!({"cluster_name": name, "endpoints": [{"lb_endpoints": [endpoint]}]});
        json!({"name": name, "load_assignment": endpoints, "http_protocol_options": trailers})
    });
    let listeners = json!([{"address": "HERE", "filter_chains": [{"filters": [manager]}]}]);
    let config = json!({"static_resources": {"listeners": listeners, "clusters": clusters}});
    config.to_string().replace(r#""HERE""#, &format!(" {{{LISTENER}}}"))
}
