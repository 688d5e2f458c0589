//! Checks a plugin's saved versions against the signature rules, at a start and after each change.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use larder_fetcher::{Error, Fetcher, Request, SignatureCheck};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{ReconcileContext, repair::request_for};
use crate::{
    model::{DynamicConfig, PluginSpec, SignatureStatus, Version},
    supervisor::propagate_panic,
};

/// Puts the rules in force. This blocks.
pub(crate) fn apply_rules(fetcher: &Fetcher, config: &DynamicConfig) -> Result<(), Error> {
    fetcher.require(&config.rules)?;
    for plugin in config.plugins.iter().filter(|_| !config.rules.is_empty()) {
        // A typing error in a pattern would switch a rule off unnoticed.
        if fetcher.verify_signatures(&plugin.wanted.request.source, &[])
            == Ok(SignatureCheck::default())
        {
            tracing::warn!(plugin = plugin.name, "no signature rule matches this plugin");
        }
    }
    Ok(())
}

/// Checks a version by the signatures in the cache. This blocks.
pub(crate) fn verify_signatures(fetcher: &Fetcher, version: &Version) -> SignatureStatus {
    // The signatures may have left the cache with the module. They are checked when it is pulled
    // again.
    if version.path.is_none() {
        return version.signatures.clone();
    }
    let signature_check = version
        .url
        .parse()
        .and_then(|source| fetcher.verify_signatures(&source, &version.subjects()));
    match signature_check {
        Ok(signature_check) => SignatureStatus { signers: signature_check.signers, refusal: None },
        Err(error) => SignatureStatus { signers: Vec::new(), refusal: Some(error.into()) },
    }
}

/// Fetches the signatures that a new rule may need. The published version runs on meanwhile.
pub(crate) async fn fetch_all_signatures(
    context: Arc<ReconcileContext>,
    spec: Option<PluginSpec>,
    versions: Vec<Version>,
) {
    let fetch = async |version| {
        fetch_signatures(&context, &request_for(version, spec.as_ref())?, version).await
    };
    join_all(versions.iter().map(fetch)).await;
}

/// Fetches the signatures for a rule that was added while the sidecar was down. Without this, a
/// signed version would be dropped because nobody has asked the registry for its signatures.
pub(crate) async fn fetch_signatures_at_start(
    context: &ReconcileContext,
    spec: Option<Arc<PluginSpec>>,
    versions: &mut [Version],
) {
    let fetch = async |version: &mut Version| {
        let request = request_for(version, spec.as_deref())?;
        let signature_check = fetch_signatures(context, &request, version).await?;
        version.signatures = SignatureStatus { signers: signature_check.signers, refusal: None };
        Some(())
    };
    join_all(versions.iter_mut().filter(|version| version.signatures.refusal.is_some()).map(fetch))
        .await;
}

/// Limits how many fetches run at once, so that each ends in time even when all plugins start one.
pub(crate) struct SignatureFetches {
    permits: Semaphore,
    answers: watch::Sender<()>,
}

impl Default for SignatureFetches {
    fn default() -> Self {
        Self { permits: Semaphore::new(PARALLEL_FETCHES), answers: watch::Sender::new(()) }
    }
}

/// Gives up after a few seconds, because a silent registry must not hold up a cached plugin. The
/// wait for a permit does not time out while other fetches get answers.
pub(crate) async fn fetch_signatures(
    context: &ReconcileContext,
    request: &Request,
    version: &Version,
) -> Option<SignatureCheck> {
    let SignatureFetches { permits, answers } = &context.signature_fetches;
    let mut others = answers.subscribe();
    let silence = async { while timeout(FETCH_TIMEOUT, others.changed()).await.is_ok() {} };
    let _permit = tokio::select! {
        permit = permits.acquire() => permit.ok()?,
        () = silence => return None,
    };
    let subjects = version.subjects();
    let answer =
        timeout(FETCH_TIMEOUT, context.fetcher.fetch_signatures(request, &subjects).boxed())
            .await
            .ok()?;
    answers.send_replace(());
    answer.ok()
}

/// Polls the rules, because nothing announces a change to a key file.
pub(crate) async fn watch_rules(fetcher: Fetcher, generation: watch::Sender<u64>) {
    loop {
        sleep(POLL_INTERVAL).await;
        let fetcher = fetcher.clone();
        if let Some(now) =
            propagate_panic(spawn_blocking(move || fetcher.signature_generation()).await)
        {
            generation.send_if_modified(|known| std::mem::replace(known, now) != now);
        }
    }
}

const PARALLEL_FETCHES: usize = 16;
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
