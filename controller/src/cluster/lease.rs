//! Chooses the one replica that writes, by a Lease.
//!
//! No clocks are compared. A replica takes the Lease once it has itself seen no change for the
//! Lease's duration, and the holder stops writing well before that.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, api::PostParams, core::ObjectMeta};
use larder_credentials::api_server::ApiError;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;

pub(crate) struct Election {
    cluster: Arc<Cluster>,
    lease_name: String,
    identity: String,
    leads_until: Mutex<Option<Instant>>,
}

/// A resource version of the Lease, and when this replica first saw it.
type Observed = Option<(Option<String>, Instant)>;

impl Election {
    pub(crate) fn new(cluster: Arc<Cluster>, lease_name: String) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or("larder".into());
        // `RandomState` is seeded by the system. A seed from the clock could repeat in pods that
        // start together.
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), &host);
        Self {
            cluster,
            lease_name,
            identity: format!("{host}_{random:016x}"),
            leads_until: Mutex::default(),
        }
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.leads_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Calls `on_change` when this replica has begun or ceased to lead. Never returns.
    pub(crate) async fn run(&self, on_change: impl Fn()) {
        let (mut observed, mut was_leader) = (None, false);
        loop {
            let started = Instant::now();
            let no_answer = |_| Err(ApiError::Other("the API server does not answer".into()));
            let result = timeout(REQUEST_TIMEOUT, self.try_to_lead(&mut observed))
                .await
                .unwrap_or_else(no_answer);
            match result {
                Ok(leads) => *self.leads_until.lock() = leads.then_some(started + RENEW_DEADLINE),
                // Another replica was quicker.
                Err(ApiError::Conflict) => *self.leads_until.lock() = None,
                Err(_) => {}
            }
            let error = result.as_ref().err().filter(|error| !matches!(error, ApiError::Conflict));
            self.cluster.set_problem(&format!("the Lease {}", self.lease_name), error);
            let is_leader = self.is_leader();
            if std::mem::replace(&mut was_leader, is_leader) != is_leader {
                tracing::info!(is_leader, identity = self.identity, "the leader has changed");
                on_change();
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Gives the Lease up, so that another replica need not wait for it. `run` must have ended.
    pub(crate) async fn resign(&self) -> Result<(), ApiError> {
        if self.leads_until.lock().take().is_some() {
            let mut lease = self.api()?.get(&self.lease_name).await?;
            let holder = &mut lease.spec.get_or_insert_default().holder_identity;
            if holder.take_if(|holder| *holder == self.identity).is_some() {
                self.api()?.replace(&self.lease_name, &PostParams::default(), &lease).await?;
            }
        }
        Ok(())
    }

    /// Returns whether this replica now holds the Lease.
    async fn try_to_lead(&self, observed: &mut Observed) -> Result<bool, ApiError> {
        let (api, name, params) = (self.api()?, &self.lease_name, PostParams::default());
        let mut lease = match api.get(name).await.map_err(ApiError::from) {
            Err(ApiError::NotFound) => {
                let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
                api.create(&params, &Lease { metadata, spec: Some(self.spec()) }).await?;
                return Ok(true);
            }
            other => other?,
        };
        let version = lease.metadata.resource_version.clone();
        observed.take_if(|(known, _)| *known != version);
        let (_, since) = observed.get_or_insert((version, Instant::now()));
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref());
        let is_taken = holder.is_some_and(|holder| !holder.is_empty() && holder != self.identity);
        if is_taken && since.elapsed() < LEASE_DURATION {
            return Ok(false);
        }
        lease.spec = Some(self.spec());
        api.replace(name, &params, &lease).await?;
        Ok(true)
    }

    fn spec(&self) -> LeaseSpec {
        LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        }
    }

    fn api(&self) -> Result<Api<Lease>, ApiError> {
        self.cluster.client().map(Api::default_namespaced)
    }
}

/// These three are the defaults of Kubernetes' own controllers.
const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
