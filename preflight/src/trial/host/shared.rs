//! Host functions for the data and queues that VMs share. In a proxy, other plugins may fill what
//! is empty here.

use std::collections::VecDeque;

use super::call::{CallError, CallResult, HostCall};
use crate::trial::shared_data::Mismatch;

pub(super) fn get(call: &mut HostCall<'_>) -> CallResult {
    let key = call.arg_bytes(0)?;
    let Some((value, cas)) = call.state().host.shared_data.get(&key) else {
        call.note_simulated_answer("the shared data", &key);
        call.state().shared_misses += 1;
        return Err(CallError::NOT_FOUND);
    };
    call.return_bytes(2, &value)?;
    call.write_output(4, cas.to_le_bytes())
}

pub(super) fn set(call: &mut HostCall<'_>) -> CallResult {
    let (key, value, expected) = (call.arg_bytes(0)?, call.arg_bytes(2)?, call.arg_u32(4));
    let Err(mismatch) = call.state().host.shared_data.set(&key, value, expected) else {
        return Ok(());
    };
    if matches!(mismatch, Mismatch::WrongNumber) {
        // Each host chooses its own numbers, so this one might match in the real proxy.
        call.note_simulated_answer("a number for compare-and-swap", b"");
    }
    Err(CallError::CAS_MISMATCH)
}

pub(super) fn register(call: &mut HostCall<'_>) -> CallResult {
    let name = call.arg_bytes(0)?;
    let token = token_of(call, name);
    call.write_output(2, token.to_le_bytes())
}

/// A queue that the plugin did not register is assumed to exist, with no reader. A queue that it
/// did register is found only under the id of its own VM or under the empty id.
pub(super) fn resolve(call: &mut HostCall<'_>) -> CallResult {
    let (vm_id, name) = (call.arg_bytes(0)?, call.arg_bytes(2)?);
    let host = &call.state().host;
    let Some(index) = host.queues.iter().position(|(known, _)| *known == name) else {
        call.note_simulated_answer("the shared queue", &name);
        return call.write_output(4, FOREIGN_QUEUE.to_le_bytes());
    };
    match host.plugin.vm_id.as_ref().map(|own| own.as_bytes() == vm_id) {
        _ if vm_id.is_empty() => {}
        Some(true) => {}
        Some(false) => {
            call.note_simulated_answer(
                "a shared queue of another VM, whose id (vmConfig.id) is",
                &vm_id,
            );
            return Err(CallError::NOT_FOUND);
        }
        None => call.note_simulated_answer("the VM id", &vm_id),
    }
    call.write_output(4, (index as u32 + 1).to_le_bytes())
}

pub(super) fn enqueue(call: &mut HostCall<'_>) -> CallResult {
    let (token, item) = (call.arg_u32(0), call.arg_bytes(1)?);
    if token != FOREIGN_QUEUE {
        let size = item.len();
        queue(call)?.push_back(item);
        call.state().host.queued_bytes += size;
        call.state().host.ready_queues.push_back(token);
    }
    // The plugin can get an answer only if it has registered a queue of its own.
    let state = call.state();
    let may_be_answered = !state.host.queues.is_empty();
    state.awaited_answers += u64::from(may_be_answered);
    state.unanswerable += u64::from(may_be_answered && token == FOREIGN_QUEUE);
    Ok(())
}

pub(super) fn dequeue(call: &mut HostCall<'_>) -> CallResult {
    let item = if call.arg_u32(0) == FOREIGN_QUEUE { None } else { queue(call)?.pop_front() };
    let Some(item) = item else {
        call.note_simulated_answer("an empty shared queue", b"");
        call.state().shared_misses += 1;
        return Err(CallError::EMPTY);
    };
    call.state().host.queued_bytes -= item.len();
    call.return_bytes(1, &item)
}

fn token_of(call: &mut HostCall<'_>, name: Vec<u8>) -> u32 {
    let queues = &mut call.state().host.queues;
    let index = queues.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
        queues.push((name, VecDeque::new()));
        queues.len() - 1
    });
    index as u32 + 1
}

fn queue<'a>(call: &'a mut HostCall<'_>) -> CallResult<&'a mut VecDeque<Vec<u8>>> {
    let index = call.arg_u32(0).wrapping_sub(1) as usize;
    Ok(&mut call.state().host.queues.get_mut(index).ok_or(CallError::NOT_FOUND)?.1)
}

/// The token of every queue that the plugin did not register itself.
const FOREIGN_QUEUE: u32 = 1 << 30;
