//! The proxy of the quickstart: real Envoy if it is on the `PATH`, and otherwise a simulated one.

use std::{process::Command, thread};

use larder_testkit::{
    client, eventually,
    real::Envoy,
    xds::{Connection, Peer, Proto, Subscriber, Variant, resources::restart_report},
};
use serde_json::Value;

pub(crate) enum Proxy {
    Real(Envoy),
    /// It accepts each plugin without running it. This is its stream of statistics.
    Simulated(Peer),
}

impl Proxy {
    /// `pasted` is the output of `larder envoy-config --json`, and `xds` the sidecar's address.
    pub(crate) fn start(pasted: &Value, xds: &str) -> Self {
        if Command::new("envoy").arg("--version").output().is_ok() {
            return Self::Real(Envoy::start(&Envoy::around(pasted)));
        }
        println!("There is no `envoy` on the PATH, so this run simulates one, and its crash.\n");
        let connection = Connection::open(xds);
        let (plugins, statistics) = (connection.ecds(Variant::Sotw), connection.statistics());
        thread::spawn(move || {
            let mut subscriber = Subscriber::new(Variant::Sotw, NODE, &["hello".into()]);
            subscriber.subscribe(&plugins);
            subscriber.ack_until_end(&plugins);
        });
        statistics.send(Proto::of(1, Proto::of(1, Proto::of(1, NODE))));
        Self::Simulated(statistics)
    }

    pub(crate) fn await_release(&self, label: &str) {
        let Self::Real(envoy) = self else { return };
        let answer = || client::send(&envoy.address(), "GET", "/", &[USER]).ok();
        eventually(label, || answer().filter(|it| it.header("x-hello") == Some(label)));
        println!("Envoy answers with `x-hello: {label}`");
    }

    /// Sends the request on which the release crashes.
    pub(crate) fn crash(&self) -> anyhow::Result<()> {
        match self {
            Self::Real(envoy) => {
                let response =
                    client::send(&envoy.address(), "GET", "/", &[USER, ("x-break-hello", "1")])?;
                println!("A rare request crashes it, and gets {}", response.status);
            }
            Self::Simulated(statistics) => {
                statistics.send(restart_report("hello"));
                println!("The simulated Envoy reports that it has crashed");
            }
        }
        Ok(())
    }
}

const NODE: &str = "simulated";
const USER: (&str, &str) = ("authorization", "alice");
