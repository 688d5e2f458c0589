//! Logs, time, contexts, and what becomes of a stream.

use std::time::{Duration, SystemTime};

use super::call::{Call, Outcome, Stop};
use crate::trial::state::{Pairs, ROOT, Reply, STREAM, World};

pub(super) fn log(call: &mut Call<'_>) -> Outcome {
    const LEVELS: [&str; 6] = ["trace", "debug", "info", "warn", "error", "critical"];
    let level = LEVELS.get(call.word(0) as usize).ok_or(Stop::BAD_ARGUMENT)?;
    let (message, state) = call.view(call.word(1), call.word(2))?;
    state.world.journal.log(level, message);
    Ok(())
}

pub(super) fn log_level(call: &mut Call<'_>) -> Outcome {
    const INFO: u32 = 2;
    call.doubt("the log level", b"");
    call.put(0, INFO.to_le_bytes())
}

pub(super) fn time(call: &mut Call<'_>) -> Outcome {
    let now = wall_clock(&call.state().world);
    call.put(0, now.to_le_bytes())
}

pub(super) fn wall_clock(world: &World) -> u64 {
    let began = world.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (began + world.elapsed()).as_nanos() as u64
}

pub(super) fn set_tick(call: &mut Call<'_>) -> Outcome {
    let period = Duration::from_millis(call.word(0).into());
    call.state().tick = Some(period).filter(|period| !period.is_zero());
    Ok(())
}

pub(super) fn set_context(call: &mut Call<'_>) -> Outcome {
    match (call.word(0), call.state()) {
        (0, _) => {}
        (ROOT, state) => state.context = ROOT,
        (STREAM, state) if state.stream.is_some() => state.context = STREAM,
        _ => return Err(Stop::BAD_ARGUMENT),
    }
    Ok(())
}

pub(super) fn reply(call: &mut Call<'_>) -> Outcome {
    let (status, body) = (call.word(0), call.bytes(3)?);
    let mut headers: Pairs = vec![(":status".into(), status.to_string().into())];
    headers.extend(call.pairs(5)?);
    if !body.is_empty() {
        headers.push(("content-length".into(), body.len().to_string().into()));
        headers.push(("content-type".into(), "text/plain".into()));
    }
    // A connection has no replies.
    if let Some(stream) = call.state().current_stream().filter(|stream| stream.maps[0].is_some()) {
        stream.reply.get_or_insert(Reply { status, headers, body });
    }
    Ok(())
}

pub(super) fn resume(call: &mut Call<'_>, stream_type: u32) -> Outcome {
    match stream_type {
        ..UPSTREAM => {}
        UPSTREAM => return Err(Stop::UNIMPLEMENTED),
        _ => return Err(Stop::BAD_ARGUMENT),
    }
    if let Some(stream) = call.state().current_stream()
        && let Some(resumed) = stream.resumed.get_mut(stream_type as usize)
    {
        *resumed = true;
    }
    Ok(())
}

pub(super) fn close(call: &mut Call<'_>) -> Outcome {
    if call.word(0) > UPSTREAM {
        return Err(Stop::BAD_ARGUMENT);
    }
    if let Some(stream) = call.state().current_stream() {
        stream.is_closed = true;
    }
    Ok(())
}

/// The last of the four kinds of stream.
const UPSTREAM: u32 = 3;
