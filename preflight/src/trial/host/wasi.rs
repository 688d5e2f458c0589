//! WASI as Envoy has it: output, environment, clocks and random numbers, but no files or sockets.

use super::{
    Handler,
    call::{Call, Outcome, Stop},
    control::wall_clock,
};
use crate::{EnvoyVersion, envoy_version::Since};

pub(super) fn handler(name: &str) -> Handler {
    match name {
        "fd_write" => |call| write(call, 3),
        "fd_pwrite" => |call| write(call, 4),
        "fd_fdstat_get" => describe_output,
        "environ_get" => environment,
        "environ_sizes_get" => environment_sizes,
        "args_sizes_get" => |call| call.put(0, [0; 4]).and_then(|()| call.put(1, [0; 4])),
        "clock_time_get" => time,
        "clock_res_get" => |call| clock(call).and_then(|_| call.put(1, 1u64.to_le_bytes())),
        "random_get" => random,
        "poll_oneoff" => poll,
        "proc_exit" => exit,
        "args_get" | "fd_advise" | "fd_close" | "fd_seek" | "sched_yield" => |_| Ok(()),

        "fd_allocate" | "fd_datasync" | "fd_sync" | "fd_fdstat_set_rights" => output_only,
        "fd_filestat_set_size" | "fd_filestat_set_times" => output_only,
        "fd_tell" => |call| output_only(call).and_then(|()| call.put(1, [0; 8])),
        "fd_filestat_get" | "fd_prestat_get" | "fd_renumber" => |_| Err(BAD_DESCRIPTOR),
        "fd_read" | "fd_pread" | "fd_prestat_dir_name" | "fd_fdstat_set_flags" => {
            |_| Err(NO_SYSCALL)
        }
        "fd_readdir" => |call| call.put(4, [0; 4]).and(Err(NO_DIRECTORY)),
        "path_open" => |_| Err(NO_ENTRY),
        _ => |_| Err(UNSUPPORTED),
    }
}

fn write(call: &mut Call<'_>, written_at: usize) -> Outcome {
    output_only(call)?;
    let mut written = 0u32;
    for index in 0..call.word(2) {
        let vector = index.checked_mul(8).and_then(|offset| offset.checked_add(call.word(1)));
        let (vector, _) = call.view(vector.ok_or(Stop::Fault)?, 8)?;
        let &[pointer, size] = vector.as_chunks().0 else { return Err(Stop::Fault) };
        let size = u32::from_le_bytes(size);
        if size > 0 {
            let (text, state) = call.view(u32::from_le_bytes(pointer), size)?;
            state.world.journal.print(text);
        }
        written = written.wrapping_add(size);
    }
    call.put(written_at, written.to_le_bytes())
}

fn describe_output(call: &mut Call<'_>) -> Outcome {
    const MAY_WRITE: u64 = 64;
    output_only(call)?;
    call.put(1, [0, MAY_WRITE, 0].map(u64::to_le_bytes).concat())
}

fn output_only(call: &mut Call<'_>) -> Outcome {
    if matches!(call.word(0), 1 | 2) { Ok(()) } else { Err(BAD_DESCRIPTOR) }
}

fn environment(call: &mut Call<'_>) -> Outcome {
    let (mut slot, mut text) = (call.word(0), call.word(1));
    for variable in variables(call) {
        call.write(slot, &text.to_le_bytes())?;
        call.write(text, variable.as_bytes())?;
        (slot, text) = (slot.saturating_add(4), text.saturating_add(variable.len() as u32));
    }
    Ok(())
}

fn environment_sizes(call: &mut Call<'_>) -> Outcome {
    let variables = variables(call);
    call.put(0, (variables.len() as u32).to_le_bytes())?;
    call.put(1, (variables.concat().len() as u32).to_le_bytes())
}

fn variables(call: &mut Call<'_>) -> Vec<String> {
    if call.state().world.plugin.environment_is_partial {
        call.doubt("an environment that lacks the proxy's own variables", b"");
    }
    let environment = &call.state().world.plugin.environment;
    environment.iter().map(|(name, value)| format!("{name}={value}\0")).collect()
}

fn time(call: &mut Call<'_>) -> Outcome {
    let now = clock(call)?;
    call.put(2, now.to_le_bytes())
}

fn clock(call: &mut Call<'_>) -> Outcome<u64> {
    /// Go takes a monotonic clock near zero for a broken one.
    const UPTIME: u64 = 3_600_000_000_000;
    match (call.word(0), &call.state().world) {
        (0, world) => Ok(wall_clock(world)),
        (1, world) => Ok(UPTIME + world.elapsed().as_nanos() as u64),
        _ => Err(UNSUPPORTED),
    }
}

/// It never waits, and reports no event.
fn poll(call: &mut Call<'_>) -> Outcome {
    const IMPLEMENTED: Since = Since::Version(EnvoyVersion::new(1, 39));
    if call.state().world.proxy_has(IMPLEMENTED) { call.put(3, [0; 4]) } else { Err(NO_SYSCALL) }
}

/// They protect nothing here, so any generator will do.
fn random(call: &mut Call<'_>) -> Outcome {
    match call.word(1) {
        0 => {}
        size @ ..=65_536 => fastrand::fill(call.view(call.word(0), size)?.0),
        _ => return Err(INVALID),
    }
    Ok(())
}

/// Envoy lets the plugin run on, usually into a trap.
fn exit(call: &mut Call<'_>) -> Outcome {
    let status = format!("status {}", call.word(0));
    call.state().world.journal.log("exit", status.as_bytes());
    Ok(())
}

pub(super) const FAULT: u32 = 21;
const BAD_DESCRIPTOR: Stop = Stop::Status(8);
const NO_DIRECTORY: Stop = Stop::Status(20);
const INVALID: Stop = Stop::Status(28);
const NO_ENTRY: Stop = Stop::Status(44);
const NO_SYSCALL: Stop = Stop::Status(52);
const UNSUPPORTED: Stop = Stop::Status(58);
