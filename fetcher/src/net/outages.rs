//! Keeps requests away from a host that is down, apart from a few that probe it.
//!
//! A host counts as down once several of its paths have failed with no answer in between. It may be
//! that only those paths are broken, so a path that has not failed yet gets probes of its own. A
//! background task, the prober, also repeats the last failed request.

use std::{collections::HashSet, num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::HttpCall;
use crate::error::{Code, Error};

pub(crate) struct Outages {
    /// By `host[:port]`.
    hosts: Mutex<LruCache<String, Host>>,
    recoveries: watch::Sender<()>,
}

#[derive(Default)]
struct Host {
    /// The paths whose last request failed.
    failing: HashSet<String>,
    /// The first few paths that have failed since the host last answered.
    failed_in_a_row: Vec<String>,
    outage: Option<Outage>,
    has_prober: bool,
}

struct Outage {
    /// The latest failure, and the request that repeats it.
    error: Error,
    call: HttpCall,
    /// Set while all failures are in one repository. Other repositories are then asked as usual.
    only_repository: Option<String>,
    /// Until then, requests wait for a probe's result, so that a short outage fails no pull.
    wait_until: Instant,
    last_requested: Instant,
    /// The path being probed. It may be requested until it fails, since a probe that needs a token
    /// takes two requests.
    probed_path: Option<String>,
    next_probe: Instant,
    probe_pause: Duration,
    next_new_path: Instant,
}

impl Default for Outages {
    fn default() -> Self {
        Self { hosts: Mutex::new(LruCache::sparse(MAX_HOSTS)), recoveries: watch::Sender::new(()) }
    }
}

impl Outages {
    /// Fails if the host is down, unless this request may probe it. Early in an outage, it waits
    /// for the result of another request's probe.
    pub(super) async fn wait_if_down(
        &self,
        host: &str,
        path: &str,
        is_head: bool,
    ) -> Result<(), Error> {
        while !self.may_send(host, path, is_head)? {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Returns whether the caller must start the host's prober.
    pub(super) fn on_failure(&self, host: &str, call: HttpCall, error: Error) -> bool {
        let (mut hosts, now) = (self.hosts.lock(), Instant::now());
        let (state, path) = (hosts.get_or_insert_mut(host.into(), Host::default), call.url.path());
        if state.failing.len() >= MAX_PATHS {
            state.failing.clear();
        }
        state.failing.insert(path.into());
        if let Some(outage) = &mut state.outage {
            outage.only_repository.take_if(|only| Some(&**only) != repository(path));
            outage.probed_path.take_if(|probed| probed == path);
            (outage.error, outage.call) = (error, call);
        } else {
            if !state.failed_in_a_row.iter().any(|known| known == path) {
                state.failed_in_a_row.push(path.into());
            }
            if state.failed_in_a_row.len() < PATHS_FOR_OUTAGE {
                return false;
            }
            let is_only =
                |it: &&str| state.failed_in_a_row.iter().all(|path| repository(path) == Some(it));
            state.outage = Some(Outage {
                only_repository: repository(path).filter(is_only).map(Into::into),
                error,
                call,
                wait_until: now + SHORT_FAILURE,
                last_requested: now,
                probed_path: None,
                next_probe: now + FIRST_PROBE_PAUSE,
                probe_pause: FIRST_PROBE_PAUSE,
                next_new_path: now,
            });
        }
        !std::mem::replace(&mut state.has_prober, true)
    }

    pub(super) fn on_answer(&self, host: &str, path: &str) {
        let mut hosts = self.hosts.lock();
        let Some(state) = hosts.get_mut(host) else { return };
        state.failing.remove(path);
        state.failed_in_a_row.clear();
        state.outage.take_if(|outage| outage.covers(path));
    }

    /// Lets the next request probe the host.
    pub(crate) fn allow_probe(&self, host: &str) {
        if let Some(outage) = self.hosts.lock().get_mut(host).and_then(|it| it.outage.as_mut()) {
            outage.next_probe = Instant::now();
        }
    }

    /// The request for the prober to send. `None` ends the prober: the host is back, or nothing has
    /// been requested from it for a long time.
    pub(super) fn prober_call(&self, host: &str) -> Option<HttpCall> {
        let mut hosts = self.hosts.lock();
        let state = hosts.get_mut(host)?;
        state.outage.take_if(|outage| outage.last_requested.elapsed() > IDLE_TIMEOUT);
        state.has_prober = state.outage.is_some();
        state.outage.as_ref().map(|outage| outage.call.clone())
    }

    pub(super) fn announce_recovery(&self) {
        self.recoveries.send_replace(());
    }

    pub(crate) fn recoveries(&self) -> watch::Receiver<()> {
        self.recoveries.subscribe()
    }

    /// `false` means that the request should wait.
    fn may_send(&self, host: &str, path: &str, is_head: bool) -> Result<bool, Error> {
        let (mut hosts, now) = (self.hosts.lock(), Instant::now());
        let Some(Host { failing, outage: Some(outage), .. }) = hosts.get_mut(host) else {
            return Ok(true);
        };
        if !outage.covers(path) {
            return Ok(true);
        }
        outage.last_requested = now;
        // A failed HEAD proves nothing, so the GET that follows it is the probe.
        if !is_head {
            if outage.probed_path.as_deref() == Some(path) {
                return Ok(true);
            }
            let is_due = now >= outage.next_probe;
            if is_due || (now >= outage.next_new_path && !failing.contains(path)) {
                if is_due {
                    let is_short = now < outage.wait_until && outage.probe_pause < SHORT_FAILURE;
                    outage.probe_pause =
                        if is_short { outage.probe_pause * 2 } else { PROBE_PAUSE };
                    outage.next_probe = now + outage.probe_pause;
                } else {
                    outage.next_new_path = now + NEW_PATH_PAUSE;
                }
                outage.probed_path = Some(path.into());
                outage.wait_until = outage.wait_until.max(now + PROBE_WAIT);
                return Ok(true);
            }
            let is_young = outage.probe_pause < PROBE_PAUSE;
            if now < outage.wait_until && (is_young || outage.probed_path.is_some()) {
                return Ok(false);
            }
        }
        Err(outage
            .error
            .with_code(Code::Unavailable)
            .with_note("it is down, and is probed every few seconds"))
    }
}

impl Outage {
    fn covers(&self, path: &str) -> bool {
        self.only_repository.as_deref().is_none_or(|only| repository(path) == Some(only))
    }
}

/// From `/v2/<repository>/<kind>/<tag or digest>`.
fn repository(path: &str) -> Option<&str> {
    path.strip_prefix("/v2/")?.rsplitn(3, '/').nth(2)
}

const PATHS_FOR_OUTAGE: usize = 3;
/// About as long as the attempts of a single pull take.
const SHORT_FAILURE: Duration = Duration::from_secs(3);
const FIRST_PROBE_PAUSE: Duration = Duration::from_millis(150);
const PROBE_WAIT: Duration = Duration::from_secs(1);
// These three pauses come to 20 probes a minute. A probe that needs a token is two requests.
const PROBE_PAUSE: Duration = Duration::from_secs(15);
const NEW_PATH_PAUSE: Duration = Duration::from_secs(8);
pub(super) const PROBER_PAUSE: Duration = Duration::from_millis(7500);
const IDLE_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_PATHS: usize = 2048;
const MAX_HOSTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
