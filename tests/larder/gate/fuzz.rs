//! Sends the gate requests that are damaged at random.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
};

use larder_testkit::{PASSWORD, USER, basic, fuzz, secrets::mount};

use super::*;

#[test]
fn no_request_gets_a_module_without_the_login_or_stops_the_gate() {
    let (home, registry) = Home::with_registry(Auth::None);
    let gate =
        "gate: {listen: '127.0.0.1:0', loginSecret: login}\ncredentials: {secretsDir: secrets}";
    let (module, login) = (plugin("one"), basic(PASSWORD));
    let url = registry.push("auth:v1", &module);
    declare(&home, &[auth(&url, "pluginConfig: {key: plugin-secret}")], gate);
    mount(&home.path("secrets/login"), &[("username", USER.into()), ("password", PASSWORD.into())]);
    let sidecar = home.serve("-c larder.yaml");
    let pull = || pull(sidecar.gate(), "auth", "current", &[("authorization", &login)]).ok();
    eventually("the gate serves", pull);
    registry.take_requests();

    let blob = format!("/v2/auth/blobs/{}", digest(&module));
    let paths =
        ["/v2/auth/manifests/current", &blob, "/modules/auth.wasm", "/v2/auth/tags/list?n=1"];
    let words =
        ["/../", "%2e", "/v1/plugins", "\r\n", "-", ",", "99999999999999999999", "HEAD", "PUT"];
    let has = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|it| it == part);
    let mut modules = 0;
    for mut case in fuzz::cases(1000) {
        let range = case.pick(&["", "range: bytes=0-99\r\n", "range: bytes=-9999\r\n"]);
        let request = format!(
            "GET {} HTTP/1.1\r\nhost: a\r\nauthorization: {login}\r\n{range}connection: close\r\n\r\n",
            case.pick(&paths)
        );
        let request = case.mutate(request.as_bytes(), &words);
        let (mut stream, mut response) = (TcpStream::connect(sidecar.gate()).unwrap(), Vec::new());
        stream.write_all(&request).unwrap();
        // The gate would wait for the rest of any other request, or for another one.
        if !request.ends_with(b"\r\nconnection: close\r\n\r\n")
            || has(&request[..request.len() - 4], b"\n\r\n")
        {
            let _ = stream.shutdown(Shutdown::Write);
        }
        let _ = stream.read_to_end(&mut response);
        let has_login = has(&request, login["Basic ".len()..].trim_end_matches('=').as_bytes());
        assert!(has_login || !response.starts_with(b"HTTP/1.1 2"), "{}", request.escape_ascii());
        assert!(!has(&response, b"plugin-secret") && !has(&response, registry.host().as_bytes()));
        modules += usize::from(has(&response, b"\0asm"));
    }
    assert!(modules > 0 && registry.take_requests().is_empty());
    assert_eq!(pull(), Some(module));
    assert!(!sidecar.process.log().contains("panicked"));
}
