//! One instance of a plugin, and the calls into it.

use std::collections::{BTreeSet, VecDeque};

use wasmtime::{Extern, ExternType, Instance, Memory, Module, Ref, Store, Table, Val, format_err};

use super::{
    TrialRequest,
    abort::Abort,
    allocations::Allocations,
    host,
    memory_limiter::MemoryLimiter,
    state::{HostState, Phase, ROOT, VmState},
};
use crate::{
    interface::abi::{ALLOCATORS, Abi, Function},
    types::Stage,
};

pub(super) struct Vm {
    store: Store<VmState>,
    instance: Option<Instance>,
    pub(super) stage: Stage,
}

impl Vm {
    pub(super) fn new(module: &Module, request: &TrialRequest, host: HostState) -> Self {
        let mut functions = module.exports().filter(|export| export.ty().func().is_some());
        let state = VmState {
            host,
            abi: functions
                .find_map(|export| Abi::from_marker(export.name()))
                .unwrap_or(Abi::V0_2_1),
            phase: Phase::StartSection,
            memory: None,
            allocator: None,
            memory_limiter: MemoryLimiter::new(request),
            context: 0,
            is_configuration_readable: false,
            tick: None,
            metrics: Vec::new(),
            outbound_calls: 0,
            calls: VecDeque::new(),
            call_response: None,
            unanswerable: 0,
            shared_misses: 0,
            awaited_answers: 0,
            activity_count: 0,
            has_read_root_id: false,
            missed_headers: BTreeSet::new(),
            allocations: Allocations::default(),
            stream: None,
            last_context: ROOT,
            serves_stream: false,
            granted_fuel: 0,
        };
        let mut store = Store::new(module.engine(), state);
        store.limiter(|state| &mut state.memory_limiter);
        store.set_epoch_deadline(1);
        let mut vm = Self { store, instance: None, stage: Stage::Start };
        vm.limit_fuel(UNLIMITED_FUEL);
        vm
    }

    pub(super) fn used_fuel(&self) -> u64 {
        self.store.data().granted_fuel.saturating_sub(self.store.get_fuel().unwrap_or_default())
    }

    /// The bytes that the plugin takes up: its memory, its shared data and its queues.
    pub(super) fn size(&self) -> u64 {
        let VmState { memory, host, .. } = self.store.data();
        let memory = memory.map_or(0, |memory| memory.data_size(&self.store));
        (memory + host.shared_data.bytes() + host.queued_bytes) as u64
    }

    /// Lets the plugin use so much fuel from now on, after which it traps.
    pub(super) fn limit_fuel(&mut self, fuel: u64) {
        self.state().granted_fuel = self.used_fuel() + fuel;
        // This fails only for an engine that counts no fuel.
        let _ = self.store.set_fuel(fuel);
    }

    pub(super) fn state(&mut self) -> &mut VmState {
        self.store.data_mut()
    }

    pub(super) fn into_host_state(self) -> HostState {
        self.store.into_data().host
    }

    /// Links the module and runs its entry points.
    pub(super) fn start(&mut self, module: &Module, request: &TrialRequest) -> Result<(), Abort> {
        const MAIN_VOID: &str = "__main_void";
        self.instantiate(module, request).map_err(|error| self.abort("instantiation", error))?;
        self.state().phase = Phase::EntryPoint;
        if self.call("_initialize", &[])?.is_none() {
            self.call("_start", &[])?;
        } else if self.call("main", &[0, 0])?.is_none()
            && module.get_export(MAIN_VOID).is_some()
            && Function::of_plugin(MAIN_VOID)
                .any(|row| self.state().host.proxy_has(row.available_since()))
        {
            self.call(MAIN_VOID, &[])?;
        }
        self.state().phase = Phase::Callback;
        Ok(())
    }

    /// Calls an export, or returns `None` if the plugin lacks it. The first argument is the
    /// context. Arguments that an older ABI lacks are left off.
    pub(super) fn call(
        &mut self,
        name: &'static str,
        arguments: &[u32],
    ) -> Result<Option<u32>, Abort> {
        let Some(function) = self.instance.and_then(|it| it.get_func(&mut self.store, name)) else {
            return Ok(None);
        };
        let ty = function.ty(&self.store);
        let values = arguments.iter().map(|argument| Val::I32(argument.cast_signed()));
        let values: Vec<_> = values.take(ty.params().len()).collect();
        let mut results = vec![Val::I32(0); ty.results().len()];
        self.state().context = arguments.first().copied().unwrap_or_default();
        host::charge(&mut self.store, host::FUEL_PER_CALL);
        let called = function.call(&mut self.store, &values, &mut results);
        called.map_err(|error| self.abort(name, error))?;
        Ok(Some(results.first().and_then(Val::i32).unwrap_or_default().cast_unsigned()))
    }

    pub(super) fn abort(&self, callback: &'static str, error: wasmtime::Error) -> Abort {
        Abort { stage: self.stage, callback, error, later_vm: None }
    }

    fn instantiate(&mut self, module: &Module, request: &TrialRequest) -> wasmtime::Result<()> {
        let store = &mut self.store;
        let mut imports: Vec<Extern> = Vec::new();
        for import in module.imports() {
            imports.push(match import.ty() {
                ExternType::Func(ty) => {
                    host::function(store, &request.target, import.module(), import.name(), ty)
                        .into()
                }
                ExternType::Memory(ty) => Memory::new(&mut *store, ty)?.into(),
                ExternType::Table(ty) => {
                    let null = Ref::null(ty.element().heap_type());
                    Table::new(&mut *store, ty, null)?.into()
                }
                _ => return Err(format_err!("the import {}.{}", import.module(), import.name())),
            });
        }
        let instance = Instance::new(&mut *store, module, &imports)?;
        // Like Envoy, use the last memory.
        let exports = instance.exports(&mut *store).map(|export| export.into_extern());
        let memory = imports.into_iter().chain(exports).filter_map(Extern::into_memory).last();
        let allocator = ALLOCATORS.iter().find_map(|name| instance.get_func(&mut *store, name));
        let allocator = allocator.map(|function| function.typed(&*store)).transpose()?;
        (store.data_mut().memory, store.data_mut().allocator) = (memory, allocator);
        self.instance = Some(instance);
        Ok(())
    }
}

const UNLIMITED_FUEL: u64 = 1 << 60;
