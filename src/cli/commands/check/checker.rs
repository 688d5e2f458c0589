//! Checks one candidate: works out its settings, fetches its module, and runs preflight.

use larder_cache::{Module, Store};
use larder_envoy::EnvoyDelivery;
use larder_fetcher::{Code, ControlPlane, Request, SignatureCheck};
use larder_plugins::{PluginSpec, Redactor, Settings, trial_plugin};
use larder_preflight::{Interface, Plugin, PluginTests, Report, Runner, Stage, Target, Verdict};

use super::{
    Args, advice,
    candidate::{Candidate, Origin},
    comparison::Comparison,
    fetch::CheckFetcher,
    outcome::{Checked, Findings, Outcome},
    plugin_args::Overrides,
};
use crate::{
    config::{Config, read_tests},
    http::api_types::Problem,
};

pub(super) struct Checker {
    overrides: Overrides,
    /// The tests of `--tests`, which replace the declared ones.
    tests: Option<PluginTests>,
    names_a_module: bool,
    fetcher: CheckFetcher,
    /// The module of `--against`. It has its own fetcher, since only one of the two may be a file.
    older: Option<(Candidate, CheckFetcher)>,
    /// This is `None` under `host: none`, which turns preflight off.
    preflight: Option<(Target, Runner)>,
}

impl Checker {
    /// `names_a_file` is true if the command line names a local file as the module. This blocks.
    pub(super) fn new(
        args: &Args,
        config: &Config,
        names_a_file: bool,
        older: Option<Candidate>,
    ) -> anyhow::Result<Self> {
        let (overrides, tests) =
            (args.settings.read()?, args.tests.as_deref().map(read_tests).transpose()?);
        let fetcher = CheckFetcher::new(config, names_a_file)?;
        let older = older.map(|older| {
            CheckFetcher::new(config, older.request.source.is_file()).map(|it| (older, it))
        });
        let mut preflight = None;
        if let Some(options) = &config.preflight {
            let mut runner = options.runner()?;
            if !args.fresh {
                // The runner does not create the parent directory. If that fails here, the check
                // merely stores no verdict.
                let _ = std::fs::create_dir_all(&config.cache_dir);
                runner = runner.storing_in(config.cache_dir.join("trials"));
            }
            preflight = Some((options.target.clone(), runner));
        }
        let (names_a_module, older) = (args.module.is_some(), older.transpose()?);
        Ok(Self { overrides, tests, names_a_module, fetcher, older, preflight })
    }

    pub(super) async fn check(&self, mut candidate: Candidate) -> Outcome {
        match self.examine(&mut candidate).await {
            Ok(findings) => Outcome::Checked(Box::new(Checked { candidate, findings })),
            Err(problem) => {
                let problem = problem.with_url(&candidate.name);
                Outcome::NotChecked(Some(Box::new(candidate)), problem)
            }
        }
    }

    /// The cache that holds the local files which have been checked.
    pub(super) fn scratch_store(&self) -> Store {
        self.fetcher.scratch.store().clone()
    }

    /// The error says why no verdict could be reached.
    async fn examine(&self, candidate: &mut Candidate) -> Result<Findings, Problem> {
        if candidate.request.semver.is_some() {
            candidate.request = self.fetcher.resolve(&candidate.request).await?;
            candidate.name = candidate.request.url();
        }
        let plugin = self.plugin_for(candidate).await?;
        if self.preflight.is_none() && (!plugin.tests.is_empty() || self.older.is_some()) {
            let detail = "--against and tests need a trial, which `host: none` turns off";
            return Err(Problem::new(Code::InvalidRequest, detail));
        }
        let (request, plane) = (&candidate.request, candidate.plane());
        let mut findings = self.fetch_and_try(&self.fetcher, request, plane, &plugin).await?;
        if let Some((older, fetcher)) = &self.older
            && (self.names_a_module || !candidate.is_fallback())
        {
            let of_older = self.fetch_and_try(fetcher, &older.request, plane, &plugin).await;
            let of_older = of_older.map_err(|mut problem| {
                problem.detail = format!("--against {}: {}", older.name, problem.detail);
                problem
            })?;
            findings.comparison = Comparison::new(&older.name, &of_older.report, &findings.report);
        }
        findings.advice = advice::for_report(&candidate.origin, &plugin, &findings.report);
        // Settings from a file may hold secrets, and this output often goes to a CI log.
        let redactor = match candidate.origin {
            Origin::FlagsAlone => Redactor::default(),
            _ => Redactor::new(&plugin),
        };
        let has_secrets = plugin.secret_revision.is_some();
        findings.redact(&redactor, has_secrets);
        Ok(findings)
    }

