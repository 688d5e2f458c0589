//! Calls that leave the plugin. They are accepted, go nowhere, and are never answered.

use super::{
    call::{Call, Outcome, Stop},
    maps::header_name,
};

pub(super) fn http(call: &mut Call<'_>) -> Outcome {
    let names: Vec<_> = call.pairs(2)?.into_iter().map(|(name, _)| header_name(name)).collect();
    let has = |wanted: &str| names.iter().any(|name| name == wanted.as_bytes());
    if ![":method", ":path", ":authority"].into_iter().all(has) {
        return Err(Stop::BAD_ARGUMENT);
    }
    begin(call)
}

/// The token goes where the last argument points.
pub(super) fn begin(call: &mut Call<'_>) -> Outcome {
    call.doubt("an outbound call, which gets no answer", b"");
    let token = call.state().outbound_calls.saturating_add(1);
    call.state().outbound_calls = token;
    call.state().awaited_answers += 1;
    call.put(call.arguments.len().saturating_sub(1), token.to_le_bytes())
}

pub(super) fn send(call: &mut Call<'_>) -> Outcome {
    follow_up(call)?;
    call.state().awaited_answers += 1;
    Ok(())
}

pub(super) fn follow_up(call: &mut Call<'_>) -> Outcome {
    let is_known = (1..=call.state().outbound_calls).contains(&call.word(0));
    if is_known { Ok(()) } else { Err(Stop::NOT_FOUND) }
}

pub(super) fn status(call: &mut Call<'_>) -> Outcome {
    call.put(0, [0; 4])?;
    call.give(1, &[])
}

/// Which there are depends on the proxy's build. Each succeeds here, with an empty result.
pub(super) fn foreign(call: &mut Call<'_>) -> Outcome {
    let name = call.bytes(0)?;
    call.doubt("the foreign function", &name);
    // A null pointer means that the result is not wanted.
    [4, 5].into_iter().try_for_each(|index| match call.word(index) {
        0 => Ok(()),
        _ => call.put(index, [0; 4]),
    })
}
