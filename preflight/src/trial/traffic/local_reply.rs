//! The response that Envoy makes of a plugin's own answer.

use crate::trial::{message::Message, state::LocalReply};

pub(super) fn render(reply: LocalReply, request: &Message) -> Message {
    let LocalReply { status, grpc_status, headers, body } = reply;
    let mut response = Message::response(status);
    response.headers.extend(headers);
    response.headers.retain(|(name, _)| name != b"content-length");
    let content_type = request.header("content-type").unwrap_or_default();
    if content_type == b"application/grpc" || content_type.starts_with(b"application/grpc+") {
        let code = grpc_status.unwrap_or_else(|| grpc_status_of(status));
        let response = response.with(":status", "200").with("content-type", "application/grpc");
        let response = response.with("grpc-status", code.to_string());
        return if body.is_empty() { response } else { response.with("grpc-message", body) };
    }
    if body.is_empty() {
        response.headers.retain(|(name, _)| name != b"content-type");
        return response;
    }
    response = response.with("content-length", body.len().to_string());
    if response.header("content-type").is_none() {
        response = response.with("content-type", "text/plain");
    }
    response.chunks.extend((request.header(":method") != Some(b"HEAD")).then_some(body));
    response
}

fn grpc_status_of(http_status: u32) -> u32 {
    match http_status {
        400 => 13,
        401 => 16,
        403 => 7,
        404 => 12,
        429 | 502..=504 => 14,
        _ => 2,
    }
}
