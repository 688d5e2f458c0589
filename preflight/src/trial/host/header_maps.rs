//! Host functions for headers and trailers.

use super::call::{CallError, CallResult, HostCall, encode};
use crate::{
    interface::abi::Abi,
    trial::message::{Pairs, value_of},
};

pub(super) fn get(call: &mut HostCall<'_>) -> CallResult {
    let name = header_name(call.arg_bytes(1)?);
    let is_logging = call.state().current_stream().is_some_and(|stream| stream.is_logging);
    let value = match read(call, &name)? {
        Some(map) => value_of(&map, &name).map(<[u8]>::to_vec),
        None if is_logging => None,
        None => return Err(CallError::BAD_ARGUMENT),
    };
    let is_missed = value.is_none() && call.arg_u32(0) == 0 && name.len() <= MAX_MISSED_NAME;
    let missed = &mut call.state().missed_headers;
    if is_missed && missed.len() < MAX_MISSED_HEADERS {
        missed.extend(String::from_utf8(name));
    }
    let absent = (call.state().abi == Abi::V0_1_0).then(Vec::new);
    call.return_bytes(3, &value.or(absent).ok_or(CallError::NOT_FOUND)?)
}

pub(super) fn get_all(call: &mut HostCall<'_>) -> CallResult {
    let map = read(call, b"map")?.filter(|map| !map.is_empty());
    call.return_bytes(1, &map.as_ref().map(encode).unwrap_or_default())
}

pub(super) fn size(call: &mut HostCall<'_>) -> CallResult {
    let size: usize = writable(call)?.iter().map(|(name, value)| name.len() + value.len()).sum();
    call.note_simulated_answer("the size of the headers", b"");
    call.write_output(1, (size as u32).to_le_bytes())
}

pub(super) fn set_all(call: &mut HostCall<'_>) -> CallResult {
    let pairs = call.arg_pairs(1)?.into_iter().map(|(name, value)| (header_name(name), value));
    *writable(call)? = pairs.collect();
    Ok(())
}

pub(super) fn add(call: &mut HostCall<'_>) -> CallResult {
    let pair = (header_name(call.arg_bytes(1)?), call.arg_bytes(3)?);
    writable(call)?.push(pair);
    Ok(())
}

pub(super) fn replace(call: &mut HostCall<'_>) -> CallResult {
    remove(call).and_then(|()| add(call))
}

pub(super) fn remove(call: &mut HostCall<'_>) -> CallResult {
    let unwanted = header_name(call.arg_bytes(1)?);
    writable(call)?.retain(|(name, _)| *name != unwanted);
    Ok(())
}

pub(super) fn header_name(mut name: Vec<u8>) -> Vec<u8> {
    name.make_ascii_lowercase();
    if name == b"host" { b":authority".into() } else { name }
}

/// `None` if the map cannot be read now.
fn read(call: &mut HostCall<'_>, name: &[u8]) -> CallResult<Option<Pairs>> {
    const MAPS: [&str; 4] = [
        "the request header",
        "the request trailer",
        "the response header",
        "the response trailer",
    ];
    let index = call.arg_u32(0) as usize;
    if index > CALL_TRAILERS {
        return Err(CallError::BAD_ARGUMENT);
    }
    if let Some(response) = &call.state().call_response {
        match index {
            CALL_HEADERS => return Ok(Some(response.headers.clone())),
            CALL_TRAILERS => return Ok(Some(response.trailers.clone()).filter(|it| !it.is_empty())),
            _ => {}
        }
    }
    let Some((stream, what)) = call.state().current_stream().zip(MAPS.get(index)) else {
        return Ok(None);
    };
    let map = stream.readable(index).cloned();
    // Headers that were already forwarded are unreadable in Envoy too, whatever the traffic, so
    // that answer is not a simulated one.
    if map.is_some() || stream.is_logging || is_trailers(index) {
        call.note_simulated_answer(what, name);
    }
    Ok(map)
}

fn writable<'a>(call: &'a mut HostCall<'_>) -> CallResult<&'a mut Pairs> {
    let index = call.arg_u32(0) as usize;
    let stream = call.state().current_stream().ok_or(CallError::BAD_ARGUMENT)?;
    // A plugin may add trailers while it handles the last chunk of a body.
    if is_trailers(index) && stream.is_at_end && stream.buffers[index / 2].is_some() {
        stream.maps[index].get_or_insert_default();
        stream.open[index] = true;
    }
    let map = stream.maps.get_mut(index).filter(|_| stream.open[index]);
    map.and_then(Option::as_mut).ok_or(CallError::BAD_ARGUMENT)
}

fn is_trailers(index: usize) -> bool {
    matches!(index, 1 | 3)
}

/// Maps 4 and 5 hold the answer to a gRPC call, which a trial never delivers.
const CALL_HEADERS: usize = 6;
const CALL_TRAILERS: usize = 7;
const MAX_MISSED_HEADERS: usize = 8;
const MAX_MISSED_NAME: usize = 100;
