//! One run of a plugin, in Envoy's order: start, configure, traffic.

use wasmtime::Module;

use super::{
    halt::{Breach, Halt, LaterVm},
    host::UNKNOWN_ROOT_ID,
    journal::Journal,
    sample::Sample,
    state::{Conduct, ROOT, STREAM, World},
    vm::Vm,
};
use crate::{Kind, Stage, child::Order, cpu_time, report::printable};

pub(super) struct Script<'a> {
    pub(super) module: &'a Module,
    pub(super) order: &'a Order,
    pub(super) progress: &'a dyn Fn(Stage),
}

pub(super) struct Ending {
    /// The last stage, and what happened in it.
    pub(super) result: Result<(Stage, String), Halt>,
    pub(super) journal: Journal,
    pub(super) conduct: Conduct,
}

impl Script<'_> {
    pub(super) fn play(&self, kind: Kind, sample: Sample) -> Ending {
        self.with_plugin(|vm| {
            if sample.ticks_first {
                vm.tick()?;
            }
            let reactions = vm.state().reactions;
            let story = match kind {
                Kind::Http => vm.request(sample)?,
                Kind::Network => vm.connection(sample)?,
                Kind::Service => "a service gets no traffic".to_owned(),
            };
            let state = vm.state();
            state.world.conduct.ignored_traffic =
                kind != Kind::Service && state.has_read_root_id && state.reactions == reactions;
            vm.tick().map(|()| story)
        })
    }

    /// Whether the module exports a callback for requests, and whether one for connections. A
    /// module from an SDK has both.
    pub(super) fn handles(&self) -> (bool, bool) {
        let exports = |prefixes: &[&str]| {
            let mut exports = self.module.exports();
            exports.any(|export| prefixes.iter().any(|prefix| export.name().starts_with(prefix)))
        };
        (
            exports(&["proxy_on_request", "proxy_on_response"]),
            exports(&["proxy_on_new_connection", "proxy_on_downstream", "proxy_on_upstream"]),
        )
    }

    /// Few plugins have code for trailers, so a trap there comes from the SDK.
    pub(super) fn refuses_trailers(&self) -> bool {
        let ending = self.with_plugin(|vm| {
            vm.open_stream()?;
            vm.call("proxy_on_response_trailers", &[STREAM, 0]).map(|_| String::new())
        });
        ending.certainly_failed_in("proxy_on_response_trailers")
    }

    fn with_plugin(&self, traffic: impl FnOnce(&mut Vm) -> Result<String, Halt>) -> Ending {
        let (mut vm, result) = self.set_up_vms();
        let result = result.and_then(|()| {
            self.enter(&mut vm, Stage::Request);
            Ok((Stage::Request, traffic(&mut vm)?))
        });
        let World { journal, conduct, .. } = vm.into_world();
        Ending { result, journal, conduct }
    }

    /// Envoy validates a plugin in one VM, and then sets up another for its main thread and for each
    /// worker. Gives the last VM, or the one that failed.
    fn set_up_vms(&self) -> (Vm, Result<(), Halt>) {
        let began = cpu_time::of_thread();
        let mut vm = Vm::new(self.module, self.order, World::new(self.order));
        if let Err(halt) = self.set_up(&mut vm) {
            return (vm, Err(halt));
        }
        for number in 2..=MAX_VMS {
            let mut world = vm.into_world();
            world.journal.clear_logs();
            // The third VM loses its first swap, the fourth its second, and so on.
            world.shared_data.begin_vm((number > 2).then(|| number - 2));
            let (doubts, deliveries) = (world.journal.doubt_count(), world.ready_queues.len());
            vm = Vm::new(self.module, self.order, world);
            let result = self.set_up(&mut vm);
            let world = &mut vm.state().world;
            if let Err(halt) = result {
                // An earlier VM passed with these made-up answers, so they excuse nothing.
                world.journal.retract_first(doubts);
                let lost_key = world.shared_data.lost_key();
                let lost_key = lost_key.map(|key| printable(&String::from_utf8_lossy(key), 60));
                return (vm, Err(Halt { later_vm: Some(LaterVm { number, lost_key }), ..halt }));
            }
            let may_differ =
                world.shared_data.calls_for_another_vm() || world.ready_queues.len() > deliveries;
            // Further VMs must not make a healthy plugin run out of time.
            let has_time = cpu_time::of_thread().saturating_sub(began) < self.order.timeout / 4;
            if !may_differ || (number > 2 && !has_time) {
                break;
            }
        }
        vm.state().world.shared_data.stop_racing();
        (vm, Ok(()))
    }

    fn set_up(&self, vm: &mut Vm) -> Result<(), Halt> {
        let plugin = &self.order.plugin;
        self.enter(vm, Stage::Start);
        vm.boot(self.module, self.order)?;
        vm.state().offers_configuration = true;
        vm.call("proxy_on_context_create", &[ROOT, 0])?;
        vm.state().offers_configuration = false;
        // SDKs ask for it to choose the plugin's code, and this one has found some.
        vm.state().world.journal.retract(UNKNOWN_ROOT_ID);
        vm.offer("proxy_on_vm_start", &plugin.vm_configuration, "refused to start")?;

        self.enter(vm, Stage::Configure);
        vm.state().offers_configuration = true;
        let refusal = match plugin.configuration.len() {
            0 => "refused the configuration, which is empty",
            _ => "refused the configuration",
        };
        vm.offer("proxy_on_configure", &plugin.configuration, refusal)?;
        vm.state().offers_configuration = false;
        Ok(())
    }

    fn enter(&self, vm: &mut Vm, stage: Stage) {
        vm.stage = stage;
        (self.progress)(stage);
    }
}

impl Vm {
    fn offer(&mut self, callback: &'static str, text: &[u8], refusal: &str) -> Result<(), Halt> {
        match self.call(callback, &[ROOT, text.len() as u32])? {
            Some(0) => Err(self.halt(callback, Breach(refusal.to_owned()).into())),
            _ => Ok(()),
        }
    }
}

/// As many as an Envoy with eight workers sets up.
const MAX_VMS: usize = 10;
