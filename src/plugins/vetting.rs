//! Holds a plugin's good versions against the signature rules, at a start and after each change.

use std::time::Duration;

use futures_util::future::join_all;
use larder_fetcher::Fetcher;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Declaration,
    memory::{Version, Vetting},
    repair::request_for,
};

/// By the signatures in the cache. This blocks.
pub(super) fn vet(fetcher: &Fetcher, version: &Version) -> Vetting {
    let approval =
        version.url.parse().and_then(|source| fetcher.approval(&source, &version.subjects()));
    match approval {
        Ok(approval) => Vetting { signers: approval.signers, refusal: None },
        Err(error) => Vetting { signers: Vec::new(), refusal: Some(error.into()) },
    }
}

/// A version may be signed, though no rule has asked so far. It runs on while that is looked up.
pub(super) async fn seek_signatures(
    fetcher: Fetcher,
    declaration: Option<Declaration>,
    versions: Vec<Version>,
) {
    let seek = async |version: &Version| {
        let request = request_for(version, declaration.as_ref())?;
        fetcher.seek_approval(&request, &version.subjects()).await.ok()
    };
    let _ = timeout(PATIENCE, join_all(versions.iter().map(seek))).await;
}

/// Key files change without a word, so it asks.
pub(super) async fn follow_rules(fetcher: Fetcher, edition: watch::Sender<u64>) {
    loop {
        sleep(INTERVAL).await;
        let fetcher = fetcher.clone();
        if let Ok(now) = spawn_blocking(move || fetcher.rules_edition()).await {
            edition.send_if_modified(|known| std::mem::replace(known, now) != now);
        }
    }
}

const PATIENCE: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_millis(500);
