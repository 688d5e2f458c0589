//! Compiles a module with wasmtime.

use std::num::NonZeroUsize;

use wasmtime::{Config, Engine, Module, OptLevel, RegallocAlgorithm, Strategy};

/// The module's code is interrupted when its engine's epoch advances. It also counts fuel, about
/// one unit for each instruction, which is a measure of work that no load on the machine changes.
pub(super) fn compile(bytes: &[u8]) -> wasmtime::Result<Module> {
    // Winch is several times as quick, but lacks tail calls, exceptions, GC and relaxed SIMD.
    let module = compile_with(Strategy::Winch, bytes)
        .or_else(|_| compile_with(Strategy::Cranelift, bytes))?;
    // This opens the last file that the trial needs.
    module.initialize_copy_on_write_image()?;
    Ok(module)
}

fn compile_with(strategy: Strategy, bytes: &[u8]) -> wasmtime::Result<Module> {
    let mut config = Config::new();
    config
        .strategy(strategy)
        .cranelift_opt_level(OptLevel::None)
        .cranelift_regalloc_algorithm(RegallocAlgorithm::SinglePass)
        .epoch_interruption(true)
        .consume_fuel(true)
        .max_wasm_stack(WASM_STACK)
        .async_stack_size(THREAD_STACK)
        .wasm_backtrace_max_frames(NonZeroUsize::new(MAX_FRAMES))
        .native_unwind_info(false)
        .generate_address_map(false)
        // Without this, code is compiled for each data segment, and Go emits tens of thousands.
        .memory_init_cow(true);
    Module::from_binary(&Engine::new(&config)?, bytes)
}

/// Four times V8's, since unoptimised frames are larger.
const WASM_STACK: usize = 4 << 20;
pub(crate) const THREAD_STACK: usize = WASM_STACK + (1 << 20);
const MAX_FRAMES: usize = 32;
