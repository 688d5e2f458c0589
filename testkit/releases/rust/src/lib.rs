//! The plugin of `../README.md`, with the Rust SDK. `RELEASE` names the release to build.

mod bad;
mod good;
mod guard;

use std::{cell::RefCell, rc::Rc, time::Duration};

use proxy_wasm::{
    traits::{Context, HttpContext, RootContext},
    types::{Action, ContextType},
};

use crate::guard::{Config, Request, Steps};

const RELEASE: &str = match option_env!("RELEASE") {
    Some(name) => name,
    None => "baseline",
};

proxy_wasm::main! {{
    proxy_wasm::set_root_context(|_| {
        let mut steps = guard::BASELINE;
        bad::change(&mut steps, RELEASE);
        good::change(&mut steps, RELEASE);
        Box::new(Root { steps, config: Rc::default() })
    });
}}

/// Gives a release a variable of its own that outlives requests, and runs `body` with it.
#[macro_export]
macro_rules! with_global {
    ($type:ty, $body:expr) => {{
        thread_local!(static GLOBAL: std::cell::RefCell<$type> = Default::default());
        GLOBAL.with_borrow_mut($body)
    }};
}

thread_local! {
    /// The requests since the last tick.
    static REQUESTS: RefCell<u64> = const { RefCell::new(0) };
}

struct Root {
    steps: Steps,
    config: Rc<Config>,
}

impl Context for Root {}

impl RootContext for Root {
    fn on_configure(&mut self, _size: usize) -> bool {
        let text = self.get_plugin_configuration().unwrap_or_default();
        let Ok(json) = serde_json::from_slice(&text) else { return false };
        self.config = Rc::new(Config::from_json(&json));
        self.set_tick_period(Duration::from_secs(1));
        (self.steps.on_configure)(&json);
        true
    }

    fn on_tick(&mut self) {
        (self.steps.on_tick)();
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Request::new(id, self.steps, self.config.clone())))
    }
}

impl Context for Request {
    fn on_http_call_response(&mut self, token: u32, _headers: usize, _size: usize, _: usize) {
        if self.awaited_call == Some(token) {
            (self.steps.on_decision)(self);
        }
    }
}

impl HttpContext for Request {
    fn on_http_request_headers(&mut self, _count: usize, is_last: bool) -> Action {
        REQUESTS.with_borrow_mut(|count| *count += 1);
        self.check(is_last)
    }

    fn on_http_request_body(&mut self, size: usize, is_last: bool) -> Action {
        if self.is_order {
            (self.steps.on_order_chunk)(self, size, is_last)
        } else {
            Action::Continue
        }
    }

    fn on_http_request_trailers(&mut self, _count: usize) -> Action {
        if self.is_order {
            (self.steps.on_order_chunk)(self, usize::MAX, true)
        } else {
            Action::Continue
        }
    }

    fn on_http_response_headers(&mut self, _count: usize, _is_last: bool) -> Action {
        (self.steps.hide_headers)(self);
        self.set_http_response_header("x-release", Some(RELEASE));
        (self.steps.on_response)(self);
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, is_last: bool) -> Action {
        (self.steps.on_response_chunk)(self, size, is_last)
    }

    fn on_log(&mut self) {
        (self.steps.on_end)(self);
    }
}
