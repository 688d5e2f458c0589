//! Host functions for logging, time and contexts, and for answering, resuming or closing a stream.

use std::time::Duration;

use super::{
    call::{CallError, CallResult, HostCall},
    header_maps::header_name,
};
use crate::trial::state::{LocalReply, ROOT};

pub(super) fn log(call: &mut HostCall<'_>) -> CallResult {
    const LEVELS: [&str; 6] = ["trace", "debug", "info", "warn", "error", "critical"];
    let level = LEVELS.get(call.arg_u32(0) as usize).ok_or(CallError::BAD_ARGUMENT)?;
    let (message, state) = call.memory_slice(call.arg_u32(1), call.arg_u32(2))?;
    state.host.log.add_message(level, message);
    Ok(())
}

pub(super) fn log_level(call: &mut HostCall<'_>) -> CallResult {
    const INFO: u32 = 2;
    call.note_simulated_answer("the log level", b"");
    call.write_output(0, INFO.to_le_bytes())
}

pub(super) fn time(call: &mut HostCall<'_>) -> CallResult {
    let now = call.state().host.clock.now();
    call.write_output(0, now.to_le_bytes())
}

pub(super) fn set_tick(call: &mut HostCall<'_>) -> CallResult {
    let period = Duration::from_millis(call.arg_u32(0).into());
    call.state().tick = Some(period).filter(|period| !period.is_zero());
    Ok(())
}

pub(super) fn set_context(call: &mut HostCall<'_>) -> CallResult {
    match (call.arg_u32(0), call.state()) {
        (0, _) => {}
        (ROOT, state) => state.context = ROOT,
        (id, state) if state.stream.as_ref().is_some_and(|it| it.id == id) => state.context = id,
        _ => return Err(CallError::BAD_ARGUMENT),
    }
    Ok(())
}

pub(super) fn reply(call: &mut HostCall<'_>) -> CallResult {
    let (status, body) = (call.arg_u32(0), call.arg_bytes(3)?);
    let headers = call.arg_pairs(5)?.into_iter();
    let headers = headers.map(|(name, value)| (header_name(name), value)).collect();
    // SDKs pass -1 for no status.
    let grpc_status = Some(call.arg_u32(7)).filter(|code| *code <= 16);
    // Only an HTTP stream can be answered, and only that kind has request headers.
    if let Some(stream) = call.state().current_stream().filter(|stream| stream.maps[0].is_some()) {
        stream.reply.get_or_insert(LocalReply { status, grpc_status, headers, body });
    }
    Ok(())
}

pub(super) fn resume(call: &mut HostCall<'_>, stream_type: u32) -> CallResult {
    match stream_type {
        ..UPSTREAM => {}
        UPSTREAM => return Err(CallError::UNIMPLEMENTED),
        _ => return Err(CallError::BAD_ARGUMENT),
    }
    if let Some(stream) = call.state().current_stream()
        && let Some(resumed) = stream.resumed.get_mut(stream_type as usize)
    {
        *resumed = true;
        // Resuming either direction of HTTP makes the request's maps inaccessible at once.
        stream.open[..2].fill(false);
    }
    Ok(())
}

pub(super) fn close(call: &mut HostCall<'_>) -> CallResult {
    if call.arg_u32(0) > UPSTREAM {
        return Err(CallError::BAD_ARGUMENT);
    }
    if let Some(stream) = call.state().current_stream() {
        stream.is_closed = true;
    }
    Ok(())
}

/// The highest of the ABI's four stream types.
const UPSTREAM: u32 = 3;