    async fn plugin_for(&self, candidate: &Candidate) -> Result<Plugin, Problem> {
        let mut plugin = match &candidate.origin {
            Origin::FlagsAlone => Plugin::default(),
            Origin::Resource(_, settings) => settings.plugin.clone(),
            Origin::Declared { plugin, is_fallback } => {
                self.declared_plugin(plugin, *is_fallback).await?
            }
        };
        self.overrides.apply_to(&mut plugin);
        // Tests describe the wanted module, so a fallback gets them only if it is named.
        if let Some(tests) = &self.tests
            && (self.names_a_module || !candidate.is_fallback())
        {
            plugin.tests = tests.clone();
        }
        // A resource is never given this process's variables unasked, since in CI they hold tokens.
        if let Origin::Resource(_, settings) = &candidate.origin {
            plugin.environment_is_partial =
                settings.host_variables.iter().any(|name| !plugin.environment.contains_key(name));
        }
        Ok(plugin)
    }

    async fn declared_plugin(
        &self,
        spec: &PluginSpec,
        is_fallback: bool,
    ) -> Result<Plugin, Problem> {
        let mut settings = spec.module_spec(is_fallback).settings.clone();
        if self.overrides.replaces_configuration() {
            // The values would be discarded, so a machine that lacks the Secrets can still check.
            settings =
                Settings { configuration_from: Vec::new(), ..Settings::clone(&settings) }.into();
        }
        if !settings.configuration_from.is_empty() {
            self.fetcher.watch_secrets();
        }
        let delivery = EnvoyDelivery::default();
        let plugin = trial_plugin(&spec.name, &settings, &self.fetcher.secrets, &delivery).await;
        let mut plugin = plugin.map_err(|detail| Problem::new(Code::InvalidRequest, detail))?;
        if !is_fallback {
            plugin.tests = spec.tests.clone();
        }
        Ok(plugin)
    }

    async fn fetch_and_try(
        &self,
        fetcher: &CheckFetcher,
        request: &Request,
        plane: Option<ControlPlane>,
        plugin: &Plugin,
    ) -> Result<Findings, Problem> {
        use Code::{IncompatibleModule, InvalidModule, NoModule, TooLarge};
        let (module, signature_check, (interface, report)) =
            match fetcher.fetch(request, plane).await {
                Ok((module, signature_check)) => {
                    let result = self.run_preflight(&module, plane, plugin).await;
                    let result = result.map_err(|error| Problem::new(Code::DiskError, error))?;
                    (Some(module), signature_check, result)
                }
                Err(error)
                    if matches!(
                        error.code(),
                        IncompatibleModule | InvalidModule | NoModule | TooLarge
                    ) =>
                {
                    let report = Report::new(Verdict::Fail, Stage::Validate, error.to_string());
                    (None, SignatureCheck::default(), (None, report))
                }
                Err(error) => return Err(error.into()),
            };
        if report.could_not_run {
            return Err(Problem::new(Code::Unavailable, report.reason));
        }
        Ok(Findings {
            matches_no_rule: fetcher.checks_signatures
                && module.is_some()
                && signature_check == SignatureCheck::default(),
            untried_tests: plugin.tests.names().skip(report.tests.len()).map(Into::into).collect(),
            module,
            signature_check,
            interface,
            report,
            comparison: None,
            advice: None,
        })
    }

    async fn run_preflight(
        &self,
        module: &Module,
        plane: Option<ControlPlane>,
        plugin: &Plugin,
    ) -> anyhow::Result<(Option<Interface>, Report)> {
        let Some((mut target, runner)) = self.preflight.clone() else {
            let reason = "it is valid WebAssembly, and `host: none` asks for no more";
            return Ok((None, Report::new(Verdict::Pass, Stage::Validate, reason)));
        };
        if plane == Some(ControlPlane::Higress) {
            target = target.for_higress();
        }
        let (path, owned_target) = (module.path.clone(), target.clone());
        let interface = tokio::task::spawn_blocking(move || owned_target.check(&path)).await??;
        let report = if interface.problems.is_empty() {
            runner.with_target(target).trial(&module.path, plugin).await
        } else {
            Report::new(Verdict::Fail, Stage::Interface, format!("it does not fit {target}"))
        };
        Ok((Some(interface), report))
    }
}
