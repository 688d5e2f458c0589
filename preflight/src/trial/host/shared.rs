//! Data and queues that VMs share. In a proxy, other plugins may fill what is empty here.

use std::collections::VecDeque;

use super::call::{Call, Outcome, Stop};
use crate::trial::shared_data::Mismatch;

pub(super) fn get(call: &mut Call<'_>) -> Outcome {
    let key = call.bytes(0)?;
    let Some((value, cas)) = call.state().world.shared_data.get(&key) else {
        call.doubt("the shared data", &key);
        return Err(Stop::NOT_FOUND);
    };
    call.give(2, &value)?;
    call.put(4, cas.to_le_bytes())
}

pub(super) fn set(call: &mut Call<'_>) -> Outcome {
    let (key, value, expected) = (call.bytes(0)?, call.bytes(2)?, call.word(4));
    let Err(mismatch) = call.state().world.shared_data.set(&key, value, expected) else {
        return Ok(());
    };
    if matches!(mismatch, Mismatch::WrongNumber) {
        // The numbers are the host's choice.
        call.doubt("a number for compare-and-swap", b"");
    }
    Err(Stop::CAS_MISMATCH)
}

pub(super) fn register(call: &mut Call<'_>) -> Outcome {
    let name = call.bytes(0)?;
    let token = token_of(call, name);
    call.put(2, token.to_le_bytes())
}

/// A queue that the plugin did not register is taken to exist, and has no reader. One that it did
/// register is found only under the id of its own VM, for which the empty id also stands.
pub(super) fn resolve(call: &mut Call<'_>) -> Outcome {
    let (vm_id, name) = (call.bytes(0)?, call.bytes(2)?);
    let world = &call.state().world;
    let Some(index) = world.queues.iter().position(|(known, _)| *known == name) else {
        call.doubt("the shared queue", &name);
        return call.put(4, FOREIGN.to_le_bytes());
    };
    match world.plugin.vm_id.as_ref().map(|own| own.as_bytes() == vm_id) {
        _ if vm_id.is_empty() => {}
        Some(true) => {}
        Some(false) => {
            call.doubt("a shared queue of another VM, whose id (vmConfig.id) is", &vm_id);
            return Err(Stop::NOT_FOUND);
        }
        None => call.doubt("the VM id", &vm_id),
    }
    call.put(4, (index as u32 + 1).to_le_bytes())
}

pub(super) fn enqueue(call: &mut Call<'_>) -> Outcome {
    let (token, item) = (call.word(0), call.bytes(1)?);
    if token != FOREIGN {
        queue(call)?.push_back(item);
        call.state().world.ready_queues.push_back(token);
    }
    // An answer needs a queue of the plugin's own to arrive in.
    let state = call.state();
    state.awaited_answers += u64::from(!state.world.queues.is_empty());
    Ok(())
}

pub(super) fn dequeue(call: &mut Call<'_>) -> Outcome {
    let item = if call.word(0) == FOREIGN { None } else { queue(call)?.pop_front() };
    let Some(item) = item else {
        call.doubt("an empty shared queue", b"");
        return Err(Stop::EMPTY);
    };
    call.give(1, &item)
}

fn token_of(call: &mut Call<'_>, name: Vec<u8>) -> u32 {
    let queues = &mut call.state().world.queues;
    let index = queues.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
        queues.push((name, VecDeque::new()));
        queues.len() - 1
    });
    index as u32 + 1
}

fn queue<'a>(call: &'a mut Call<'_>) -> Outcome<&'a mut VecDeque<Vec<u8>>> {
    let index = call.word(0).wrapping_sub(1) as usize;
    Ok(&mut call.state().world.queues.get_mut(index).ok_or(Stop::NOT_FOUND)?.1)
}

const FOREIGN: u32 = 1 << 30;
