//! Binds the listeners that the configuration names, and starts serving on them.

use std::sync::Arc;

use larder_envoy::EnvoyDelivery;
use larder_plugins::Supervisor;

use crate::{
    config::{Address, Config},
    http::{AppState, Certificate, Listener, Protocol, Server, gate, routes, webhook},
};

pub(super) struct Listeners {
    api: Listener,
    probes: Option<Listener>,
    xds: Option<Listener>,
    pub(super) gate: Option<Listener>,
    webhook: Option<Listener>,
}

pub(super) struct Servers {
    /// At the end, these finish the answers that are under way.
    pub(super) drained: Vec<Server>,
    /// The probes and xDS answer until the process ends.
    _others: Vec<Server>,
}

impl Listeners {
    /// This blocks.
    pub(super) fn bind(config: &Config) -> anyhow::Result<Self> {
        let bind = |address: Option<&Address>| address.map(Listener::bind).transpose();
        let webhook = config.controller.as_ref().and_then(|it| it.webhook.as_ref());
        Ok(Self {
            api: Listener::bind(&config.listen)?,
            probes: bind(config.probe_listen.as_ref())?,
            xds: bind(config.envoy.xds_listen.as_ref())?,
            gate: bind(config.gate.as_ref().map(|gate| &gate.listen))?,
            webhook: bind(webhook.map(|webhook| &webhook.listen))?,
        })
    }

    /// Also logs the addresses, which tell a caller the ports that the system chose.
    pub(super) fn serve(
        self,
        state: &Arc<AppState>,
        delivery: &EnvoyDelivery,
        tasks: &Supervisor,
        cache_dir: &str,
    ) -> anyhow::Result<Servers> {
        let Self { api, probes, xds, gate, webhook } = self;
        let [probe_listen, xds_listen, gate_listen, webhook_listen] =
            [&probes, &xds, &gate, &webhook]
                .map(|it| it.as_ref().map(|it| tracing::field::display(it.address())));
        let listen = api.address();
        let remote = |certificate: Option<&Arc<Certificate>>| {
            if let Some(certificate) = certificate {
                tasks.spawn("follows a certificate", certificate.clone().follow());
            }
            certificate.map(Certificate::server_config).transpose().map(Protocol::Remote)
        };

        let (mut drained, mut others) = (Vec::new(), Vec::new());
        drained.push(api.serve(routes::api(state.clone()), Protocol::Http1, tasks)?);
        if let Some((listener, gate)) = gate.zip(state.gate.clone()) {
            gate.follow_login(tasks);
            let protocol = remote(gate.certificate.as_ref())?;
            drained.push(listener.serve(gate::router(gate, state), protocol, tasks)?);
        }
        if let Some((listener, webhook)) = webhook.zip(state.webhook.clone()) {
            let protocol = remote(Some(&webhook.certificate))?;
            drained.push(listener.serve(
                webhook::router(webhook, state.clone()),
                protocol,
                tasks,
            )?);
        }
        if let Some(listener) = probes {
            others.push(listener.serve(routes::probes(state.clone()), Protocol::Http1, tasks)?);
        }
        if let Some(listener) = xds {
            let router =
                larder_envoy::router(state.plugins.clone(), delivery, state.relay.clone(), tasks);
            others.push(listener.serve(router, Protocol::Grpc, tasks)?);
        }
        let version = crate::VERSION;
        tracing::info!(%listen, probe_listen, xds_listen, gate_listen, webhook_listen, cache_dir, version, "serving");
        Ok(Servers { drained, _others: others })
    }
}
