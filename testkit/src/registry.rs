//! An embedded OCI registry, whose every answer a test can tamper with.

use std::{collections::HashMap, ops::Deref, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    PASSWORD,
    archive::{gzip, tar},
    basic,
    certs::Identity,
    digest,
    server::{Delivery, Gate, Request, Response, Server},
};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const WASM: &str = "application/wasm";
pub const TAR: &str = "application/vnd.oci.image.layer.v1.tar";
pub const TAR_GZIP: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
pub const IDENTITY_TOKEN: &str = "refresh+token/secret";

pub struct Registry {
    server: Server,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Auth {
    #[default]
    None,
    Basic,
    /// Tokens from `/token`, for the password or the identity token.
    Bearer,
    /// Tokens for anyone.
    AnonymousBearer,
}

type Tamper = Box<dyn FnMut(&Request, Response) -> Response + Send>;

#[derive(Default)]
struct State {
    auth: Auth,
    password: String,
    scheme: &'static str,
    /// Raised to revoke all tokens.
    epoch: u32,
    manifests: HashMap<String, Vec<u8>>,
    blobs: HashMap<String, Vec<u8>>,
    tamper: Option<Tamper>,
}

impl Registry {
    pub fn start(auth: Auth) -> Self {
        Self::start_with(auth, None)
    }

    pub fn start_with(auth: Auth, tls: Option<&Identity>) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let state = Arc::new(Mutex::new(State {
            auth,
            password: PASSWORD.into(),
            scheme,
            ..State::default()
        }));
        let shared = state.clone();
        let server = Server::start_with(tls, move |request| {
            let mut state = shared.lock();
            let response = state.answer(request);
            match &mut state.tamper {
                Some(tamper) => tamper(request, response),
                None => response,
            }
        });
        Self { server, state }
    }

    /// `name` is `repository:tag` or `repository@digest`.
    pub fn oci(&self, name: &str) -> String {
        format!("oci://{}/{name}", self.host())
    }

    /// Pushes a module as a raw layer, and returns its URL.
    pub fn push(&self, name: &str, module: &[u8]) -> String {
        self.push_image(name, &[self.blob(WASM, module)]);
        self.oci(name)
    }

    /// Pushes a module in the shape that Istio takes, and returns its URL.
    pub fn push_for_istio(&self, name: &str, module: &[u8]) -> String {
        self.push_image(name, &[self.blob(TAR_GZIP, &gzip(&tar(&[("plugin.wasm", module)])))]);
        self.oci(name)
    }

    /// Stores a blob, and returns its descriptor.
    pub fn blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        self.state.lock().blobs.insert(digest(bytes), bytes.to_vec());
        descriptor(media_type, bytes)
    }

    /// Pushes an image of these layers. Its config blob is not stored, as in some real registries.
    pub fn push_image(&self, name: &str, layers: &[Value]) -> Value {
        let config = descriptor("application/vnd.oci.empty.v1+json", b"{}");
        self.push_manifest(
            name,
            &json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}),
        )
    }

    pub fn push_index(&self, name: &str, entries: &[Value]) -> Value {
        self.push_manifest(
            name,
            &json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}),
        )
    }

    pub fn push_manifest(&self, name: &str, manifest: &Value) -> Value {
        let (repository, tag) = name.split_once(':').unwrap();
        let bytes = serde_json::to_vec_pretty(manifest).unwrap();
        for selector in [tag, &digest(&bytes)] {
            self.state
                .lock()
                .manifests
                .insert(format!("{repository}/manifests/{selector}"), bytes.clone());
        }
        descriptor(manifest["mediaType"].as_str().unwrap_or(MANIFEST), &bytes)
    }

    pub fn delete_tag(&self, name: &str) {
        self.state.lock().manifests.remove(&name.replace(':', "/manifests/")).unwrap();
    }

    /// The digest of the manifest that `repository:tag` points at now.
    pub fn digest_of(&self, name: &str) -> String {
        digest(&self.state.lock().manifests[&name.replace(':', "/manifests/")])
    }

    /// The JSON document that the registry serves at a path below `/v2/`.
    pub fn document(&self, path: &str) -> Option<Value> {
        serde_json::from_slice(self.state.lock().manifests.get(path)?).ok()
    }

    pub fn put(&self, path: &str, document: &Value) {
        self.state.lock().manifests.insert(path.into(), document.to_string().into());
    }

    /// Passes the responses to requests with `part` in their path through `change`, which also gets
    /// the number of earlier such requests. This replaces any earlier tampering.
    pub fn tamper(
        &self,
        part: &'static str,
        change: impl Fn(usize, &Request, Response) -> Response + Send + 'static,
    ) {
        let mut seen = 0..;
        self.state.lock().tamper =
            Some(Box::new(move |request, response| match request.path.contains(part) {
                true => change(seen.next().unwrap(), request, response),
                false => response,
            }));
    }

    /// Stops every download part of the way, until the gate opens.
    pub fn hold_downloads(&self) -> Gate {
        let gate = Gate::default();
        let held = gate.clone();
        self.tamper("/blobs/", move |_, _, reply| {
            reply.delivered(Delivery::HeldAfter(50, held.clone()))
        });
        gate
    }

    /// Ends any tampering.
    pub fn stop_tampering(&self) {
        self.state.lock().tamper = None;
    }

    pub fn set_password(&self, password: &str) {
        self.state.lock().password = password.into();
    }

    pub fn revoke_tokens(&self) {
        self.state.lock().epoch += 1;
    }
}

