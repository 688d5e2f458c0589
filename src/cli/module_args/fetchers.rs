//! Picks the fetcher for each module. Higress needs its own, since its proxy has another interface.

use std::sync::Arc;

use larder_credentials::Secrets;
use larder_fetcher::{Admission, Fetcher, Observer};
use larder_preflight::Target;

use super::{ModuleRequest, Requests};
use crate::{app::build, config::Config};

pub(in crate::cli) struct Fetchers {
    /// Checks modules against the configured host.
    pub(in crate::cli) default: Fetcher,
    /// This is `None` unless there is a Higress resource and preflight is on.
    higress: Option<Fetcher>,
}

impl Fetchers {
    /// The caller has to spawn `Secrets::run`. This blocks.
    pub(in crate::cli) fn new(
        config: &Config,
        requests: &Requests,
        observer: Observer,
    ) -> anyhow::Result<(Self, Secrets)> {
        let (default, secrets) = build::fetcher(config, observer.clone())?;
        let mut higress = None;
        if let Some(preflight) = &config.preflight
            && requests.iter().flatten().any(ModuleRequest::is_for_higress)
        {
            let mut options = build::fetcher_options(config)?;
            (options.secrets, options.observer) = (secrets.clone(), Some(observer));
            options.admission = Some(higress_admission(preflight.target.clone().for_higress()));
            higress =
                Some(build::with_rules(config, Fetcher::new(default.store().clone(), options))?);
        }
        Ok((Self { default, higress }, secrets))
    }

    pub(in crate::cli) fn for_module(&self, module: &ModuleRequest) -> &Fetcher {
        self.higress.as_ref().filter(|_| module.is_for_higress()).unwrap_or(&self.default)
    }
}

fn higress_admission(target: Target) -> Admission {
    Arc::new(move |path| {
        let problems = target.check(path)?.problems;
        let refusal = || format!("the module does not fit Higress: {}", problems.join("; "));
        Ok((!problems.is_empty()).then(refusal))
    })
}
