//! The functions that a plugin imports. Each answers as Envoy does, or notes in the trial's log
//! that its answer is simulated.

mod buffers;
mod call;
mod control;
mod header_maps;
mod metrics;
mod outbound;
mod properties;
mod shared;
mod wasi;

use wasmtime::{AsContextMut, Func, FuncType, Store, Val};

use self::call::{CallError, CallResult, HostCall};
pub(super) use self::properties::UNKNOWN_ROOT_ID;
use super::{
    abort::AbiViolation,
    state::{Phase, VmState},
};
use crate::{
    interface::abi::{Function, Signature, is_wasi},
    types::Target,
};

type Handler = fn(&mut HostCall<'_>) -> CallResult;

/// Builds the host function for the import `from.name`.
pub(super) fn function(
    store: &mut Store<VmState>,
    target: &Target,
    from: &str,
    name: &str,
    ty: FuncType,
) -> Func {
    let signature = Signature::new(ty.params(), ty.results());
    let row = Function::of_host(from, name)
        .filter(|row| row.signature == signature && !target.has_extra_import(from, name));
    let (wasi, name) = (is_wasi(from), name.to_owned());
    let Some(row) = row else { return stub(store, name, ty) };
    let handler = if wasi { wasi::handler(&name) } else { handler(&name) };
    Func::new(store, ty, move |mut caller, arguments, results| {
        caller.data_mut().activity_count += 1;
        charge(&mut caller, FUEL_PER_CALL);
        check_call_is_allowed(caller.data_mut(), row, &name)?;
        let mut call = HostCall { caller, arguments };
        let status = match handler(&mut call) {
            Ok(()) => 0,
            Err(CallError::Status(status)) => status,
            Err(CallError::BadPointer) if wasi => wasi::FAULT,
            Err(CallError::BadPointer) => INVALID_MEMORY_ACCESS,
            Err(CallError::Trap(error)) => return Err(error),
        };
        if status != 0 && !call.state().host.target.is_envoy() {
            call.note_simulated_answer("an error from", name.as_bytes());
        }
        results.fill(Val::I32(status.cast_signed()));
        Ok(())
    })
}

/// Counts work of the host as the plugin's, so that a loop around a host call runs out of fuel too.
pub(super) fn charge(mut store: impl AsContextMut<Data = VmState>, fuel: u64) {
    let mut store = store.as_context_mut();
    let left = store.get_fuel().unwrap_or_default().saturating_sub(fuel);
    // This fails only for an engine that counts no fuel.
    let _ = store.set_fuel(left);
    let state = store.data_mut();
    state.host.clock.note_used_fuel(state.granted_fuel.saturating_sub(left));
}

/// Builds a function that only the real proxy has. The stub does nothing and returns zeros. The
/// real function may make an outbound call, so the plugin is taken to await an answer.
fn stub(store: &mut Store<VmState>, name: String, ty: FuncType) -> Func {
    let zeros: Vec<_> = ty.results().filter_map(|ty| Val::default_for_ty(&ty)).collect();
    Func::new(store, ty, move |mut caller, _, results| {
        charge(&mut caller, FUEL_PER_CALL);
        let state = caller.data_mut();
        state.unanswerable += 1;
        state.activity_count += 1;
        state.awaited_answers += 1;
        state.host.log.note_simulated_answer("the import", name.as_bytes());
        results.iter_mut().zip(&zeros).for_each(|(result, zero)| *result = *zero);
        Ok(())
    })
}

/// Fails if Envoy forbids this call now. Outside of callbacks it allows only a few functions.
fn check_call_is_allowed(
    state: &mut VmState,
    row: &Function,
    name: &str,
) -> Result<(), AbiViolation> {
    let needs_a_context = || {
        row.takes_a_pointer()
            || name.starts_with("proxy_")
            || ["fd_close", "fd_seek", "proc_exit"].contains(&name)
    };
    let host = &mut state.host;
    let violation = match state.phase {
        _ if !host.target.is_envoy() => return Ok(()),
        Phase::StartSection if needs_a_context() => {
            format!(
                "called {name} from the start section, which crashes Envoy: move that to _initialize"
            )
        }
        Phase::EntryPoint if name == "proc_exit" => "exited, which Envoy takes for a crash: if it \
            did not panic, build it as a library, with -buildmode=c-shared in Go"
            .to_owned(),
        Phase::EntryPoint if !host.proxy_has(row.allowed_in_entry_point()) => {
            let target = &host.target;
            format!(
                "called {name}, which {target} forbids this early: move that to proxy_on_vm_start"
            )
        }
        Phase::Allocator if !host.proxy_has(row.allowed_in_allocator()) => {
            let target = &host.target;
            format!("needed the allocator, which called {name}; {target} forbids that there")
        }
        _ => return Ok(()),
    };
    Err(AbiViolation(violation))
}

fn handler(name: &str) -> Handler {
    match name.strip_prefix("proxy_").unwrap_or(name) {
        "log" => control::log,
        "get_log_level" => control::log_level,
        "get_current_time_nanoseconds" => control::time,
        "set_tick_period_milliseconds" => control::set_tick,
        "set_effective_context" => control::set_context,
        "send_local_response" => control::reply,
        "continue_stream" => |call| control::resume(call, call.arg_u32(0)),
        "continue_request" => |call| control::resume(call, 0),
        "continue_response" => |call| control::resume(call, 1),
        "close_stream" => control::close,
        "done" => |_| Err(CallError::NOT_FOUND),
        "pthread_equal" => {
            |call| Err(CallError::Status((call.arg_u32(0) == call.arg_u32(1)).into()))
        }

        "get_header_map_value" => header_maps::get,
        "get_header_map_pairs" => header_maps::get_all,
        "get_header_map_size" => header_maps::size,
        "set_header_map_pairs" => header_maps::set_all,
        "add_header_map_value" => header_maps::add,
        "replace_header_map_value" => header_maps::replace,
        "remove_header_map_value" => header_maps::remove,

        "get_buffer_bytes" => buffers::get,
        "get_buffer_status" => buffers::status,
        "set_buffer_bytes" => buffers::set,
        "get_configuration" => buffers::configuration,

        "get_property" => properties::get,
        "set_property" => properties::set,

        "get_shared_data" => shared::get,
        "set_shared_data" => shared::set,
        "register_shared_queue" => shared::register,
        "resolve_shared_queue" => shared::resolve,
        "enqueue_shared_queue" => shared::enqueue,
        "dequeue_shared_queue" => shared::dequeue,

        "define_metric" => metrics::define,
        "increment_metric" => metrics::increment,
        "record_metric" => metrics::record,
        "get_metric" => metrics::get,

        "http_call" => outbound::http,
        "grpc_call" | "grpc_stream" | "envoy_resolve_dns" => outbound::unanswered,
        "grpc_send" => outbound::send,
        "grpc_cancel" | "grpc_close" => outbound::check_token,
        "get_status" => outbound::status,
        "call_foreign_function" => outbound::foreign,

        // The remaining functions only affect routing or notify the host.
        _ => |_| Ok(()),
    }
}

/// What it costs to enter or to leave the VM.
pub(super) const FUEL_PER_CALL: u64 = 1000;
const INVALID_MEMORY_ACCESS: u32 = 6;
