use super::call::{Call, Outcome, Stop};

pub(super) fn define(call: &mut Call<'_>) -> Outcome {
    let (kind, _name) = (call.word(0), call.bytes(1)?);
    if kind > HISTOGRAM {
        return Err(Stop::BAD_ARGUMENT);
    }
    call.state().metrics.push((kind, 0));
    let id = call.state().metrics.len() as u32;
    call.put(3, id.to_le_bytes())
}

pub(super) fn increment(call: &mut Call<'_>) -> Outcome {
    match (call.long(1), metric(call)?) {
        (..=0, (COUNTER, _)) | (_, (HISTOGRAM, _)) => return Err(Stop::BAD_ARGUMENT),
        (offset, (_, value)) => *value = value.wrapping_add_signed(offset),
    }
    Ok(())
}

pub(super) fn record(call: &mut Call<'_>) -> Outcome {
    let recorded = call.long(1).cast_unsigned();
    let (kind, value) = metric(call)?;
    *value = if *kind == COUNTER { value.wrapping_add(recorded) } else { recorded };
    Ok(())
}

pub(super) fn get(call: &mut Call<'_>) -> Outcome {
    let (kind, value) = *metric(call)?;
    if kind == HISTOGRAM {
        return Err(Stop::BAD_ARGUMENT);
    }
    call.doubt("the value of a metric", b"");
    call.put(1, value.to_le_bytes())
}

fn metric<'a>(call: &'a mut Call<'_>) -> Outcome<&'a mut (u32, u64)> {
    let index = call.word(0).wrapping_sub(1) as usize;
    call.state().metrics.get_mut(index).ok_or(Stop::NOT_FOUND)
}

const COUNTER: u32 = 0;
const HISTOGRAM: u32 = 2;
