//! Host functions for HTTP, gRPC and other outbound calls. A call is never sent. An HTTP call is
//! kept for the trial to answer, and any other gets no answer.

use std::time::Duration;

use super::{
    call::{CallError, CallResult, HostCall},
    header_maps::header_name,
};
use crate::trial::state::OutboundCall;

pub(super) fn http(call: &mut HostCall<'_>) -> CallResult {
    let names: Vec<_> = call.arg_pairs(2)?.into_iter().map(|(name, _)| header_name(name)).collect();
    let has = |wanted: &str| names.iter().any(|name| name == wanted.as_bytes());
    if ![":method", ":path", ":authority"].into_iter().all(has) {
        return Err(CallError::BAD_ARGUMENT);
    }
    let (cluster, timeout) = (call.arg_bytes(0)?, Duration::from_millis(call.arg_u32(8).into()));
    begin(call)?;
    let state = call.state();
    let (token, is_for_stream) = (state.outbound_calls, state.serves_stream);
    state.calls.push_back(OutboundCall {
        token,
        cluster,
        timeout,
        is_for_stream,
        is_awaited: false,
    });
    Ok(())
}

pub(super) fn unanswered(call: &mut HostCall<'_>) -> CallResult {
    call.state().unanswerable += 1;
    begin(call)
}

/// Starts a call, and writes its token to the address in the last argument.
fn begin(call: &mut HostCall<'_>) -> CallResult {
    call.note_simulated_answer("an outbound call, which gets no answer", b"");
    let token = call.state().outbound_calls.saturating_add(1);
    call.state().outbound_calls = token;
    call.state().awaited_answers += 1;
    call.write_output(call.arguments.len().saturating_sub(1), token.to_le_bytes())
}

pub(super) fn send(call: &mut HostCall<'_>) -> CallResult {
    check_token(call)?;
    call.state().unanswerable += 1;
    call.state().awaited_answers += 1;
    Ok(())
}

pub(super) fn check_token(call: &mut HostCall<'_>) -> CallResult {
    let is_known = (1..=call.state().outbound_calls).contains(&call.arg_u32(0));
    if is_known { Ok(()) } else { Err(CallError::NOT_FOUND) }
}

pub(super) fn status(call: &mut HostCall<'_>) -> CallResult {
    call.write_output(0, [0; 4])?;
    call.return_bytes(1, &[])
}

/// The proxy's build decides which foreign functions exist. Here each succeeds with an empty
/// result.
pub(super) fn foreign(call: &mut HostCall<'_>) -> CallResult {
    let name = call.arg_bytes(0)?;
    call.note_simulated_answer("the foreign function", &name);
    // A null pointer means that the result is not wanted.
    [4, 5].into_iter().try_for_each(|index| match call.arg_u32(index) {
        0 => Ok(()),
        _ => call.write_output(index, [0; 4]),
    })
}
