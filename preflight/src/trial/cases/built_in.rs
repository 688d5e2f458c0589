//! The ordinary exchanges that every plugin gets.

use super::case::{Case, Traffic};
use crate::{
    trial::{
        message::{Message, pairs},
        traffic::{
            Connection, Exchange, Side,
            sample::{request, response},
        },
    },
    types::{Kind, plugin_tests::CallFailure},
};

/// The timer comes first, since a plugin may need a tick to get ready.
pub(super) fn exchanges(kind: Kind) -> Vec<Case> {
    let traffic = match kind {
        Kind::Http => requests(),
        Kind::Network => connections(),
        Kind::Service => Vec::new(),
    };
    [ticks()].into_iter().chain(traffic).collect()
}

pub(super) fn ticks() -> Case {
    case("the ticks of its timer", Traffic::Ticks)
}

pub(super) fn requests() -> Vec<Case> {
    let exchange = |name: &str, request, response, is_http1| {
        case(name, Traffic::Http(Exchange { request, response, is_http1 }))
    };
    let http1 = |name, request, response| exchange(name, request, Some(response), true);
    let http2 = |name, request, response| exchange(name, request, Some(response), false);
    let signed = |method, path| request(method, path).with("authorization", TOKEN);
    let ok = || json(response(200));
    let text = |status, body| response(status).with_body("text/plain", body);
    let page = || response(200).with_body("text/html; charset=utf-8", PAGE);
    let large = |message: Message| {
        let body = format!("[{}{JSON}]", format!("{JSON},").repeat(LARGE / (JSON.len() + 1)));
        let chunks = body.as_bytes().chunks(CHUNK).map(Vec::from).collect();
        Message { chunks, ..message.with("content-type", "application/json") }
    };
    let with_trailers = |message: Message| Message {
        chunks: vec![JSON.into()],
        trailers: pairs(&[("x-checksum", "5d41402a")]),
        ..message.with("content-type", "application/json")
    };
    let mut bare = request("GET", "/healthz");
    bare.headers.retain(|(name, _)| name != b"user-agent" && name != b"accept");
    let browser = request("GET", "/account")
        .with("cookie", "session=3f2a9c; theme=dark; consent")
        .with("x-forwarded-for", "2001:db8::1, 192.0.2.1");
    let preflight = request("OPTIONS", "/api/items").with("origin", "https://app.example.com");
    let form = request("POST", "/login")
        .with_body("application/x-www-form-urlencoded", "user=alice&note=a+b%21");
    let binary = signed("PUT", "/files/logo.png")
        .with_body("application/octet-stream", *b"\x89PNG\r\n\x1a\n\0\0\xff\xfe");
    vec![
        http1("a plain GET", request("GET", "/"), page()),
        http1("a GET without a user-agent", bare, text(200, "ok")),
        http2("a GET with a query", request("GET", "/search?q=a+b&page=2&empty=&flag"), ok()),
        http1(
            "a GET with an encoded path",
            request("GET", "/caf%C3%A9/a%20b?to=%2F"),
            text(404, "not found"),
        ),
        http2("a GET with cookies", browser, page().with("set-cookie", "session=7be1d0; Path=/")),
        http1("a GET with a bearer token", signed("GET", "/api/items/7"), ok()),
        http1(
            "a GET with a password",
            request("GET", "/api/me").with("authorization", "Basic YWxpY2U6dHJpYWw="),
            text(401, "unauthorized").with("www-authenticate", "Basic"),
        ),
        http1("a HEAD", request("HEAD", "/index.html"), Message { chunks: Vec::new(), ..page() }),
        http2("an OPTIONS", preflight.with("access-control-request-method", "POST"), response(204)),
        http1("a POST with JSON", json(signed("POST", "/api/items")), json(response(201))),
        http1("a POST with a form", form, response(302).with("location", "/account")),
        http2(
            "a POST without a body",
            request("POST", "/api/ping").with("content-length", "0"),
            ok(),
        ),
        http2("a PUT with a binary body", binary, response(204)),
        http2(
            "a PATCH that the upstream answers with 500",
            json(signed("PATCH", "/api/items/7")),
            text(500, "error"),
        ),
        http1(
            "a DELETE that the upstream answers with 503",
            request("DELETE", "/api/items/7"),
            text(503, "no healthy upstream"),
        ),
        http2(
            "a POST with trailers",
            with_trailers(request("POST", "/api/events")),
            with_trailers(response(200)),
        ),
        http1("a GET whose outbound calls get 403", signed("GET", "/api/orders"), ok())
            .answering(Ok(json(Message::response(403)))),
        http1("a GET whose outbound calls get no connection", signed("GET", "/api/users"), ok())
            .answering(Err(CallFailure::Unreachable)),
        http1("a GET whose outbound calls time out", signed("GET", "/api/reports"), ok())
            .answering(Err(CallFailure::Timeout)),
        http1("a GET whose outbound calls are reset", signed("GET", "/api/stock"), ok())
            .answering(Err(CallFailure::Reset)),
        exchange("a POST whose client goes away", json(signed("POST", "/api/jobs")), None, true),
        http1("a POST with a large body in chunks", large(signed("POST", "/api/import")), ok()),
        http2(
            "a GET with a large response in chunks",
            request("GET", "/export"),
            large(response(200)),
        ),
    ]
}

