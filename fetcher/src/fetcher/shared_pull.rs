//! Lets all callers in this process who make the same request share one pull.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, watch},
    time::timeout_at,
};

use super::{Fetcher, run_pull::run_pull};
use crate::{
    error::{Code, Error},
    pull::{Pull, StallDeadline},
    request::{Answer, Request, Source},
    sources::SourcePull,
};

#[derive(Default)]
pub(super) struct SharedPulls(Mutex<Tables>);

/// The running pulls. Those of lookups are kept apart, so that other callers never wait behind the
/// lookups' lower limits.
#[derive(Default)]
struct Tables {
    lookups: HashMap<Request, SharedPull>,
    others: HashMap<Request, SharedPull>,
}

impl Tables {
    fn of(&mut self, is_lookup: bool) -> &mut HashMap<Request, SharedPull> {
        if is_lookup { &mut self.lookups } else { &mut self.others }
    }
}

impl Fetcher {
    /// Joins the running pull for `request`, or starts one as a task of its own.
    ///
    /// A lookup needs a waiter's permit only to join. So many that wait for one pull do not
    /// keep other pulls from starting.
    pub(super) fn join_pull(&self, request: &Request) -> Result<SharedPull, Error> {
        let (mut tables, is_lookup) = (self.shared_pulls.0.lock(), self.is_for_lookups());
        let pulls = tables.of(is_lookup);
        if let Some(running) = pulls.get(request) {
            let Ok(permit) =
                self.waiter_permits.clone().map(Semaphore::try_acquire_owned).transpose()
            else {
                let detail = "joining the pull: too many callers are waiting; try again later";
                return Err(Error::new(Code::Unavailable, detail));
            };
            return Ok(running.share(permit));
        }
        let same_host = |other: &&Request| other.source.host() == request.source.host();
        if is_lookup
            && (pulls.len() >= MAX_LOOKUPS
                || pulls.keys().filter(same_host).count() >= MAX_LOOKUPS_PER_HOST)
        {
            let detail =
                format!("starting the pull: {} others are under way; try again later", pulls.len());
            return Err(Error::new(Code::Unavailable, detail));
        }
        let stall_deadline = StallDeadline::new(self.context.backoff.is_recent(request));
        let (sender, result) = watch::channel(None);
        let cancel = Arc::new(Cancel::default());
        let running = SharedPull {
            result,
            stall_deadline: stall_deadline.clone(),
            cancel: cancel.clone(),
            _permit: None,
        };
        pulls.insert(request.clone(), running.share(None));
        drop(tables);

        let guard =
            SharedPullGuard { fetcher: self.clone(), request: request.clone(), is_lookup, cancel };
        tokio::spawn(async move {
            let result = {
                let SharedPullGuard { fetcher, request, cancel, .. } = &guard;
                let pull = Pull { context: &fetcher.context, request, stall_deadline, is_lookup };
                let pull = SourcePull { pull, state: &fetcher.sources };
                tokio::select! {
                    biased;
                    () = cancel.signal.notified() => return,
                    result = run_pull(&pull) => result,
                }
            };
            // Leave the table first, so that a caller who has the result cannot join this pull
            // again.
            drop(guard);
            sender.send_replace(Some(result));
        });
        Ok(running)
    }
}

impl SharedPulls {
    pub(super) fn is_queued(&self, request: &Request, is_lookup: bool) -> bool {
        self.0
            .lock()
            .of(is_lookup)
            .get(request)
            .is_some_and(|running| running.stall_deadline.is_queued())
    }

    /// Cancels every pull of the source. Their callers join a new one.
    pub(super) fn cancel(&self, source: &Source) {
        let mut tables = self.0.lock();
        for is_lookup in [false, true] {
            let of_source = tables.of(is_lookup).extract_if(|request, _| request.source == *source);
            for (_, running) in of_source {
                running.cancel.is_set.store(true, Ordering::SeqCst);
                running.cancel.signal.notify_one();
            }
        }
    }
}

pub(super) struct SharedPull {
    result: watch::Receiver<Option<Result<Answer, Error>>>,
    stall_deadline: StallDeadline,
    cancel: Arc<Cancel>,
    _permit: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct Cancel {
    is_set: AtomicBool,
    signal: Notify,
}

impl SharedPull {
    fn share(&self, permit: Option<OwnedSemaphorePermit>) -> Self {
        let (result, stall_deadline) = (self.result.clone(), self.stall_deadline.clone());
        Self { result, stall_deadline, cancel: self.cancel.clone(), _permit: permit }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.is_set.load(Ordering::SeqCst)
    }

    pub(super) async fn result(&mut self) -> Result<Answer, Error> {
        let result =
            self.result.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::new(Code::Unavailable, "the pull was cut short")))
    }

    /// Waits for the result, but gives up once the pull has stalled. The pull itself goes on.
    pub(super) async fn result_while_moving(&mut self) -> Result<Answer, Error> {
        loop {
            match timeout_at(self.stall_deadline.instant(), self.result()).await {
                Ok(result) => return result,
                Err(_) if self.stall_deadline.is_moving() => {}
                Err(_) => {
                    return Err(Error::new(Code::Unavailable, "the source is slow to answer"));
                }
            }
        }
    }
}

/// Removes the pull from its table when dropped, even after a panic.
struct SharedPullGuard {
    fetcher: Fetcher,
    request: Request,
    is_lookup: bool,
    cancel: Arc<Cancel>,
}

impl Drop for SharedPullGuard {
    fn drop(&mut self) {
        let mut tables = self.fetcher.shared_pulls.0.lock();
        // A cancelled pull is already removed, and a new pull may have taken its place.
        if !self.cancel.is_set.load(Ordering::SeqCst) {
            tables.of(self.is_lookup).remove(&self.request);
        }
    }
}

const MAX_LOOKUPS: usize = 128;
const MAX_LOOKUPS_PER_HOST: usize = 96;
