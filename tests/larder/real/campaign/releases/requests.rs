//! The requests that the plugin's users send, the answers that they should get, and the upstream.

use larder_testkit::server::{self, Delivery, Response};

use super::*;

pub(super) struct Request {
    pub(super) bytes: Vec<u8>,
    status: u16,
    /// What the upstream should see in `x-user`.
    user: String,
}

impl Request {
    pub(super) fn is_answered_by(&self, response: &Response) -> bool {
        response.status == self.status
            && response.header("x-seen-user").unwrap_or_default() == self.user
            && response.header("x-internal").is_none()
    }
}

pub(super) fn config() -> Value {
    yaml(&read("testkit/releases/config.json"))
}

/// Half of the requests are ordinary, and each kind of the others is one in forty.
pub(super) fn endless() -> impl Iterator<Item = Request> {
    let (config, mut random) = (config(), fastrand::Rng::with_seed(1));
    let [alice, bob] =
        [0, 1].map(|it| format!("x-api-key: {}\r\n", text(&config["users"][it], "key")));
    (0..).map(move |number| {
        let token = |user: &str, expiry: u64| bearer(text(&config, "tokenSecret"), user, expiry);
        let (item, user) = (format!("GET /api/items/{number}"), format!("user{}", number % 500));
        let valid = token(&user, 4_102_444_800);
        let order = |json: String| format!("{alice}content-length: {}\r\n\r\n{json}", json.len());
        let noted = |note: &str| order(format!(r#"{{"quantity": 2, "note": "{note}"}}"#));
        let (line, rest, status, user): (&str, String, _, &str) = match random.u8(..40) {
            0..6 => (&item, alice.clone(), 200, "alice"),
            6..12 => (&item, valid, 200, &user),
            12..17 => ("GET /healthz", String::new(), 200, ""),
            17..20 => ("POST /api/orders", noted("soon"), 200, "alice"),
            20 => ("POST /api/orders", noted("caf\u{e9} au lait"), 200, "alice"),
            21 => ("POST /api/orders", noted(&"long ".repeat(2000)), 200, "alice"),
            22 => ("POST /api/orders", order("{}".into()), 400, ""),
            23 => ("GET /static/app.js", "x-user: alice\r\n".into(), 200, ""),
            24 => (&item, String::new(), 401, ""),
            25 => ("GET /api/items?next=/static/", String::new(), 401, ""),
            26 => (&item, token(&user, 1_600_000_000), 401, ""),
            27 => (&item, valid.replace("\r\n", "0\r\n"), 401, ""),
            28 => (&item, "authorization: Bearer undefined\r\n".into(), 401, ""),
            29..31 => ("GET /admin/users", alice.clone(), 200, "alice"),
            31 => ("GET /admin/users", bob.clone(), 403, ""),
            32 => ("GET /admin/users", token("failing", 4_102_444_800), 403, ""),
            33 => ("GET /admin/users", token("cut", 4_102_444_800), 403, ""),
            34 => ("GET /search?q=a+b&page=2", bob.clone(), 200, "bob"),
            35 => ("GET /wiki/Mercury_(planet", bob.clone(), 200, "bob"),
            36 => ("GET /report", bob.clone(), 200, "bob"),
            37 => (&item, format!("{bob}cookie: theme=dark; seen\r\n"), 200, "bob"),
            38 => (&item, format!("{bob}x-forwarded-for: 2001:db8::1, 192.0.2.7\r\n"), 200, "bob"),
            _ => (&item, format!("{bob}x-name: Jos\0\r\n"), 200, "bob"),
        };
        let agent = if line == "GET /healthz" { "" } else { "user-agent: campaign\r\n" };
        let end = if line.starts_with("GET") { "\r\n" } else { "" };
        let text = format!("{line} HTTP/1.1\r\nhost: shop.example\r\n{agent}{rest}{end}");
        // The zero stands for a letter of Latin-1, which a Rust string cannot hold.
        let bytes = text.bytes().map(|byte| if byte == 0 { 0xe9 } else { byte }).collect();
        Request { bytes, status, user: user.into() }
    })
}

fn bearer(secret: &str, user: &str, expiry: u64) -> String {
    let claims = format!("{user}.{expiry}");
    let signature =
        secret.bytes().chain(claims.bytes()).fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
    format!("authorization: Bearer {claims}.{signature:x}\r\n")
}

/// The application, which is also the plugin's decider.
pub(super) fn upstream(request: &server::Request) -> Response {
    let response = match &*request.path {
        "/decide/alice" => {
            // Other requests arrive while this one waits.
            thread::sleep(Duration::from_millis(10));
            Response::new(200, "")
        }
        "/decide/bob" => Response::new(403, ""),
        "/decide/failing" => Response::new(500, ""),
        "/decide/cut" => Response::new(200, "allowed").delivered(Delivery::CutAfter(2)),
        "/report" => Response::new(200, "row\n".repeat(2000)),
        _ => Response::new(200, "ok"),
    };
    response
        .with("x-internal", "yes")
        .with("x-seen-user", request.header("x-user").unwrap_or_default())
}
