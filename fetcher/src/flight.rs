//! One pull for all the callers in this process that want the same thing.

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

use crate::{
    Answer, Code, Error, Request, Source, fetcher::Shared, patience::Patience, pull::Pull,
};

#[derive(Default)]
pub(crate) struct Flights(Mutex<Tables>);

/// Kept apart, so that no other caller waits in the lookups' queue.
#[derive(Default)]
struct Tables {
    lookups: HashMap<Request, Flight>,
    others: HashMap<Request, Flight>,
}

impl Tables {
    fn of(&mut self, is_lookup: bool) -> &mut HashMap<Request, Flight> {
        if is_lookup { &mut self.lookups } else { &mut self.others }
    }
}

impl Flights {
    /// Starts the pull, unless it is under way. It runs as a task of its own.
    ///
    /// A caller with `places` is a lookup, which is refused past a limit. Only a later caller
    /// needs one of them, so that a crowd keeps no other pull from starting.
    pub(crate) fn join(
        &self,
        shared: &Arc<Shared>,
        request: &Request,
        places: Option<&Arc<Semaphore>>,
    ) -> Result<Flight, Error> {
        let (mut tables, is_lookup) = (self.0.lock(), places.is_some());
        let flights = tables.of(is_lookup);
        if let Some(flight) = flights.get(request) {
            let Ok(place) = places.map(|places| places.clone().try_acquire_owned()).transpose()
            else {
                let detail = "joining the pull: too many callers are waiting; try again later";
                return Err(Error::new(Code::Unavailable, detail));
            };
            return Ok(flight.share(place));
        }
        let same_host = |other: &&Request| other.source.host() == request.source.host();
        if is_lookup
            && (flights.len() >= MAX_LOOKUPS
                || flights.keys().filter(same_host).count() >= MAX_LOOKUPS_PER_HOST)
        {
            let detail = format!(
                "starting the pull: {} others are under way; try again later",
                flights.len()
            );
            return Err(Error::new(Code::Unavailable, detail));
        }
        let patience = Patience::new(shared.setbacks.is_recent(request));
        let (sender, result) = watch::channel(None);
        let cancel = Arc::new(Cancel::default());
        let flight =
            Flight { result, patience: patience.clone(), cancel: cancel.clone(), _place: None };
        flights.insert(request.clone(), flight.share(None));
        drop(tables);

        let landing =
            Landing { shared: shared.clone(), request: request.clone(), is_lookup, cancel };
        tokio::spawn(async move {
            let result = {
                let Landing { shared, request, cancel, .. } = &landing;
                let pull = Pull { shared, request, patience, is_lookup };
                tokio::select! {
                    biased;
                    () = cancel.signal.notified() => return,
                    result = pull.run() => result,
                }
            };
            // First, so that a caller who has the result never finds this flight again.
            drop(landing);
            sender.send_replace(Some(result));
        });
        Ok(flight)
    }

    pub(crate) fn is_queued(&self, request: &Request, is_lookup: bool) -> bool {
        self.0.lock().of(is_lookup).get(request).is_some_and(|flight| flight.patience.is_queued())
    }

    /// Ends every pull of the source. Their callers join a new one.
    pub(crate) fn cancel(&self, source: &Source) {
        let mut tables = self.0.lock();
        for is_lookup in [false, true] {
            let of_source = tables.of(is_lookup).extract_if(|request, _| request.source == *source);
            for (_, flight) in of_source {
                flight.cancel.is_set.store(true, Ordering::SeqCst);
                flight.cancel.signal.notify_one();
            }
        }
    }
}

pub(crate) struct Flight {
    result: watch::Receiver<Option<Result<Answer, Error>>>,
    patience: Patience,
    cancel: Arc<Cancel>,
    _place: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct Cancel {
    is_set: AtomicBool,
    signal: Notify,
}

impl Flight {
    fn share(&self, place: Option<OwnedSemaphorePermit>) -> Self {
        let (result, patience) = (self.result.clone(), self.patience.clone());
        Self { result, patience, cancel: self.cancel.clone(), _place: place }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancel.is_set.load(Ordering::SeqCst)
    }

    pub(crate) async fn result(&mut self) -> Result<Answer, Error> {
        let result =
            self.result.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::new(Code::Unavailable, "the pull was cut short")))
    }

    /// Gives up once the pull has stalled. The pull itself goes on.
    pub(crate) async fn result_while_moving(&mut self) -> Result<Answer, Error> {
        loop {
            match timeout_at(self.patience.deadline(), self.result()).await {
                Ok(result) => return result,
                Err(_) if self.patience.is_moving() => {}
                Err(_) => {
                    return Err(Error::new(Code::Unavailable, "the source is slow to answer"));
                }
            }
        }
    }
}

/// Takes the flight off the list, also after a panic.
struct Landing {
    shared: Arc<Shared>,
    request: Request,
    is_lookup: bool,
    cancel: Arc<Cancel>,
}

impl Drop for Landing {
    fn drop(&mut self) {
        let mut tables = self.shared.flights.0.lock();
        // The entry of a cancelled pull is gone, and a new pull may have its key.
        if !self.cancel.is_set.load(Ordering::SeqCst) {
            tables.of(self.is_lookup).remove(&self.request);
        }
    }
}

const MAX_LOOKUPS: usize = 128;
const MAX_LOOKUPS_PER_HOST: usize = 96;
