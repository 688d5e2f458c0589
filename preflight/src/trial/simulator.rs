//! Runs a plugin once, in Envoy's order: start, configure, traffic.

use std::time::{Duration, SystemTime};

use wasmtime::Module;

use super::{
    TrialRequest,
    abort::{AbiViolation, Abort, LaterVm},
    clock::Clock,
    cpu_time,
    host::UNKNOWN_ROOT_ID,
    log::TrialLog,
    state::{HostState, Observations, ROOT},
    traffic::sample::SampleTraffic,
    vm::Vm,
};
use crate::types::{Kind, Stage, printable};

pub(super) struct Simulator<'a> {
    pub(super) module: &'a Module,
    pub(super) request: &'a TrialRequest,
    pub(super) progress: &'a dyn Fn(Stage),
}

pub(super) struct RunRecord {
    /// The last stage and a summary of what happened in it, or why the run was aborted.
    pub(super) result: Result<(Stage, String), Abort>,
    pub(super) log: TrialLog,
    pub(super) observations: Observations,
}

impl Simulator<'_> {
    pub(super) fn run(&self, kind: Kind, sample: SampleTraffic) -> RunRecord {
        self.with_plugin(|vm| {
            if sample.ticks_first {
                vm.tick()?;
            }
            let activity_count = vm.state().activity_count;
            let summary = match kind {
                Kind::Http => sample.send_request(vm)?,
                Kind::Network => sample.send_connection(vm)?,
                Kind::Service => "a service gets no traffic".to_owned(),
            };
            let state = vm.state();
            state.host.observations.ignored_traffic = kind != Kind::Service
                && state.has_read_root_id
                && state.activity_count == activity_count;
            vm.tick().map(|()| summary)
        })
    }

    /// Whether the module exports a callback for requests, and whether one for connections. A
    /// module from an SDK has both.
    pub(super) fn exports_http_and_network_callbacks(&self) -> (bool, bool) {
        let exports = |prefixes: &[&str]| {
            let mut exports = self.module.exports();
            exports.any(|export| prefixes.iter().any(|prefix| export.name().starts_with(prefix)))
        };
        (
            exports(&["proxy_on_request", "proxy_on_response"]),
            exports(&["proxy_on_new_connection", "proxy_on_downstream", "proxy_on_upstream"]),
        )
    }

    /// Whether the callback for trailers traps. Few plugins have code for trailers, so such a trap
    /// comes from an SDK that does not expect HTTP traffic.
    pub(super) fn traps_on_trailers(&self) -> bool {
        let record = self.with_plugin(|vm| {
            let stream = vm.open_stream()?;
            vm.call("proxy_on_response_trailers", &[stream, 0]).map(|_| String::new())
        });
        record.certainly_failed_in("proxy_on_response_trailers")
    }

    /// A VM whose clock and random numbers are the same in every trial that begins at `date`.
    pub(super) fn repeatable_vm(&self, date: SystemTime) -> Vm {
        let (clock, random) = (Clock::of_fuel(date), fastrand::Rng::with_seed(1));
        Vm::new(
            self.module,
            self.request,
            HostState { clock, random, ..HostState::new(self.request) },
        )
    }

    /// Such a VM, ready for traffic. `date` counts from 1970.
    pub(super) fn repeatable_worker(&self, date: Duration) -> Result<Vm, Abort> {
        let mut vm = self.repeatable_vm(SystemTime::UNIX_EPOCH + date);
        self.set_up_worker(&mut vm).map(|()| vm)
    }

    /// Sets up one more VM of a plugin whose start and configuration have passed already.
    pub(super) fn set_up_worker(&self, vm: &mut Vm) -> Result<(), Abort> {
        Simulator { progress: &|_| {}, ..*self }.set_up(vm)
    }

    fn with_plugin(&self, traffic: impl FnOnce(&mut Vm) -> Result<String, Abort>) -> RunRecord {
        let (mut vm, result) = self.set_up_vms();
        let result = result.and_then(|()| {
            self.enter_stage(&mut vm, Stage::Request);
            let (fuel, summary) = (vm.used_fuel(), traffic(&mut vm));
            vm.state().host.observations.traffic_fuel = vm.used_fuel() - fuel;
            Ok((Stage::Request, summary?))
        });
        let HostState { log, observations, .. } = vm.into_host_state();
        RunRecord { result, log, observations }
    }

    /// Envoy validates a plugin in one VM, and then sets up another for its main thread and for
    /// each worker. Returns the last VM, or the one that failed.
    fn set_up_vms(&self) -> (Vm, Result<(), Abort>) {
        let began = cpu_time::of_thread();
        let mut vm = Vm::new(self.module, self.request, HostState::new(self.request));
        if let Err(abort) = self.set_up(&mut vm) {
            return (vm, Err(abort));
        }
        for number in 2..=MAX_VMS {
            let mut host = vm.into_host_state();
            host.log.clear_logs();
            // The third VM loses its first compare-and-swap, the fourth VM its second, and so on.
            host.shared_data.begin_vm((number > 2).then(|| number - 2));
            let (earlier_answers, deliveries) =
                (host.log.simulated_answer_count(), host.ready_queues.len());
            vm = Vm::new(self.module, self.request, host);
            let result = self.set_up(&mut vm);
            let host = &mut vm.state().host;
            if let Err(abort) = result {
                // An earlier VM passed with these simulated answers, so they cannot explain the
                // failure.
                host.log.forget_first_simulated_answers(earlier_answers);
                let lost_key = host.shared_data.lost_key();
                let lost_key = lost_key.map(|key| printable(&String::from_utf8_lossy(key), 60));
                return (vm, Err(Abort { later_vm: Some(LaterVm { number, lost_key }), ..abort }));
            }
            let may_differ =
                host.shared_data.needs_another_vm() || host.ready_queues.len() > deliveries;
            // Further VMs must not make a healthy plugin run out of time.
            let has_time = cpu_time::of_thread().saturating_sub(began) < self.request.timeout / 4;
            if !may_differ || (number > 2 && !has_time) {
                break;
            }
        }
        vm.state().host.shared_data.stop_racing();
        (vm, Ok(()))
    }

    fn set_up(&self, vm: &mut Vm) -> Result<(), Abort> {
        let plugin = &self.request.plugin;
        self.enter_stage(vm, Stage::Start);
        vm.start(self.module, self.request)?;
        vm.state().is_configuration_readable = true;
        vm.call("proxy_on_context_create", &[ROOT, 0])?;
        vm.state().is_configuration_readable = false;
        // SDKs read the root id to choose the plugin's code. That has worked, so an unknown root id
        // cannot explain a later failure.
        vm.state().host.log.forget_simulated_answer(UNKNOWN_ROOT_ID);
        vm.pass_configuration("proxy_on_vm_start", &plugin.vm_configuration, "refused to start")?;

        self.enter_stage(vm, Stage::Configure);
        vm.state().is_configuration_readable = true;
        let refusal = match plugin.configuration.len() {
            0 => "refused the configuration, which is empty",
            _ => "refused the configuration",
        };
        vm.pass_configuration("proxy_on_configure", &plugin.configuration, refusal)?;
        vm.state().is_configuration_readable = false;
        Ok(())
    }

    fn enter_stage(&self, vm: &mut Vm, stage: Stage) {
        vm.stage = stage;
        (self.progress)(stage);
    }
}

impl Vm {
    /// Calls a callback that receives a configuration, and fails if the callback returns false.
    fn pass_configuration(
        &mut self,
        callback: &'static str,
        text: &[u8],
        refusal: &str,
    ) -> Result<(), Abort> {
        match self.call(callback, &[ROOT, text.len() as u32])? {
            Some(0) => Err(self.abort(callback, AbiViolation(refusal.to_owned()).into())),
            _ => Ok(()),
        }
    }
}

/// As many as an Envoy with eight workers sets up.
const MAX_VMS: usize = 10;