fn case(name: &str, traffic: Traffic) -> Case {
    Case::new(name, traffic).answering(Ok(json(Message::response(200))))
}

fn connections() -> Vec<Case> {
    use Side::{Client, Upstream};
    let connection = |name: &str, data: &[(Side, &[u8])], client_leaves| {
        let data = data.iter().map(|&(side, bytes)| (side, bytes.into())).collect();
        case(name, Traffic::Network(Connection { data, client_leaves }))
    };
    let talk = |name, data: &[(Side, &[u8])]| connection(name, data, false);
    let ping: [(Side, &[u8]); 2] = [(Client, b"PING\r\n"), (Upstream, b"+PONG\r\n")];
    let (binary, chunk): (Vec<u8>, _) = ((0..=255).collect(), vec![b'a'; CHUNK]);
    let get = b"GET / HTTP/1.1\r\nhost: example.com\r\n\r\n";
    vec![
        talk("a connection with one line each way", &ping),
        talk("a connection with several turns", &ping.repeat(3)),
        talk(
            "a connection that carries HTTP",
            &[(Client, get), (Upstream, b"HTTP/1.1 204 No Content\r\n\r\n")],
        ),
        talk(
            "a connection with a message in pieces",
            &[(Client, b"P"), (Client, b"ING\r\n"), ping[1]],
        ),
        talk(
            "a connection whose server speaks first",
            &[(Upstream, b"220 ready\r\n"), (Client, b"QUIT\r\n")],
        ),
        talk("a connection with binary data", &[(Client, &binary), (Upstream, &binary)]),
        talk("a connection with no data", &[]),
        connection("a connection whose client goes away", &ping[..1], true),
        talk("a connection whose outbound calls get no connection", &ping)
            .answering(Err(CallFailure::Unreachable)),
        talk("a connection whose outbound calls time out", &ping)
            .answering(Err(CallFailure::Timeout)),
        talk("a connection with a large upload", &[(Client, &chunk[..]); LARGE / CHUNK]),
        talk(
            "a connection with a large download",
            &[&ping[..1], &[(Upstream, &chunk[..]); LARGE / CHUNK]].concat(),
        ),
    ]
}

fn json(message: Message) -> Message {
    message.with_body("application/json", JSON)
}

const JSON: &str = r#"{"id":7,"name":"café","tags":["a","b"],"trial":true}"#;
const PAGE: &str =
    "<!doctype html><html><head><title>Trial</title></head><body>Hello</body></html>";
/// A well-formed JWT for the subject `trial`, whose signature is made up.
const TOKEN: &str = "Bearer eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJzdWIiOiJ0cmlhbCJ9.dHJpYWw";
const CHUNK: usize = 16 << 10;
const LARGE: usize = 5 * CHUNK;
