//! Suggests what the user can do about a trial that did not pass.

use larder_plugins::TrialMode;
use larder_preflight::{Plugin, Report, Stage, Verdict};

use super::candidate::Origin;

/// Returns a hint, if one applies. A plugin often fails only because the command line lacks a
/// setting that the proxy would give it.
pub(super) fn for_report(origin: &Origin, plugin: &Plugin, report: &Report) -> Option<String> {
    let is_declared = !matches!(origin, Origin::FlagsAlone);
    if report.verdict == Verdict::Pass || report.stage < Stage::Start {
        return None;
    }
    let before_traffic = report.stage < Stage::Request;
    let ended_in = |callback| report.reason.starts_with(callback);
    let was_in = |function| report.backtrace.iter().any(|frame| frame.ends_with(function));
    let logged = |words| report.logs.iter().any(|line| line.contains(words));
    let specific = [
        (
            matches!(origin, Origin::Declared { plugin, .. } if plugin.trial != TrialMode::Enforce),
            "the sidecar runs it all the same, since its `trial` is not `enforce`",
        ),
        (
            report.stage == Stage::Configure
                && plugin.configuration.starts_with("\u{feff}".as_bytes()),
            "the configuration starts with a byte-order mark, which the plugin got too",
        ),
        (
            plugin.kind.is_none() && !before_traffic && ended_in("proxy_on_context_create"),
            "it made no filter; if it is not meant to, pass --type SERVICE",
        ),
        (plugin.kind.is_some() && logged("invalid context"), "it may be of another --type"),
        (
            !is_declared && report.reason.contains("set allowOnHeadersStopIteration"),
            "if the proxy has that setting, pass --allow-on-headers-stop-iteration",
        ),
        (
            !is_declared && report.reason.contains("wrong pluginName"),
            "pass the name that its code is registered under with --root-id",
        ),
        (
            matches!(origin, Origin::Resource(..)) && plugin.environment_is_partial,
            "it gets variables from the proxy's environment; pass them with --env",
        ),
        (
            was_in(".createPluginContext") && logged("nil pointer"),
            "call proxywasm.SetVMContext in init(), since Go does not run main() in a plugin",
        ),
    ];
    if let Some((_, advice)) = specific.into_iter().find(|(applies, _)| *applies) {
        return Some(advice.into());
    }
    let unused = [
        (plugin.configuration.is_empty(), "--plugin-config"),
        (before_traffic && plugin.vm_configuration.is_empty(), "--vm-config"),
        (before_traffic && plugin.environment.is_empty(), "--env"),
        (before_traffic && plugin.root_id.is_none(), "--root-id"),
    ];
    let flags: Vec<_> = unused.into_iter().filter_map(|(is, flag)| is.then_some(flag)).collect();
    let may_help = (ended_in("proxy_on_") || report.reason.contains("trapped"))
        && !is_declared
        && !ended_in("instantiation")
        && !report.reason.contains("its first VM passed")
        && !report.reason.contains("trialLimits");
    (!flags.is_empty() && may_help)
        .then(|| format!("if the proxy gives it settings, pass them with {}", flags.join(", ")))
}
