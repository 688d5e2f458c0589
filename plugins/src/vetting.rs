//! Holds a plugin's good versions against the signature rules, at a start and after each change.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use larder_fetcher::{Approval, Error, Fetcher, Request};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Declaration, Shared, Wishes,
    repair::request_for,
    version::{Version, Vetting},
};
use crate::supervisor::joined;

/// Puts the rules in force. This blocks.
pub(super) fn require(fetcher: &Fetcher, wishes: &Wishes) -> Result<(), Error> {
    fetcher.require(&wishes.rules)?;
    for plugin in wishes.plugins.iter().filter(|_| !wishes.rules.is_empty()) {
        // A slip in a pattern switches a rule off.
        if fetcher.approval(&plugin.wanted.request.source, &[]) == Ok(Approval::default()) {
            tracing::warn!(plugin = plugin.name, "no signature rule matches this plugin");
        }
    }
    Ok(())
}

/// By the signatures in the cache. This blocks.
pub(super) fn vet(fetcher: &Fetcher, version: &Version) -> Vetting {
    // Its signatures may have left the cache with its module. Pulling it again checks them.
    if version.path.is_none() {
        return version.vetting.clone();
    }
    let approval =
        version.url.parse().and_then(|source| fetcher.approval(&source, &version.subjects()));
    match approval {
        Ok(approval) => Vetting { signers: approval.signers, refusal: None },
        Err(error) => Vetting { signers: Vec::new(), refusal: Some(error.into()) },
    }
}

/// A version may have signatures that no rule has asked for so far. It runs on meanwhile.
pub(super) async fn seek_signatures(
    shared: Arc<Shared>,
    declaration: Option<Declaration>,
    versions: Vec<Version>,
) {
    let seek =
        async |version| seek(&shared, &request_for(version, declaration.as_ref())?, version).await;
    join_all(versions.iter().map(seek)).await;
}

/// For a rule that was added while the sidecar was down. Without this, a signed version would be
/// dropped for signatures that nobody has asked the registry for.
pub(super) async fn seek_at_start(
    shared: &Shared,
    declaration: Option<Arc<Declaration>>,
    versions: &mut [Version],
) {
    let seek = async |version: &mut Version| {
        let request = request_for(version, declaration.as_deref())?;
        let approval = seek(shared, &request, version).await?;
        version.vetting = Vetting { signers: approval.signers, refusal: None };
        Some(())
    };
    join_all(versions.iter_mut().filter(|version| version.vetting.refusal.is_some()).map(seek))
        .await;
}

/// Lets a few searches run at a time, so that each ends soon even when all plugins search at once.
pub(super) struct SignatureSearches {
    turns: Semaphore,
    answers: watch::Sender<()>,
}

impl Default for SignatureSearches {
    fn default() -> Self {
        Self { turns: Semaphore::new(PARALLEL_SEARCHES), answers: watch::Sender::new(()) }
    }
}

/// A silent registry must not hold up a plugin that is in the cache. Waiting for a turn does not
/// count as silence while other searches get answers.
pub(super) async fn seek(
    shared: &Shared,
    request: &Request,
    version: &Version,
) -> Option<Approval> {
    let SignatureSearches { turns, answers } = &shared.searches;
    let mut others = answers.subscribe();
    let silence = async { while timeout(SEARCH_TIMEOUT, others.changed()).await.is_ok() {} };
    let _turn = tokio::select! {
        turn = turns.acquire() => turn.ok()?,
        () = silence => return None,
    };
    let subjects = version.subjects();
    let answer =
        timeout(SEARCH_TIMEOUT, shared.fetcher.seek_approval(request, &subjects)).await.ok()?;
    answers.send_replace(());
    answer.ok()
}

/// Key files change without a word, so it asks.
pub(super) async fn follow_rules(fetcher: Fetcher, edition: watch::Sender<u64>) {
    loop {
        sleep(INTERVAL).await;
        let fetcher = fetcher.clone();
        if let Some(now) = joined(spawn_blocking(move || fetcher.rules_edition()).await) {
            edition.send_if_modified(|known| std::mem::replace(known, now) != now);
        }
    }
}

const PARALLEL_SEARCHES: usize = 16;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_millis(500);
