//! What the plugin does, as steps that a release can replace.

use std::{collections::HashMap, rc::Rc, time::Duration};

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext},
    types::{Action, LogLevel},
};
use serde_json::Value;

#[derive(Default, Clone)]
pub struct Config {
    pub users_by_key: HashMap<String, String>,
    pub token_secret: String,
    pub public: Vec<String>,
    pub admin: String,
    pub orders: String,
    pub cluster: String,
}

impl Config {
    pub fn from_json(json: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let list = |key: &str| json[key].as_array().into_iter().flatten();
        Self {
            users_by_key: list("users").map(|it| (text(&it["key"]), text(&it["name"]))).collect(),
            token_secret: text(&json["tokenSecret"]),
            public: list("public").map(text).collect(),
            admin: text(&json["admin"]),
            orders: text(&json["orders"]),
            cluster: text(&json["cluster"]),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Steps {
    pub on_configure: fn(&Value),
    pub on_tick: fn(),
    pub on_request: fn(&mut Request),
    pub remove_user_header: fn(&Request),
    pub is_public: fn(&Request) -> bool,
    pub user_of_key: fn(&Request, &str) -> Option<String>,
    pub user_of_token: fn(&Request, &str) -> Option<String>,
    pub refuse: fn(&Request, u32),
    /// Runs once the user is known. `Some` takes the place of the steps that follow.
    pub on_login: fn(&mut Request) -> Option<Action>,
    pub ask_for_decision: fn(&mut Request) -> Action,
    pub on_decision: fn(&mut Request),
    pub on_order_chunk: fn(&mut Request, usize, bool) -> Action,
    pub on_order: fn(&Request, &Value),
    pub hide_headers: fn(&Request),
    pub on_response: fn(&mut Request),
    pub on_response_chunk: fn(&mut Request, usize, bool) -> Action,
    pub on_end: fn(&mut Request),
}

pub const BASELINE: Steps = Steps {
    on_configure: |_| {},
    on_tick: || log(format!("{} requests", crate::REQUESTS.take())),
    on_request: |_| {},
    remove_user_header: |request| request.set_http_request_header("x-user", None),
    is_public: |request| request.config.public.iter().any(|it| request.path.starts_with(it)),
    user_of_key: |request, key| request.config.users_by_key.get(key).cloned(),
    user_of_token: |request, token| {
        let (user, expiry) = request.verify(token)?;
        (expiry > request.now()).then_some(user)
    },
    refuse: |request, status| request.send_http_response(status, vec![], Some(b"refused\n")),
    on_login: |_| None,
    ask_for_decision: |request| request.ask(&request.config.cluster.clone()),
    on_decision: |request| match request.decision().as_deref() {
        Some("200") => request.resume_http_request(),
        _ => drop(request.refuse(403)),
    },
    on_order_chunk: |request, size, is_last| {
        if is_last { request.check_order(size) } else { Action::Pause }
    },
    on_order: |_, _| {},
    hide_headers: |request| request.set_http_response_header("x-internal", None),
    on_response: |_| {},
    on_response_chunk: |_, _, _| Action::Continue,
    on_end: |_| {},
};

pub struct Request {
    pub id: u32,
    pub steps: Steps,
    pub config: Rc<Config>,
    pub path: String,
    pub user: String,
    pub is_order: bool,
    pub awaited_call: Option<u32>,
    /// For a release that has something to remember from one callback to the next.
    pub note: Option<String>,
}

impl Request {
    pub fn new(id: u32, steps: Steps, config: Rc<Config>) -> Self {
        let (path, user, is_order, awaited_call, note) = Default::default();
        Self { id, steps, config, path, user, is_order, awaited_call, note }
    }

    pub fn check(&mut self, has_no_body: bool) -> Action {
        let steps = self.steps;
        self.path = self.header(":path").unwrap_or_default();
        (steps.on_request)(self);
        (steps.remove_user_header)(self);
        if (steps.is_public)(self) {
            return Action::Continue;
        }
        let user = match (self.header("x-api-key"), self.token()) {
            (Some(key), _) => (steps.user_of_key)(self, &key),
            (None, Some(token)) => (steps.user_of_token)(self, &token),
            (None, None) => None,
        };
        let Some(user) = user else { return self.refuse(401) };
        self.set_http_request_header("x-user", Some(&user));
        self.user = user;
        if let Some(action) = (steps.on_login)(self) {
            return action;
        }
        if self.path.starts_with(&self.config.admin) {
            return (steps.ask_for_decision)(self);
        }
        self.is_order = self.path == self.config.orders && !has_no_body;
        Action::Continue
    }

    pub fn header(&self, name: &str) -> Option<String> {
        let bytes = self.get_http_request_header_bytes(name)?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn token(&self) -> Option<String> {
        Some(self.header("authorization")?.strip_prefix("Bearer ")?.to_owned())
    }

    /// The user and the expiry of a token whose signature is right.
    pub fn verify(&self, token: &str) -> Option<(String, u64)> {
        let (claims, signature) = token.rsplit_once('.')?;
        let (user, expiry) = claims.split_once('.')?;
        let expected = hash(format!("{}{claims}", self.config.token_secret).as_bytes());
        (signature == format!("{expected:x}")).then_some((user.to_owned(), expiry.parse().ok()?))
    }

    pub fn now(&self) -> u64 {
        self.get_current_time().duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs()
    }

    pub fn refuse(&self, status: u32) -> Action {
        (self.steps.refuse)(self, status);
        Action::Pause
    }

    pub fn call(&self, cluster: &str, path: &str) -> Option<u32> {
        let headers = vec![(":method", "GET"), (":path", path), (":authority", "decider")];
        self.dispatch_http_call(cluster, headers, None, vec![], Duration::from_secs(1)).ok()
    }

    pub fn ask(&mut self, cluster: &str) -> Action {
        self.awaited_call = self.call(cluster, &format!("/decide/{}", self.user));
        if self.awaited_call.is_some() { Action::Pause } else { self.refuse(403) }
    }

    /// The status of the decider's answer, which a call that was reset does not have.
    pub fn decision(&self) -> Option<String> {
        self.get_http_call_response_headers()
            .into_iter()
            .find(|it| it.0 == ":status")
            .map(|it| it.1)
    }

    pub fn check_order(&self, size: usize) -> Action {
        let body = self.get_http_request_body(0, size).unwrap_or_default();
        let order: Value = serde_json::from_slice(&body).unwrap_or_default();
        (self.steps.on_order)(self, &order);
        if order["quantity"].as_u64() > Some(0) { Action::Continue } else { self.refuse(400) }
    }
}

/// FNV-1a. It stands for a real signature, which a trial cannot make either.
pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}

pub fn log(text: impl AsRef<str>) {
    let _ = hostcalls::log(LogLevel::Debug, text.as_ref());
}
