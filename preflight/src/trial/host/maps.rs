//! Headers and trailers.

use super::call::{Call, Outcome, Stop, encode};
use crate::{Abi, trial::state::Pairs};

pub(super) fn get(call: &mut Call<'_>) -> Outcome {
    let name = header_name(call.bytes(1)?);
    let is_logging = call.state().current_stream().is_some_and(|stream| stream.is_logging);
    let value = match read(call, &name)? {
        Some(map) => value_of(&map, &name).map(<[u8]>::to_vec),
        None if is_logging => None,
        None => return Err(Stop::BAD_ARGUMENT),
    };
    let absent = (call.state().abi == Abi::V0_1_0).then(Vec::new);
    call.give(3, &value.or(absent).ok_or(Stop::NOT_FOUND)?)
}

pub(super) fn get_all(call: &mut Call<'_>) -> Outcome {
    let map = read(call, b"map")?.filter(|map| !map.is_empty());
    call.give(1, &map.as_ref().map(encode).unwrap_or_default())
}

pub(super) fn size(call: &mut Call<'_>) -> Outcome {
    let size: usize = writable(call)?.iter().map(|(name, value)| name.len() + value.len()).sum();
    call.doubt("the size of the headers", b"");
    call.put(1, (size as u32).to_le_bytes())
}

pub(super) fn set_all(call: &mut Call<'_>) -> Outcome {
    let pairs = call.pairs(1)?.into_iter().map(|(name, value)| (header_name(name), value));
    *writable(call)? = pairs.collect();
    Ok(())
}

pub(super) fn add(call: &mut Call<'_>) -> Outcome {
    let pair = (header_name(call.bytes(1)?), call.bytes(3)?);
    writable(call)?.push(pair);
    Ok(())
}

pub(super) fn replace(call: &mut Call<'_>) -> Outcome {
    remove(call).and_then(|()| add(call))
}

pub(super) fn remove(call: &mut Call<'_>) -> Outcome {
    let unwanted = header_name(call.bytes(1)?);
    writable(call)?.retain(|(name, _)| *name != unwanted);
    Ok(())
}

pub(super) fn value_of<'a>(map: &'a Pairs, wanted: &[u8]) -> Option<&'a [u8]> {
    map.iter().find(|(name, _)| name == wanted).map(|(_, value)| &value[..])
}

pub(super) fn header_name(mut name: Vec<u8>) -> Vec<u8> {
    name.make_ascii_lowercase();
    if name == b"host" { b":authority".into() } else { name }
}

/// `None` if the map cannot be read now.
fn read(call: &mut Call<'_>, name: &[u8]) -> Outcome<Option<Pairs>> {
    const MAPS: [&str; 4] = [
        "the request header",
        "the request trailer",
        "the response header",
        "the response trailer",
    ];
    let index = call.word(0) as usize;
    if index > LAST_MAP {
        return Err(Stop::BAD_ARGUMENT);
    }
    let Some((stream, what)) = call.state().current_stream().zip(MAPS.get(index)) else {
        return Ok(None);
    };
    let map = stream.readable(index).cloned();
    // Headers that have passed are out of reach whatever the traffic, so that is no doubt.
    if map.is_some() || stream.is_logging || is_trailers(index) {
        call.doubt(what, name);
    }
    Ok(map)
}

fn writable<'a>(call: &'a mut Call<'_>) -> Outcome<&'a mut Pairs> {
    let index = call.word(0) as usize;
    let stream = call.state().current_stream().ok_or(Stop::BAD_ARGUMENT)?;
    // The last chunk of a body is the time to add trailers.
    if is_trailers(index) && stream.is_at_end && stream.buffers[index / 2].is_some() {
        stream.maps[index].get_or_insert_default();
        stream.open[index] = true;
    }
    let map = stream.maps.get_mut(index).filter(|_| stream.open[index]);
    map.and_then(Option::as_mut).ok_or(Stop::BAD_ARGUMENT)
}

fn is_trailers(index: usize) -> bool {
    matches!(index, 1 | 3)
}

/// The last four belong to answers to outbound calls, which never come.
const LAST_MAP: usize = 7;
