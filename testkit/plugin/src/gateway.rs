//! A filter whose behaviour depends on the request's path, for comparing declared tests with Envoy.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext},
    types::Action,
};

thread_local! {
    static SEEN: Cell<u32> = const { Cell::new(0) };
    static DELAYED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

pub fn resume_delayed_requests() {
    for id in DELAYED.take() {
        hostcalls::set_effective_context(id).unwrap();
        hostcalls::resume_http_request().unwrap();
    }
}

#[derive(Default)]
pub struct Gateway {
    id: u32,
    path: String,
    size: usize,
    notes: Vec<String>,
}

impl Gateway {
    pub fn new(id: u32) -> Self {
        Self { id, ..Self::default() }
    }

    fn ask(&self, cluster: &str) -> Action {
        let headers = vec![(":method", "GET"), (":path", "/"), (":authority", cluster)];
        let timeout = Duration::from_millis(if self.path == "/auth/hasty" { 500 } else { 60_000 });
        self.dispatch_http_call(cluster, headers, None, vec![], timeout).unwrap();
        Action::Pause
    }

    fn refuse(&self, status: u32, body: &str) -> Action {
        self.send_http_response(status, vec![("X-Refused", "yes")], Some(body.as_bytes()));
        Action::Pause
    }

    fn property(&self, path: &str) -> String {
        let value = self.get_property(path.split('.').collect());
        value.map_or("none".into(), |value| value.escape_ascii().to_string())
    }

    fn shout(&self) {
        let body = self.get_http_request_body(0, self.size).unwrap_or_default();
        self.set_http_request_body(0, self.size, &body.to_ascii_uppercase());
    }
}

impl Context for Gateway {
    fn on_http_call_response(&mut self, _token: u32, headers: usize, size: usize, _: usize) {
        if headers == 0 {
            self.refuse(502, "reset");
            return;
        }
        let status = self.get_http_call_response_header(":status").unwrap();
        let body = self.get_http_call_response_body(0, size).unwrap_or_default();
        let body = String::from_utf8(body).unwrap();
        match self.path.as_str() {
            _ if status != "200" => drop(self.refuse(403, &format!("{status} {body}"))),
            "/audit" => {
                self.set_http_response_header("x-audit", Some(&body));
                self.resume_http_response();
            }
            "/auth/twice" if body == "again" => drop(self.ask("audit")),
            "/auth/edits-late" => {
                self.resume_http_request();
                self.set_http_request_header("x-user", Some("late"));
            }
            _ => {
                let user = self.get_http_call_response_header("x-user");
                self.set_http_request_header("x-user", user.as_deref());
                self.set_http_request_header("authorization", None);
                self.resume_http_request();
            }
        }
    }
}

impl HttpContext for Gateway {
    fn on_http_request_headers(&mut self, _count: usize, end: bool) -> Action {
        self.path = self.property("request.url_path");
        SEEN.set(SEEN.get() + 1);
        self.notes.push(format!("query={} end={end}", self.property("request.query")));
        match self.path.as_str() {
            "/delay" => {
                DELAYED.with_borrow_mut(|delayed| delayed.push(self.id));
                return Action::Pause;
            }
            "/no-path" => self.set_http_request_header(":path", None),
            path if path.starts_with("/auth") => {
                return match self.get_http_request_header("authorization") {
                    Some(_) => self.ask("authz"),
                    None => self.refuse(401, "no token"),
                };
            }
            _ => {}
        }
        Action::Continue
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        self.size = size;
        match self.path.as_str() {
            "/shout" | "/auth/shout" | "/inspect" if !end => return Action::Pause,
            "/shout" | "/auth/shout" => self.shout(),
            "/inspect" => return self.refuse(400, &format!("{size} bytes")),
            _ => {}
        }
        Action::Continue
    }

    fn on_http_request_trailers(&mut self, count: usize) -> Action {
        if self.path.ends_with("/shout") {
            self.shout();
        }
        self.set_http_request_trailer("x-count", Some(&count.to_string()));
        Action::Continue
    }

    fn on_http_response_headers(&mut self, _count: usize, end: bool) -> Action {
        let [path, code] = ["request.path", "response.code"].map(|path| self.property(path));
        self.notes.push(format!("path={path} code={code} end={end}"));
        self.set_http_response_header("x-notes", Some(&self.notes.join(" ")));
        self.set_http_response_header("x-seen", Some(&SEEN.get().to_string()));
        match self.path.as_str() {
            "/audit" => return self.ask("audit"),
            "/hide" => return self.refuse(404, "hidden"),
            "/wrap" => self.set_http_response_header("content-length", None),
            _ => {}
        }
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        match self.path.as_str() {
            "/wrap" | "/stale" | "/shorten" if !end => return Action::Pause,
            "/wrap" | "/stale" => self.set_http_response_body(0, 0, b"<<"),
            "/shorten" => self.set_http_response_body(0, size, b"-"),
            "/too-late" => return self.refuse(500, "too late"),
            _ => {}
        }
        Action::Continue
    }

    fn on_http_response_trailers(&mut self, _count: usize) -> Action {
        self.set_http_response_trailer("x-internal", None);
        Action::Continue
    }
}
