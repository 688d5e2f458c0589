//! Adds `x-plugin: hello from Rust` to every response.

use proxy_wasm::{
    traits::{Context, HttpContext},
    types::Action,
};

proxy_wasm::main! {{
    proxy_wasm::set_http_context(|_, _| -> Box<dyn HttpContext> { Box::new(Greeter) });
}}

struct Greeter;

impl Context for Greeter {}

impl HttpContext for Greeter {
    fn on_http_response_headers(&mut self, _count: usize, _end_of_stream: bool) -> Action {
        self.set_http_response_header("x-plugin", Some("hello from Rust"));
        Action::Continue
    }
}
