//! A blocking HTTP client that sends exactly what it is told to.

use std::{
    io::{self, BufReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
};

use crate::server::{Response, read_head};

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
    let mut head = format!("{method} {target} HTTP/1.1\r\nconnection: close\r\n");
    let host = [("host", "localhost")]
        .into_iter()
        .filter(|_| headers.iter().all(|(name, _)| *name != "host"));
    head.extend(
        host.chain(headers.iter().copied()).map(|(name, value)| format!("{name}: {value}\r\n")),
    );
    head += "\r\n";
    match address.strip_prefix("unix:") {
        Some(path) => exchange(UnixStream::connect(path)?, &head),
        None => exchange(TcpStream::connect(address)?, &head),
    }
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
    Ok(Response { headers, ..Response::new(status.parse().unwrap(), body) })
}
