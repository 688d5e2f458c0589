//! Bodies, a connection's data, and configuration.

use super::call::{Call, Outcome, Stop, span};

pub(super) fn get(call: &mut Call<'_>) -> Outcome {
    let (bytes, wanted) = (contents(call)?, span(call.word(1), call.word(2)));
    call.give(3, bytes.get(wanted.start..wanted.end.min(bytes.len())).unwrap_or_default())
}

pub(super) fn status(call: &mut Call<'_>) -> Outcome {
    let size = contents(call)?.len() as u32;
    call.put(1, size.to_le_bytes())?;
    call.put(2, [0; 4])
}

pub(super) fn set(call: &mut Call<'_>) -> Outcome {
    let (index, replaced, bytes) = (call.word(0), span(call.word(1), call.word(2)), call.bytes(3)?);
    let Some(buffer) = traffic(call, index) else {
        return contents(call).and(Err(Stop::BAD_ARGUMENT));
    };
    if replaced.start == 0 {
        buffer.splice(..replaced.end.min(buffer.len()), bytes);
    } else if replaced.start >= buffer.len() {
        buffer.extend(bytes);
    } else {
        call.doubt("the length of the body or data", b"");
        return Err(Stop::BAD_ARGUMENT);
    }
    Ok(())
}

/// ABI 0.1.0 has one function for both.
pub(super) fn configuration(call: &mut Call<'_>) -> Outcome {
    let state = call.state();
    let plugin = &state.world.plugin;
    let text =
        if state.offers_configuration { &plugin.configuration } else { &plugin.vm_configuration };
    let text = text.clone();
    call.give(0, &text)
}

fn contents(call: &mut Call<'_>) -> Outcome<Vec<u8>> {
    const HTTP_CALL_RESPONSE: u32 = 4;
    const VM_CONFIGURATION: u32 = 6;
    const PLUGIN_CONFIGURATION: u32 = 7;
    const LAST: u32 = 8;
    let index = call.word(0);
    if let Some(bytes) = traffic(call, index).cloned() {
        let what = ["the request's body", "the response's body"].get(index as usize);
        call.doubt(what.unwrap_or(&"the connection's data"), b"");
        return Ok(bytes);
    }
    let state = call.state();
    match index {
        VM_CONFIGURATION => Ok(state.world.plugin.vm_configuration.clone()),
        PLUGIN_CONFIGURATION if state.offers_configuration => {
            Ok(state.world.plugin.configuration.clone())
        }
        PLUGIN_CONFIGURATION | HTTP_CALL_RESPONSE => Err(Stop::NOT_FOUND),
        ..=LAST => Ok(Vec::new()),
        _ => Err(Stop::BAD_ARGUMENT),
    }
}

fn traffic<'a>(call: &'a mut Call<'_>, index: u32) -> Option<&'a mut Vec<u8>> {
    call.state().current_stream()?.buffers.get_mut(index as usize)?.as_mut()
}
