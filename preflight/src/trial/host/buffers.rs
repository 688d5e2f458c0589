//! Host functions for buffers: HTTP bodies, a connection's data, and the configurations.

use super::call::{CallError, CallResult, HostCall, byte_range};

pub(super) fn get(call: &mut HostCall<'_>) -> CallResult {
    let (wanted, bytes) = (byte_range(call.arg_u32(1), call.arg_u32(2)), contents(call)?);
    let bytes = bytes.get(wanted.start..wanted.end.min(bytes.len())).unwrap_or_default().to_vec();
    call.return_bytes(3, &bytes)
}

pub(super) fn status(call: &mut HostCall<'_>) -> CallResult {
    let size = contents(call)?.len() as u32;
    call.write_output(1, size.to_le_bytes())?;
    call.write_output(2, [0; 4])
}

pub(super) fn set(call: &mut HostCall<'_>) -> CallResult {
    let (index, replaced, bytes) =
        (call.arg_u32(0), byte_range(call.arg_u32(1), call.arg_u32(2)), call.arg_bytes(3)?);
    let Some(buffer) = stream_buffer(call, index) else {
        return contents(call).and(Err(CallError::BAD_ARGUMENT));
    };
    if replaced.start == 0 {
        buffer.splice(..replaced.end.min(buffer.len()), bytes);
    } else if replaced.start >= buffer.len() {
        buffer.extend(bytes);
    } else {
        call.note_simulated_answer("the length of the body or data", b"");
        return Err(CallError::BAD_ARGUMENT);
    }
    Ok(())
}

/// In ABI 0.1.0, this one function returns both the VM's and the plugin's configuration.
pub(super) fn configuration(call: &mut HostCall<'_>) -> CallResult {
    let state = call.state();
    let plugin = &state.host.plugin;
    let text = if state.is_configuration_readable {
        &plugin.configuration
    } else {
        &plugin.vm_configuration
    };
    let text = text.clone();
    call.return_bytes(0, &text)
}

fn contents<'a>(call: &'a mut HostCall<'_>) -> CallResult<&'a [u8]> {
    const HTTP_CALL_RESPONSE: u32 = 4;
    const VM_CONFIGURATION: u32 = 6;
    const PLUGIN_CONFIGURATION: u32 = 7;
    const LAST: u32 = 8;
    let index = call.arg_u32(0);
    if stream_buffer(call, index).is_some() {
        let what = ["the request's body", "the response's body"].get(index as usize);
        call.note_simulated_answer(what.unwrap_or(&"the connection's data"), b"");
        return Ok(stream_buffer(call, index).map_or(&[], |bytes| bytes));
    }
    let state = call.state();
    match index {
        VM_CONFIGURATION => Ok(&state.host.plugin.vm_configuration),
        PLUGIN_CONFIGURATION if state.is_configuration_readable => {
            Ok(&state.host.plugin.configuration)
        }
        PLUGIN_CONFIGURATION => Err(CallError::NOT_FOUND),
        HTTP_CALL_RESPONSE => {
            let body = state.call_response.as_ref().and_then(|response| response.chunks.first());
            body.map(Vec::as_slice).ok_or(CallError::NOT_FOUND)
        }
        ..=LAST => Ok(&[]),
        _ => Err(CallError::BAD_ARGUMENT),
    }
}

fn stream_buffer<'a>(call: &'a mut HostCall<'_>, index: u32) -> Option<&'a mut Vec<u8>> {
    call.state().current_stream()?.buffers.get_mut(index as usize)?.as_mut()
}
