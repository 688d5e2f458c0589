//! The functions that a plugin imports. Each answers as Envoy does, or notes a doubt.

mod buffers;
mod call;
mod control;
mod maps;
mod metrics;
mod outbound;
mod properties;
mod shared;
mod wasi;

use wasmtime::{Func, FuncType, Store, Val};

use self::call::{Call, Outcome, Stop};
pub(super) use self::properties::UNKNOWN_ROOT_ID;
use super::{
    halt::Breach,
    state::{Phase, State},
};
use crate::{
    Target,
    abi::{Function, Signature, is_wasi},
};

type Handler = fn(&mut Call<'_>) -> Outcome;

pub(super) fn function(
    store: &mut Store<State>,
    target: &Target,
    from: &str,
    name: &str,
    ty: FuncType,
) -> Func {
    let signature = Signature::new(ty.params(), ty.results());
    let row = Function::of_host(from, name)
        .filter(|row| row.signature == signature && !target.has_extra(from, name));
    let (wasi, name) = (is_wasi(from), name.to_owned());
    let Some(row) = row else { return stand_in(store, name, ty) };
    let handler = if wasi { wasi::handler(&name) } else { handler(&name) };
    Func::new(store, ty, move |mut caller, arguments, results| {
        caller.data_mut().reactions += 1;
        admit(caller.data_mut(), row, &name)?;
        let mut call = Call { caller, arguments };
        let status = match handler(&mut call) {
            Ok(()) => 0,
            Err(Stop::Status(status)) => status,
            Err(Stop::Fault) if wasi => wasi::FAULT,
            Err(Stop::Fault) => INVALID_MEMORY_ACCESS,
            Err(Stop::Trap(error)) => return Err(error),
        };
        if status != 0 && !call.state().world.target.is_envoy() {
            call.doubt("an error from", name.as_bytes());
        }
        results.fill(Val::I32(status.cast_signed()));
        Ok(())
    })
}

/// For what only the real proxy has. It does nothing and returns zeros, but may be an outbound call.
fn stand_in(store: &mut Store<State>, name: String, ty: FuncType) -> Func {
    let zeros: Vec<_> = ty.results().filter_map(|ty| Val::default_for_ty(&ty)).collect();
    Func::new(store, ty, move |mut caller, _, results| {
        let state = caller.data_mut();
        state.reactions += 1;
        state.awaited_answers += 1;
        state.world.journal.doubt("the import", name.as_bytes());
        results.iter_mut().zip(&zeros).for_each(|(result, zero)| *result = *zero);
        Ok(())
    })
}

/// Envoy allows only a few functions outside of callbacks.
fn admit(state: &mut State, row: &Function, name: &str) -> Result<(), Breach> {
    let needs_a_context = || {
        row.takes_a_pointer()
            || name.starts_with("proxy_")
            || ["fd_close", "fd_seek", "proc_exit"].contains(&name)
    };
    let world = &mut state.world;
    let breach = match state.phase {
        _ if !world.target.is_envoy() => return Ok(()),
        Phase::StartSection if needs_a_context() => {
            format!(
                "called {name} from the start section, which crashes Envoy: move that to _initialize"
            )
        }
        Phase::EntryPoint if name == "proc_exit" => "exited, which Envoy takes for a crash: if it \
            did not panic, build it as a library, with -buildmode=c-shared in Go"
            .to_owned(),
        Phase::EntryPoint if !world.proxy_has(row.suits_an_entry_point()) => {
            let host = &world.target;
            format!(
                "called {name}, which {host} forbids this early: move that to proxy_on_vm_start"
            )
        }
        Phase::Allocator if !world.proxy_has(row.suits_the_allocator()) => {
            let host = &world.target;
            format!("needed the allocator, which called {name}; {host} forbids that there")
        }
        _ => return Ok(()),
    };
    Err(Breach(breach))
}

fn handler(name: &str) -> Handler {
    match name.strip_prefix("proxy_").unwrap_or(name) {
        "log" => control::log,
        "get_log_level" => control::log_level,
        "get_current_time_nanoseconds" => control::time,
        "set_tick_period_milliseconds" => control::set_tick,
        "set_effective_context" => control::set_context,
        "send_local_response" => control::reply,
        "continue_stream" => |call| control::resume(call, call.word(0)),
        "continue_request" => |call| control::resume(call, 0),
        "continue_response" => |call| control::resume(call, 1),
        "close_stream" => control::close,
        "done" => |_| Err(Stop::NOT_FOUND),
        "pthread_equal" => |call| Err(Stop::Status((call.word(0) == call.word(1)).into())),

        "get_header_map_value" => maps::get,
        "get_header_map_pairs" => maps::get_all,
        "get_header_map_size" => maps::size,
        "set_header_map_pairs" => maps::set_all,
        "add_header_map_value" => maps::add,
        "replace_header_map_value" => maps::replace,
        "remove_header_map_value" => maps::remove,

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
        "grpc_call" | "grpc_stream" | "envoy_resolve_dns" => outbound::begin,
        "grpc_send" => outbound::send,
        "grpc_cancel" | "grpc_close" => outbound::follow_up,
        "get_status" => outbound::status,
        "call_foreign_function" => outbound::foreign,

        // The rest steer routes, or only inform.
        _ => |_| Ok(()),
    }
}

const INVALID_MEMORY_ACCESS: u32 = 6;
