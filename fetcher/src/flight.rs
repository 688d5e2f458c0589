//! One pull for all the callers in this process that want the same thing.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, timeout_at},
};

use crate::{Answer, Code, Error, Request, fetcher::Shared, patience::Patience, pull::Pull};

#[derive(Default)]
pub(crate) struct Flights(Mutex<HashMap<Request, Flight>>);

impl Flights {
    /// Starts the pull, unless it is under way. It runs as a task of its own.
    /// Only a later caller needs one of the `places`, so that a crowd keeps no other pull from starting.
    pub(crate) fn join(
        &self,
        shared: &Arc<Shared>,
        request: &Request,
        places: &Arc<Semaphore>,
    ) -> Result<Flight, Error> {
        let mut flights = self.0.lock();
        if let Some(flight) = flights.get(request) {
            let Ok(place) = places.clone().try_acquire_owned() else {
                let detail = "joining the pull: too many callers are waiting; try again later";
                return Err(Error::new(Code::Unavailable, detail));
            };
            return Ok(flight.share(Some(place)));
        }
        let same_host =
            flights.keys().filter(|other| other.source.host() == request.source.host()).count();
        if flights.len() >= MAX_FLIGHTS || same_host >= MAX_FLIGHTS_PER_HOST {
            let detail = format!(
                "starting the pull: {} others are under way; try again later",
                flights.len()
            );
            return Err(Error::new(Code::Unavailable, detail));
        }
        let failing = shared.setbacks.is_recent(request);
        let patience = Patience::new(failing);
        let (sender, result) = watch::channel(None);
        let flight = Flight { result, patience: patience.clone(), _place: None };
        flights.insert(request.clone(), flight.share(None));
        drop(flights);

        let landing = Landing { shared: shared.clone(), request: request.clone() };
        tokio::spawn(async move {
            let result =
                Pull { shared: &landing.shared, request: &landing.request, patience }.run().await;
            // First, so that a caller who has the result never finds this flight again.
            drop(landing);
            sender.send_replace(Some(result));
        });
        Ok(flight)
    }
}

pub(crate) struct Flight {
    result: watch::Receiver<Option<Result<Answer, Error>>>,
    patience: Patience,
    _place: Option<OwnedSemaphorePermit>,
}

impl Flight {
    fn share(&self, place: Option<OwnedSemaphorePermit>) -> Self {
        Self { result: self.result.clone(), patience: self.patience.clone(), _place: place }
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
                Err(_) if self.patience.deadline() > Instant::now() => {}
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
}

impl Drop for Landing {
    fn drop(&mut self) {
        self.shared.flights.0.lock().remove(&self.request);
    }
}

/// Each holds a few file descriptors, of which a process often has 1,024.
const MAX_FLIGHTS: usize = 128;
const MAX_FLIGHTS_PER_HOST: usize = 96;
