//! A plugin from the Rust SDK for tests. Its configuration selects one of many behaviours.

mod gateway;

use std::time::Duration;

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext, RootContext, StreamContext},
    types::{Action, ContextType, LogLevel, MetricType},
};

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|_| -> Box<dyn RootContext> { Box::<Plugin>::default() });
}}

#[derive(Clone, Default)]
struct Plugin {
    mode: String,
    queue: u32,
    counter: u32,
}

impl Context for Plugin {}

impl RootContext for Plugin {
    fn on_configure(&mut self, _size: usize) -> bool {
        self.mode = String::from_utf8(self.get_plugin_configuration().unwrap_or_default()).unwrap();
        match self.mode.as_str() {
            "refuse" => {
                hostcalls::log(LogLevel::Error, "the key `limit` is missing").unwrap();
                return false;
            }
            "panic at configure" => out_of_order(),
            "gateway" => self.set_tick_period(Duration::from_millis(50)),
            "count" => {
                self.queue = self.register_shared_queue("seen");
                self.counter = hostcalls::define_metric(MetricType::Counter, "seen").unwrap();
                self.set_tick_period(Duration::from_secs(60));
            }
            _ => {}
        }
        true
    }

    fn on_tick(&mut self) {
        gateway::resume_delayed_requests();
        let now = format!("{:?}", self.get_current_time());
        self.set_shared_data("tick", Some(now.as_bytes()), None).unwrap();
    }

    fn on_queue_ready(&mut self, queue: u32) {
        assert_eq!(self.dequeue_shared_queue(queue).unwrap().as_deref(), Some(&b"/"[..]));
        hostcalls::increment_metric(self.counter, 1).unwrap();
        assert!(hostcalls::get_metric(self.counter).unwrap() > 0);
    }

    fn get_type(&self) -> Option<ContextType> {
        match self.mode.as_str() {
            "service" => None,
            "network" | "panic in a connection" => Some(ContextType::StreamContext),
            _ => Some(ContextType::HttpContext),
        }
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        if self.mode == "gateway" {
            return Some(Box::new(gateway::Gateway::new(id)));
        }
        Some(Box::new(self.clone()))
    }

    fn create_stream_context(&self, _id: u32) -> Option<Box<dyn StreamContext>> {
        Some(Box::new(self.clone()))
    }
}

impl HttpContext for Plugin {
    fn on_http_request_headers(&mut self, _count: usize, end: bool) -> Action {
        match self.mode.as_str() {
            "wait for the body" if !end => return Action::Pause,
            "panic in a request" => out_of_order(),
            "deny" => {
                self.send_http_response(401, vec![("www-authenticate", "Bearer")], Some(b"no"))
            }
            "trust a header" => drop(self.get_http_request_header("x-user").unwrap()),
            "count" => {
                let path = self.get_property(vec!["request", "path"]).unwrap();
                self.enqueue_shared_queue(self.queue, Some(&path)).unwrap();
            }
            "ask" => {
                let headers = vec![(":method", "GET"), (":path", "/"), (":authority", "auth")];
                self.dispatch_http_call("back", headers, None, vec![], Duration::from_secs(9))
                    .unwrap();
                return Action::Pause;
            }
            _ => {}
        }
        Action::Continue
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        if self.mode == "wait for the body" {
            if !end {
                return Action::Pause;
            }
            self.set_http_request_header("x-size", Some(&size.to_string()));
        }
        Action::Continue
    }

    fn on_http_response_headers(&mut self, _count: usize, _end: bool) -> Action {
        match self.mode.as_str() {
            "rewrite" => self.set_http_response_header("content-length", None),
            "read too late" => drop(self.get_http_request_header(":path")),
            _ => {}
        }
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        if self.mode == "rewrite" {
            if !end {
                return Action::Pause;
            }
            let body = self.get_http_response_body(0, size).unwrap();
            self.set_http_response_body(0, size, &body.to_ascii_uppercase());
        }
        Action::Continue
    }
}

impl StreamContext for Plugin {
    fn on_downstream_data(&mut self, size: usize, _end: bool) -> Action {
        if self.mode == "panic in a connection" {
            out_of_order();
        }
        assert_eq!(self.get_downstream_data(0, size).unwrap_or_default().len(), size);
        Action::Continue
    }
}

#[inline(never)]
fn out_of_order() {
    panic!("out of order");
}
