//! Host functions for metrics.

use super::call::{CallError, CallResult, HostCall};

pub(super) fn define(call: &mut HostCall<'_>) -> CallResult {
    let (kind, _name) = (call.arg_u32(0), call.arg_bytes(1)?);
    if kind > HISTOGRAM {
        return Err(CallError::BAD_ARGUMENT);
    }
    call.state().metrics.push((kind, 0));
    let id = call.state().metrics.len() as u32;
    call.write_output(3, id.to_le_bytes())
}

pub(super) fn increment(call: &mut HostCall<'_>) -> CallResult {
    match (call.arg_i64(1), metric(call)?) {
        (..=0, (COUNTER, _)) | (_, (HISTOGRAM, _)) => return Err(CallError::BAD_ARGUMENT),
        (offset, (_, value)) => *value = value.wrapping_add_signed(offset),
    }
    Ok(())
}

pub(super) fn record(call: &mut HostCall<'_>) -> CallResult {
    let recorded = call.arg_i64(1).cast_unsigned();
    let (kind, value) = metric(call)?;
    *value = if *kind == COUNTER { value.wrapping_add(recorded) } else { recorded };
    Ok(())
}

pub(super) fn get(call: &mut HostCall<'_>) -> CallResult {
    let (kind, value) = *metric(call)?;
    if kind == HISTOGRAM {
        return Err(CallError::BAD_ARGUMENT);
    }
    call.note_simulated_answer("the value of a metric", b"");
    call.write_output(1, value.to_le_bytes())
}

fn metric<'a>(call: &'a mut HostCall<'_>) -> CallResult<&'a mut (u32, u64)> {
    let index = call.arg_u32(0).wrapping_sub(1) as usize;
    call.state().metrics.get_mut(index).ok_or(CallError::NOT_FOUND)
}

const COUNTER: u32 = 0;
const HISTOGRAM: u32 = 2;