impl Deref for Registry {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl State {
    /// Pages of two tags, so that every test of a list follows links.
    fn tags(&self, repository: &str, last: &str) -> Response {
        let prefix = format!("{repository}/manifests/");
        let tags = self.manifests.keys().filter_map(|path| path.strip_prefix(&prefix));
        let mut tags: Vec<_> = tags.filter(|tag| !tag.contains(':') && *tag > last).collect();
        tags.sort();
        let page = &tags[..tags.len().min(2)];
        let response = Response::new(200, json!({"name": repository, "tags": page}).to_string());
        match tags.len() > 2 {
            true => response.with("link", &format!("<?last={}>; rel=\"next\"", tags[1])),
            false => response,
        }
    }

    fn answer(&self, request: &Request) -> Response {
        let sent = request.header("authorization");
        let knows_password = sent == Some(&basic(&self.password));
        let token_for = |scope: &str| format!("token-{}-{scope}", self.epoch);
        if request.path == "/token" {
            let known =
                knows_password || request.parameter("refresh_token") == Some(IDENTITY_TOKEN);
            return match known || (self.auth == Auth::AnonymousBearer && sent.is_none()) {
                true => Response::new(
                    200,
                    json!({"token": token_for(request.parameter("scope").unwrap_or(""))})
                        .to_string(),
                ),
                false => error(401, "UNAUTHORIZED", "bad credentials"),
            };
        }
        let path = request.path.strip_prefix("/v2/").unwrap_or_default();
        let scope =
            path.rsplitn(3, '/').nth(2).map(|repository| format!("repository:{repository}:pull"));
        let challenge = match self.auth {
            Auth::None => None,
            Auth::Basic => (!knows_password).then(|| r#"Basic realm="test""#.to_owned()),
            _ if scope
                .as_ref()
                .is_some_and(|scope| sent == Some(&format!("Bearer {}", token_for(scope)))) =>
            {
                None
            }
            _ => Some(format!(
                r#"Bearer realm="{}://{}/token",service="test"{}"#,
                self.scheme,
                request.header("host").unwrap(),
                scope.map(|scope| format!(r#",scope="{scope}""#)).unwrap_or_default(),
            )),
        };
        if let Some(challenge) = challenge {
            return error(401, "UNAUTHORIZED", "authentication required")
                .with("www-authenticate", &challenge);
        }
        if let Some(repository) = path.strip_suffix("/tags/list") {
            return self.tags(repository, request.parameter("last").unwrap_or_default());
        }
        match (self.manifests.get(path), path.split_once("/blobs/")) {
            (Some(manifest), _) => Response::new(200, &manifest[..])
                .with("content-type", MANIFEST)
                .with("docker-content-digest", &digest(manifest)),
            (_, Some((_, digest))) => match self.blobs.get(digest) {
                Some(blob) => Response::ranged(request, blob),
                None => error(404, "BLOB_UNKNOWN", "blob unknown to registry"),
            },
            _ if path.is_empty() => Response::new(200, "{}"),
            _ => error(404, "MANIFEST_UNKNOWN", "manifest unknown"),
        }
    }
}

pub fn error(status: u16, code: &str, message: &str) -> Response {
    Response::new(status, json!({"errors": [{"code": code, "message": message}]}).to_string())
}

pub fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
}

/// Names a layer, as oras does.
pub fn titled(mut descriptor: Value, title: &str) -> Value {
    descriptor["annotations"] = json!({"org.opencontainers.image.title": title});
    descriptor
}

/// Makes an entry of an index. `platform` is `os/architecture`.
pub fn on_platform(mut descriptor: Value, platform: &str) -> Value {
    let (os, architecture) = platform.split_once('/').unwrap();
    descriptor["platform"] = json!({"os": os, "architecture": architecture});
    descriptor
}
