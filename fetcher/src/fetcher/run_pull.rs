//! The order of the steps of one pull: permit, lock, pull policy, backoff, source, report.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    error::Error,
    pull::{Action, LOG_TARGET, Pull, named_secret},
    request::{Answer, Event, Outcome, SignatureCheck},
    sources::SourcePull,
};

pub(super) async fn run_pull(pull: &SourcePull<'_>) -> Result<Answer, Error> {
    let arrived = Instant::now();
    // Wait for the Secret before taking the lock, so that requests which need no Secret are not
    // held up.
    if let Some(secret) = &pull.request.secret
        && let Err(error) = Box::pin(named_secret(pull, secret)).await
    {
        return report(pull, Err(error), arrived.elapsed());
    }
    pull.with_pull_permit(|| pull_under_lock(pull, arrived)).await
}

async fn pull_under_lock(pull: &SourcePull<'_>, arrived: Instant) -> Result<Answer, Error> {
    pull.with_lock(pull.request.source.name().key(), async {
        // The previous holder of the lock may have pulled the module.
        let (action, cached) =
            match pull.context.apply_policy(pull.request, &[Action::Serve]).await? {
                (Action::Serve, Some(cached)) => return cached.answer(pull.request, Outcome::Hit),
                other => other,
            };
        pull.context.backoff.wait(pull.request, arrived).await?;
        let started = Instant::now();
        // Create the cache's directories while the source answers. If that fails, the commit will
        // fail too and give the reason.
        let prepare = async {
            cached.is_none() && pull.with_store(|store| Ok(store.prepare()?)).await.is_ok()
        };
        let (result, _) = tokio::join!(Box::pin(pull.ask_source(action, cached.as_ref())), prepare);
        report(pull, result, started.elapsed())
    })
    .await
}

/// Records the result for the backoff, logs it, and tells the observer.
fn report(
    pull: &Pull<'_>,
    result: Result<Answer, Error>,
    elapsed: Duration,
) -> Result<Answer, Error> {
    pull.context.backoff.record(pull.request, result.as_ref().err());
    let url = &pull.request.source;
    match &result {
        Ok(Answer { outcome: Outcome::Pulled, module, .. }) => {
            tracing::info!(
                target: LOG_TARGET,
                %url, module = %module.digest, size = module.size, ?elapsed,
                "pulled"
            );
        }
        Ok(_) => tracing::debug!(target: LOG_TARGET, %url, ?elapsed, "revalidated"),
        Err(error) => {
            tracing::warn!(target: LOG_TARGET, %url, code = %error.code(), %error, "pull failed");
        }
    }
    if let Ok(Answer { signature_check: SignatureCheck { warning: Some(warning), .. }, .. }) =
        &result
    {
        tracing::info!(target: LOG_TARGET, %url, %warning, "a signature rule would refuse it");
    }
    let outcome = result.as_ref().map(|answer| answer.outcome).map_err(Error::code);
    pull.notify(Event::Finished { result: outcome, elapsed });
    result
}
