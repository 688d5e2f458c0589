//! The gate's bounds on headers and connections.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use super::*;

#[test]
fn large_headers_are_refused_and_a_tls_client_is_told_that_this_is_http() {
    let (_home, _registry, sidecar) = serving(&plugin("one"), "");
    let answer_to = |request: &[u8]| {
        let (mut stream, mut start) = (TcpStream::connect(sidecar.gate()).unwrap(), [0; 12]);
        stream.write_all(request).unwrap();
        stream.read_exact(&mut start).unwrap();
        String::from_utf8_lossy(&start).into_owned()
    };
    let padded = |size| format!("GET /v2/ HTTP/1.1\r\nx-padding: {}\r\n\r\n", "a".repeat(size));
    assert_eq!(answer_to(padded(8_000).as_bytes()), "HTTP/1.1 200");
    assert_eq!(answer_to(padded(40_000).as_bytes()), "HTTP/1.1 431");
    // Istio and Envoy Gateway try TLS first, and fall back only on such an answer.
    assert_eq!(answer_to(b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03"), "HTTP/1.1 400");
}

#[test]
fn silent_clients_use_up_neither_the_gate_nor_the_files_that_a_release_needs() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], OPEN_GATE);
    let serve =
        ["-c", r#"ulimit -n 256; exec "$0" serve -c larder.yaml"#, env!("CARGO_BIN_EXE_larder")];
    let sidecar = Sidecar::start(home.command("sh").args(serve));
    let _silent: Vec<_> = (0..300).map(|_| TcpStream::connect(sidecar.gate()).unwrap()).collect();

    registry.push("auth:v1", &plugin("two"));
    assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(plugin("two")));
    assert_eq!(current(&sidecar), Some(plugin("two")));
    assert!(larder_testkit::process::open_files(sidecar.process.id()) < 128);
}
