//! One instance of a plugin.

use wasmtime::{Extern, ExternType, Instance, Memory, Module, Ref, Store, Table, Val, format_err};

use super::{
    allowance::Allowance,
    halt::Halt,
    host,
    state::{Phase, State, World},
};
use crate::{
    Abi, Stage,
    abi::{ALLOCATORS, Function},
    child::Order,
};

pub(super) struct Vm {
    store: Store<State>,
    instance: Option<Instance>,
    pub(super) stage: Stage,
}

impl Vm {
    pub(super) fn new(module: &Module, order: &Order, world: World) -> Self {
        let mut functions = module.exports().filter(|export| export.ty().func().is_some());
        let state = State {
            world,
            abi: functions.find_map(|export| Abi::marked_by(export.name())).unwrap_or(Abi::V0_2_1),
            phase: Phase::StartSection,
            memory: None,
            allocator: None,
            allowance: Allowance::new(order),
            context: 0,
            offers_configuration: false,
            tick: None,
            metrics: Vec::new(),
            outbound_calls: 0,
            awaited_answers: 0,
            reactions: 0,
            has_read_root_id: false,
            stream: None,
        };
        let mut store = Store::new(module.engine(), state);
        store.limiter(|state| &mut state.allowance);
        store.set_epoch_deadline(1);
        Self { store, instance: None, stage: Stage::Start }
    }

    pub(super) fn state(&mut self) -> &mut State {
        self.store.data_mut()
    }

    pub(super) fn into_world(self) -> World {
        self.store.into_data().world
    }

    /// Links the module and runs its entry points.
    pub(super) fn boot(&mut self, module: &Module, order: &Order) -> Result<(), Halt> {
        const MAIN_VOID: &str = "__main_void";
        self.instantiate(module, order).map_err(|error| self.halt("instantiation", error))?;
        self.state().phase = Phase::EntryPoint;
        if self.call("_initialize", &[])?.is_none() {
            self.call("_start", &[])?;
        } else if self.call("main", &[0, 0])?.is_none()
            && module.get_export(MAIN_VOID).is_some()
            && Function::of_plugin(MAIN_VOID).any(|row| self.state().world.proxy_has(row.exists()))
        {
            self.call(MAIN_VOID, &[])?;
        }
        self.state().phase = Phase::Callback;
        Ok(())
    }

    /// `None` if the plugin lacks the callback. The first argument is the context, and those
    /// that an older ABI lacks are left off.
    pub(super) fn call(
        &mut self,
        name: &'static str,
        arguments: &[u32],
    ) -> Result<Option<u32>, Halt> {
        let Some(function) = self.instance.and_then(|it| it.get_func(&mut self.store, name)) else {
            return Ok(None);
        };
        let ty = function.ty(&self.store);
        let values = arguments.iter().map(|argument| Val::I32(argument.cast_signed()));
        let values: Vec<_> = values.take(ty.params().len()).collect();
        let mut results = vec![Val::I32(0); ty.results().len()];
        self.state().context = arguments.first().copied().unwrap_or_default();
        let called = function.call(&mut self.store, &values, &mut results);
        called.map_err(|error| self.halt(name, error))?;
        Ok(Some(results.first().and_then(Val::i32).unwrap_or_default().cast_unsigned()))
    }

    pub(super) fn halt(&self, callback: &'static str, error: wasmtime::Error) -> Halt {
        Halt { stage: self.stage, callback, error, later_vm: None }
    }

    fn instantiate(&mut self, module: &Module, order: &Order) -> wasmtime::Result<()> {
        let store = &mut self.store;
        let mut imports: Vec<Extern> = Vec::new();
        for import in module.imports() {
            imports.push(match import.ty() {
                ExternType::Func(ty) => {
                    host::function(store, &order.target, import.module(), import.name(), ty).into()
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
        // Like Envoy, go by the last.
        let exports = instance.exports(&mut *store).map(|export| export.into_extern());
        let memory = imports.into_iter().chain(exports).filter_map(Extern::into_memory).last();
        let allocator = ALLOCATORS.iter().find_map(|name| instance.get_func(&mut *store, name));
        let allocator = allocator.map(|function| function.typed(&*store)).transpose()?;
        (store.data_mut().memory, store.data_mut().allocator) = (memory, allocator);
        self.instance = Some(instance);
        Ok(())
    }
}
