//! A blocking HTTP client that sends exactly what it is told to.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    sync::mpsc,
    thread,
};

use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::{
    certs::{Identity, provider},
    server::{Response, read_head},
};

/// `address` is `host:port` or `unix:PATH`.
#[track_caller]
pub fn get(address: &str, target: &str) -> Response {
    send(address, "GET", target, &[]).unwrap()
}

pub fn send(
    address: &str,
    method: &str,
    target: &str,
    headers: &[(&str, &str)],
) -> io::Result<Response> {
    send_with_body(address, method, target, headers, "")
}

#[track_caller]
pub fn post(address: &str, target: &str, body: &str) -> Response {
    let length = body.len().to_string();
    send_with_body(address, "POST", target, &[("content-length", &length)], body).unwrap()
}

fn send_with_body(
    address: &str,
    method: &str,
    target: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> io::Result<Response> {
    let mut head = format!("{method} {target} HTTP/1.1\r\nconnection: close\r\n");
    let host = [("host", "localhost")]
        .into_iter()
        .filter(|_| headers.iter().all(|(name, _)| *name != "host"));
    head.extend(
        host.chain(headers.iter().copied()).map(|(name, value)| format!("{name}: {value}\r\n")),
    );
    head += &format!("\r\n{body}");
    match address.strip_prefix("unix:") {
        Some(path) => exchange(UnixStream::connect(path)?, &head),
        None => exchange(TcpStream::connect(address)?, &head),
    }
}

/// Sends one request from `count` clients at once, and returns the responses as they arrive.
pub fn send_concurrently(
    address: &str,
    method: &str,
    target: &str,
    count: usize,
) -> mpsc::Receiver<Response> {
    let (sender, answers) = mpsc::channel();
    for _ in 0..count {
        let (sender, [address, method, target]) =
            (sender.clone(), [address, method, target].map(str::to_owned));
        thread::spawn(move || send(&address, &method, &target, &[]).map(|it| sender.send(it).ok()));
    }
    answers
}

/// A connection that is kept alive for one request after another.
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    #[track_caller]
    pub fn open(address: &str) -> Self {
        Self(BufReader::new(TcpStream::connect(address).unwrap()))
    }

    #[track_caller]
    pub fn get(&mut self, target: &str) -> Response {
        self.get_with(target, &[])
    }

    #[track_caller]
    pub fn get_with(&mut self, target: &str, headers: &[(&str, &str)]) -> Response {
        let more: String =
            headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("GET {target} HTTP/1.1\r\nhost: localhost\r\n{more}\r\n");
        self.0.get_mut().write_all(head.as_bytes()).unwrap();
        read_response(&mut self.0).unwrap()
    }
}

/// Reads one response from a connection that stays open.
pub fn read_response(stream: &mut impl BufRead) -> io::Result<Response> {
    let ([_, status], headers) = read_head(stream)?;
    let mut response = Response { headers, ..Response::new(status.parse().unwrap(), "") };
    if response.header("transfer-encoding") == Some("chunked") {
        let mut chunks = Vec::new();
        while stream.read_until(b'\n', &mut chunks)? > 0 && !chunks.ends_with(b"0\r\n\r\n") {}
        response.body = join_chunks(&chunks).ok_or(io::ErrorKind::UnexpectedEof)?;
    } else {
        response
            .body
            .resize(response.header("content-length").map_or(0, |it| it.parse().unwrap()), 0);
        stream.read_exact(&mut response.body)?;
    }
    Ok(response)
}

/// Whether the server would keep the connection after a GET of `/`, which must succeed.
#[track_caller]
pub fn keeps_alive(address: &str) -> bool {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    let ([_, status], headers) = read_head(&mut BufReader::new(stream)).unwrap();
    assert_eq!(status, "200");
    !headers.contains(&("connection".into(), "close".into()))
}

/// Sends a whole `request` to a port of 127.0.0.1.
pub fn send_over_tls(port: u16, authority: &Identity, request: &str) -> io::Result<Response> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = builder.with_root_certificates(authority.roots()).with_no_client_auth();
    let tls = ClientConnection::new(config.into(), "127.0.0.1".try_into().unwrap()).unwrap();
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true)?;
    exchange(StreamOwned::new(tls, stream), request)
}

pub fn query(parameters: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish()
}

fn exchange(mut stream: impl Read + Write, head: &str) -> io::Result<Response> {
    stream.write_all(head.as_bytes())?;
    let mut stream = BufReader::new(stream);
    let ([_, status], headers) = read_head(&mut stream)?;
    let mut body = Vec::new();
    stream.read_to_end(&mut body)?;
    if !body.is_empty() && headers.contains(&("transfer-encoding".into(), "chunked".into())) {
        body = join_chunks(&body).ok_or(io::ErrorKind::UnexpectedEof)?;
    }
    Ok(Response { headers, ..Response::new(status.parse().unwrap(), body) })
}

fn join_chunks(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let (line, tail) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')? + 1);
        let size = usize::from_str_radix(str::from_utf8(line).ok()?.trim(), 16).ok()?;
        if size == 0 {
            return Some(body);
        }
        body.extend(tail.get(..size)?);
        rest = tail.get(size + 2..)?;
    }
}
