//! [`Controller`], the entry point: runs the watches, the election and the queue of resources.

mod gate;
mod status;

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream};
use kube::runtime::{
    controller::{self, applier},
    reflector::ObjectRef,
};
use larder_plugins::{DynamicConfig, Supervisor};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

pub use self::{
    gate::GateResource,
    status::{ControllerStatus, ResourceStatus},
};
use crate::{
    admission::{self, Review, ReviewOutcome},
    cluster::{Cluster, Election, InputKey, InputKind, Inputs, ResourceStore},
    options::Options,
    reconcile::{self, Context},
    resource::{Plugin, Resource},
    tenant::Tenants,
};

/// Checks the plugins of a cluster's resources, and follows the tags that they name.
pub struct Controller {
    context: Arc<Context>,
    queue: Mutex<Option<mpsc::UnboundedReceiver<ObjectRef<Resource>>>>,
    supervisor: Supervisor,
    election_task: Supervisor,
    is_ready: AtomicBool,
}

impl Controller {
    /// Nothing runs until [`Self::start`] is called.
    pub fn new(options: Options, supervisor: Supervisor) -> Self {
        let (options, (triggers, queue)) = (Arc::new(options), mpsc::unbounded_channel());
        let cluster = Arc::new(Cluster::new(options.namespaces.clone()));
        let context = Context {
            resources: ResourceStore::new(triggers.clone()),
            inputs: Inputs::new(cluster.clone(), options.parse_tests),
            election: Election::new(cluster.clone(), options.lease_name.clone()),
            tenants: Tenants::new(options.clone(), triggers, supervisor.clone()),
            tracked: Mutex::default(),
            is_gate_reachable: AtomicBool::new(false),
            options,
            cluster,
        };
        Self {
            context: Arc::new(context),
            queue: Some(queue).into(),
            election_task: supervisor.group(),
            supervisor,
            is_ready: AtomicBool::new(false),
        }
    }

    /// Puts the denied digests and the signature rules of `config` in force for all resources. Call
    /// this before [`Self::start`], and after each reload.
    pub async fn restrict(&self, config: &DynamicConfig) -> anyhow::Result<()> {
        self.context.tenants.restrict(config).await?;
        self.context.resources.trigger(|resource| resource.following().is_some());
        Ok(())
    }

    /// Starts the controller's tasks.
    pub fn start(self: &Arc<Self>) {
        let (this, queue) = (self.clone(), self.queue.lock().take());
        self.supervisor.spawn("runs the controller", async move {
            let Context { cluster, resources, inputs, .. } = &*this.context;
            cluster.connect().await;
            let context = this.context.clone();
            this.election_task.spawn("elects a leader", async move {
                context.election.run(|| context.resources.trigger(|_| true)).await
            });
            tokio::join!(
                resources.watch(cluster),
                inputs.watch(|key| resources.trigger(|resource| names_input(resource, key))),
                reconcile_all(this.context.clone(), queue),
                this.sweep_periodically(),
                this.become_ready(),
            )
        });
    }

    /// Whether this replica knows the cluster's resources, and has had time to pull what they record.
    /// It then stays ready, whatever happens to the cluster.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// Call this once a mesh can pull from this replica's gate. Until then, no release is recorded.
    pub fn on_gate_reachable(&self) {
        self.context.is_gate_reachable.store(true, Ordering::Relaxed);
        self.context.resources.trigger(|resource| resource.following().is_some());
    }

    /// Decides a review within `time_limit`.
    pub async fn review(&self, review: Review, time_limit: Duration) -> ReviewOutcome {
        admission::review(&self.context, review, Instant::now() + time_limit).await
    }

    /// Stops writing, and lets another replica take over at once. The gate goes on serving.
    pub async fn resign(&self) {
        self.election_task.stop();
        if let Err(error) = self.context.election.resign().await {
            tracing::warn!(cause = error.message(), "cannot give up the Lease");
        }
    }

    async fn sweep_periodically(&self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            self.context.inputs.forget_unused();
            if self.context.resources.is_listed() {
                self.context.tenants.sweep(&self.context.resources.reader.state()).await;
            }
        }
    }

    /// A replica that lacks a recorded release would fail pulls that the others can serve. But one
    /// tenant's registry must not keep the gate from everyone, so the wait is bounded, and is short
    /// for the leader, which may be the only replica.
    async fn become_ready(&self) {
        while !self.context.resources.is_listed() {
            sleep(READINESS_INTERVAL).await;
        }
        let listed_at = Instant::now();
        let limit = || if self.context.election.is_leader() { LEADER_WAIT } else { FOLLOWER_WAIT };
        while self.awaits_a_release() && listed_at.elapsed() < limit() {
            sleep(READINESS_INTERVAL).await;
        }
        self.is_ready.store(true, Ordering::Relaxed);
    }
}

/// Runs the loop of kube's `Controller`, on one queue for all kinds and namespaces.
async fn reconcile_all(
    context: Arc<Context>,
    queue: Option<mpsc::UnboundedReceiver<ObjectRef<Resource>>>,
) {
    let queue = stream::unfold(queue, async |queue| {
        let mut queue = queue?;
        Some((Ok::<_, Infallible>(queue.recv().await?), Some(queue)))
    });
    let (store, config) =
        (context.resources.reader.clone(), controller::Config::default().concurrency(CONCURRENCY));
    let reconciler = |resource, context| reconcile::reconcile(resource, context).boxed();
    let mut results = pin!(applier(
        reconciler,
        reconcile::retry_later,
        context.clone(),
        store.clone(),
        queue,
        config
    ));
    while let Some(result) = results.next().await {
        if let Err(controller::Error::ObjectNotFound(gone)) = result {
            let reference = gone.into_kind_unchecked(());
            if store.get(&reference).is_none() {
                reconcile::forget(&context, &reference);
            }
        }
    }
}

fn names_input(resource: &Resource, (kind, namespace, name): &InputKey) -> bool {
    let names = |plugin: &Plugin| match kind {
        InputKind::Secret => plugin.secret.as_ref() == Some(name),
        InputKind::ConfigMap => plugin.tests_name() == Some(name),
    };
    resource.namespace == *namespace && resource.plugins.iter().any(names)
}

/// This bounds the requests that are at the API server at once.
const CONCURRENCY: u16 = 8;
const SWEEP_INTERVAL: Duration = Duration::from_secs(15);
const READINESS_INTERVAL: Duration = Duration::from_millis(200);
const LEADER_WAIT: Duration = Duration::from_secs(30);
const FOLLOWER_WAIT: Duration = Duration::from_secs(900);
