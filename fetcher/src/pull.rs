//! What every pull does, whatever its source: take turns, check the pin, commit.

use std::time::Duration;

use larder_cache::{Digest, Entry, Module, Provenance, Staged, Store};
use tokio::time::Instant;

use crate::{
    Answer, Approval, Code, Error, Event, Outcome, Request, blocking,
    cached::{Cached, answer, check_pin, subjects},
    fetcher::Shared,
    file, oci,
    patience::Patience,
    policy::Action,
    signatures::Dossier,
    source::Location,
    web,
};

pub(crate) struct Pull<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) request: &'a Request,
    pub(crate) patience: Patience,
    /// It came through [`Fetcher::with_max_waiting`](crate::Fetcher::with_max_waiting).
    pub(crate) is_lookup: bool,
}

/// What a source has to offer.
pub(crate) enum Offer {
    /// A module that the cache holds, perhaps under another name.
    Held(Module),
    New(Staged),
}

impl<'a> Pull<'a> {
    /// For work that no other caller waits for.
    pub(crate) fn apart(shared: &'a Shared, request: &'a Request) -> Self {
        Self { shared, request, patience: Patience::new(false), is_lookup: false }
    }

    pub(crate) async fn run(&self) -> Result<Answer, Error> {
        let arrived = Instant::now();
        // Before taking the turn, so that callers who need no Secret do not wait for this one.
        if let Some(secret) = &self.request.secret
            && let Err(error) = Box::pin(oci::named_secret(self, secret)).await
        {
            return self.conclude(Err(error), arrived.elapsed());
        }
        self.in_turn(|| self.claim_and_pull(arrived)).await
    }

    async fn claim_and_pull(&self, arrived: Instant) -> Result<Answer, Error> {
        self.exclusively(self.request.source.name().key(), async {
            // Whoever had the turn before may have done the work.
            let (action, cached) = match self.shared.look(self.request, &[Action::Serve]).await? {
                (Action::Serve, Some(cached)) => return cached.answer(self.request, Outcome::Hit),
                other => other,
            };
            self.shared.setbacks.wait_out(self.request, arrived).await?;
            let started = Instant::now();
            // While the source answers. If it fails, so will the commit, with its reason.
            let prepare = async {
                cached.is_none() && self.on_store(|store| Ok(store.prepare()?)).await.is_ok()
            };
            let (result, _) =
                tokio::join!(Box::pin(self.ask_source(action, cached.as_ref())), prepare);
            self.conclude(result, started.elapsed())
        })
        .await
    }

    /// Ends a pull whose source still has what is cached.
    pub(crate) async fn keep(&self, cached: &Cached, dossier: Dossier) -> Result<Answer, Error> {
        check_pin(&cached.entry, self.request)?;
        let version = self
            .request
            .version
            .clone()
            .filter(|version| cached.entry.version.as_ref() != Some(version));
        let (entry, source) = (cached.entry.clone(), self.request.source.clone());
        let rules = self.shared.rules.clone();
        self.on_store(move |store| {
            let evicted = || {
                Error::new(
                    Code::Unavailable,
                    "the cached copy went while the source was asked; try again",
                )
            };
            let module = store.module(&entry.module)?.ok_or_else(evicted)?;
            // Forgetting the version only costs a request, so a full disk is no failure here.
            if let Some(Err(error)) =
                version.map(|version| store.confirm(&module, source.name(), &version))
            {
                tracing::debug!(%error, "the version is not recorded");
            }
            let approval = rules.file(&source, &subjects(&source, &entry), dossier)?;
            Ok(answer(&source, &entry, module, Outcome::Revalidated, approval))
        })
        .await
    }

    /// Ends a pull by pointing the URL at what the source offers, if the pin, the denied
    /// digests, the admission check and the signature rules allow.
    pub(crate) async fn accept(
        &self,
        offer: Offer,
        mut provenance: Provenance,
        dossier: Dossier,
        cached: Option<&Cached>,
    ) -> Result<Answer, Error> {
        let before = cached.map(|cached| cached.entry.clone());
        provenance.version =
            self.request.version.clone().or_else(|| before.as_ref()?.version.clone());
        let (request, gate) = (self.request.clone(), self.shared.gate.clone());
        let (denials, rules) = (self.shared.denials.clone(), self.shared.rules.clone());
        self.on_store(move |store| {
            let name = request.source.name();
            let (digest, applicant) = match &offer {
                Offer::Held(module) => (module.digest, module.into()),
                Offer::New(staged) => (staged.digest(), staged.into()),
            };
            let entry = Entry::new(name, digest, &provenance);
            check_pin(&entry, &request).map_err(|error| error.about(digest))?;
            denials.check([entry.index, entry.manifest, Some(digest)])?;
            gate.admit(digest, applicant)?;
            let approval = rules
                .file(&request.source, &subjects(&request.source, &entry), dossier)
                .map_err(|error| error.about(digest))?;
            let module = match offer {
                Offer::Held(module) => store.link(&module, name, provenance).map(|()| module)?,
                Offer::New(staged) => {
                    let size = staged.path().metadata().ok().map(|file| file.len());
                    let committed = store.commit(staged, name, provenance);
                    committed.map_err(|error| Error::from(error).needing_room(size))?
                }
            };
            let digests = |entry: &Entry| (entry.module, entry.manifest, entry.index);
            let same = before.is_some_and(|before| digests(&before) == digests(&entry));
            let outcome = if same { Outcome::Revalidated } else { Outcome::Pulled };
            Ok(answer(&request.source, &entry, module, outcome, approval))
        })
        .await
    }

