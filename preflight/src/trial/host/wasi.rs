//! WASI as Envoy has it: output, environment, clocks and random numbers, but no files or sockets.

use super::{
    Handler,
    call::{CallError, CallResult, HostCall},
};
use crate::types::{EnvoyVersion, Since};

pub(super) fn handler(name: &str) -> Handler {
    match name {
        "fd_write" => |call| write(call, 3),
        "fd_pwrite" => |call| write(call, 4),
        "fd_fdstat_get" => describe_output,
        "environ_get" => environment,
        "environ_sizes_get" => environment_sizes,
        "args_sizes_get" => {
            |call| call.write_output(0, [0; 4]).and_then(|()| call.write_output(1, [0; 4]))
        }
        "clock_time_get" => time,
        "clock_res_get" => {
            |call| clock(call).and_then(|_| call.write_output(1, 1u64.to_le_bytes()))
        }
        "random_get" => random,
        "poll_oneoff" => poll,
        "proc_exit" => exit,
        "args_get" | "fd_advise" | "fd_close" | "fd_seek" | "sched_yield" => |_| Ok(()),

        "fd_allocate" | "fd_datasync" | "fd_sync" | "fd_fdstat_set_rights" => output_only,
        "fd_filestat_set_size" | "fd_filestat_set_times" => output_only,
        "fd_tell" => |call| output_only(call).and_then(|()| call.write_output(1, [0; 8])),
        "fd_filestat_get" | "fd_prestat_get" | "fd_renumber" => |_| Err(BAD_DESCRIPTOR),
        "fd_read" | "fd_pread" | "fd_prestat_dir_name" | "fd_fdstat_set_flags" => {
            |_| Err(NO_SYSCALL)
        }
        "fd_readdir" => |call| call.write_output(4, [0; 4]).and(Err(NO_DIRECTORY)),
        "path_open" => |_| Err(NO_ENTRY),
        _ => |_| Err(UNSUPPORTED),
    }
}

fn write(call: &mut HostCall<'_>, written_at: usize) -> CallResult {
    output_only(call)?;
    let mut written = 0u32;
    for index in 0..call.arg_u32(2) {
        let vector = index.checked_mul(8).and_then(|offset| offset.checked_add(call.arg_u32(1)));
        let (vector, _) = call.memory_slice(vector.ok_or(CallError::BadPointer)?, 8)?;
        let &[pointer, size] = vector.as_chunks().0 else { return Err(CallError::BadPointer) };
        let size = u32::from_le_bytes(size);
        if size > 0 {
            let (text, state) = call.memory_slice(u32::from_le_bytes(pointer), size)?;
            state.host.log.add_output(text);
        }
        written = written.wrapping_add(size);
    }
    call.write_output(written_at, written.to_le_bytes())
}

fn describe_output(call: &mut HostCall<'_>) -> CallResult {
    const MAY_WRITE: u64 = 64;
    output_only(call)?;
    call.write_output(1, [0, MAY_WRITE, 0].map(u64::to_le_bytes).concat())
}

fn output_only(call: &mut HostCall<'_>) -> CallResult {
    if matches!(call.arg_u32(0), 1 | 2) { Ok(()) } else { Err(BAD_DESCRIPTOR) }
}

fn environment(call: &mut HostCall<'_>) -> CallResult {
    let (mut slot, mut text) = (call.arg_u32(0), call.arg_u32(1));
    for variable in variables(call) {
        call.write(slot, &text.to_le_bytes())?;
        call.write(text, variable.as_bytes())?;
        (slot, text) = (slot.saturating_add(4), text.saturating_add(variable.len() as u32));
    }
    Ok(())
}

fn environment_sizes(call: &mut HostCall<'_>) -> CallResult {
    let variables = variables(call);
    call.write_output(0, (variables.len() as u32).to_le_bytes())?;
    call.write_output(1, (variables.concat().len() as u32).to_le_bytes())
}

fn variables(call: &mut HostCall<'_>) -> Vec<String> {
    if call.state().host.plugin.environment_is_partial {
        call.note_simulated_answer("an environment that lacks the proxy's own variables", b"");
    }
    let environment = &call.state().host.plugin.environment;
    environment.iter().map(|(name, value)| format!("{name}={value}\0")).collect()
}

fn time(call: &mut HostCall<'_>) -> CallResult {
    let now = clock(call)?;
    call.write_output(2, now.to_le_bytes())
}

fn clock(call: &mut HostCall<'_>) -> CallResult<u64> {
    /// Go treats a monotonic clock near zero as broken.
    const UPTIME: u64 = 3_600_000_000_000;
    match (call.arg_u32(0), &call.state().host) {
        (0, host) => Ok(host.clock.now()),
        (1, host) => Ok(UPTIME + host.clock.elapsed().as_nanos() as u64),
        _ => Err(UNSUPPORTED),
    }
}

/// Returns at once and reports no event.
fn poll(call: &mut HostCall<'_>) -> CallResult {
    const IMPLEMENTED: Since = Since::Version(EnvoyVersion::new(1, 39));
    if call.state().host.proxy_has(IMPLEMENTED) {
        call.write_output(3, [0; 4])
    } else {
        Err(NO_SYSCALL)
    }
}

fn random(call: &mut HostCall<'_>) -> CallResult {
    match call.arg_u32(1) {
        0 => {}
        size @ ..=65_536 => {
            let (bytes, state) = call.memory_slice(call.arg_u32(0), size)?;
            state.host.random.fill(bytes);
        }
        _ => return Err(INVALID),
    }
    Ok(())
}

/// After `proc_exit` Envoy lets the plugin continue, which usually ends in a trap.
fn exit(call: &mut HostCall<'_>) -> CallResult {
    let status = format!("status {}", call.arg_u32(0));
    call.state().host.log.add_message("exit", status.as_bytes());
    Ok(())
}

pub(super) const FAULT: u32 = 21;
const BAD_DESCRIPTOR: CallError = CallError::Status(8);
const NO_DIRECTORY: CallError = CallError::Status(20);
const INVALID: CallError = CallError::Status(28);
const NO_ENTRY: CallError = CallError::Status(44);
const NO_SYSCALL: CallError = CallError::Status(52);
const UNSUPPORTED: CallError = CallError::Status(58);