    /// What the cache has on record for an answer. Its manifests begin with the one that the URL
    /// names, and are missing if the record has just changed.
    pub(crate) async fn provenance(&self, answer: &Answer) -> Result<Provenance, Error> {
        let name = self.request.source.name().clone();
        let outermost = answer.index.or(answer.manifest).unwrap_or(answer.module.digest);
        let manifest = answer.manifest;
        self.on_store(move |store| {
            let by_digest = [Some(outermost), manifest].into_iter().flatten();
            let entries = (store.entry(&name).into_iter())
                .chain(by_digest.filter_map(|digest| store.entry_by_digest(&name, &digest)))
                .filter(|entry| entry.manifest == manifest && entry.has_digest(&outermost));
            let mut records = entries.filter_map(|entry| store.provenance(&name, &entry));
            let mut provenance = records.next().unwrap_or_default();
            // A second tag of one image is recorded without a download.
            provenance.packaging =
                provenance.packaging.take().or_else(|| records.find_map(|it| it.packaging));
            let manifests = provenance.manifests.into_iter();
            provenance.manifests = manifests.skip_while(|it| Digest::of(it) != outermost).collect();
            Ok(provenance)
        })
        .await
    }

    /// Adds to the URL's own record, if that still describes `answer`. The caller has the URL's
    /// turn. A failure only costs a later request, so a full or read-only disk is no error.
    pub(crate) async fn amend_record(
        &self,
        answer: &Answer,
        change: impl FnOnce(&mut Provenance) + Send + 'static,
    ) {
        let (name, answer) = (self.request.source.name().clone(), answer.clone());
        let amend = move |store: &Store| {
            let entry = store.entry(&name).filter(|entry| {
                (entry.module, entry.manifest) == (answer.module.digest, answer.manifest)
            });
            if let Some(mut provenance) = entry.and_then(|entry| store.provenance(&name, &entry)) {
                change(&mut provenance);
                store.link(&answer.module, &name, provenance)?;
            }
            Ok(())
        };
        if let Err(error) = self.on_store(amend).await {
            tracing::debug!(%error, "the record is not updated");
        }
    }

    pub(crate) async fn stored_signatures(&self, subjects: Vec<Digest>) -> Result<Dossier, Error> {
        let (rules, source) = (self.shared.rules.clone(), self.request.source.clone());
        blocking(move || Ok(rules.known(&source, &subjects))).await
    }

    pub(crate) async fn on_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store = self.request.store(&self.shared.store);
        blocking(move || work(&store)).await
    }

    pub(crate) fn notify(&self, event: Event) {
        if let Some(observer) = &self.shared.options.observer {
            observer(&self.request.source, event);
        }
    }

    async fn ask_source(&self, action: Action, cached: Option<&Cached>) -> Result<Answer, Error> {
        match &self.request.source.location {
            Location::Registry(reference) => oci::pull(self, reference, action, cached).await,
            Location::Web(url) => web::pull(self, url, cached).await,
            Location::File(path) => file::pull(self, path, cached).await,
        }
    }

    fn conclude(&self, result: Result<Answer, Error>, elapsed: Duration) -> Result<Answer, Error> {
        self.shared.setbacks.note(self.request, result.as_ref().err());
        let url = &self.request.source;
        match &result {
            Ok(Answer { outcome: Outcome::Pulled, module, .. }) => {
                tracing::info!(%url, module = %module.digest, size = module.size, ?elapsed, "pulled");
            }
            Ok(_) => tracing::debug!(%url, ?elapsed, "revalidated"),
            Err(error) => tracing::warn!(%url, code = %error.code(), %error, "pull failed"),
        }
        if let Ok(Answer { approval: Approval { warning: Some(warning), .. }, .. }) = &result {
            tracing::info!(%url, %warning, "a signature rule would refuse it");
        }
        let outcome = result.as_ref().map(|answer| answer.outcome).map_err(Error::code);
        self.notify(Event::Finished { result: outcome, elapsed });
        result
    }
}
