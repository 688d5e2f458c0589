//! Words the error for an unknown key, with a hint at the key that the user probably meant.

use larder_plugins::text::keyword;

/// Returns the message for `key`. `known` lists the keys of the section in which it stands.
pub(super) fn unknown_key(key: &str, known: &[&str]) -> String {
    let problem = format!("unknown key `{}`", key.escape_debug());
    let key = keyword(key);
    let is_same = |name: &&str| keyword(name) == key;
    let advice = ADVICE
        .iter()
        .find(|(section, names, _)| known.contains(section) && names.iter().any(is_same));
    let nearest = |name: &str| format!("{problem}; the nearest known key is `{name}`");
    match (known.iter().copied().find(is_same), advice) {
        (Some(name), _) => nearest(name),
        (None, Some((_, _, advice))) => format!("{problem}; {advice}"),
        (None, None) => nearest_key(&key, known).map_or_else(|| problem.clone(), nearest),
    }
}

/// Returns the known key that is only a typo or two away from `key`.
fn nearest_key<'a>(key: &str, known: &[&'a str]) -> Option<&'a str> {
    let distances = known.iter().map(|name| (strsim::osa_distance(key, &keyword(name)), *name));
    distances
        .filter(|(distance, name)| *distance <= if name.len() < 10 { 1 } else { 2 })
        .min()
        .map(|(_, name)| name)
}

// A section is recognised by a key that only it has.
const TOP_LEVEL: &str = "cacheDir";
const REGISTRY: &str = "plainHttp";
const PLUGIN: &str = "failStrategy";
const PLUGIN_OR_FALLBACK: &str = "pluginConfig";
const VM: &str = "env";
const MATCH: &str = "pathPrefix";
const STEP: &str = "percent";

/// Each entry has a section, the keys that Istio, Envoy Gateway, Envoy or Kubernetes use there, and
/// what to do instead. Keys are compared without regard to case, `_` and `-`.
const ADVICE: &[(&str, &[&str], &str)] = &[
    (PLUGIN_OR_FALLBACK, &["config", "configuration"], "use `pluginConfig`"),
    (PLUGIN_OR_FALLBACK, &["image", "http", "uri", "http_uri", "filename"], "use `url`"),
    (PLUGIN_OR_FALLBACK, &["code", "remote", "local"], "use `url`, and `sha256` beside it"),
    (PLUGIN_OR_FALLBACK, &["digest", "checksum"], "use `sha256`"),
    (PLUGIN, &["rootID"], "use `pluginName`"),
    (PLUGIN, &["failOpen"], "use `failStrategy: FAIL_OPEN` or `failStrategy: FAIL_CLOSE`"),
    (PLUGIN, &["failure_policy"], "use `failStrategy`"),
    (PLUGIN, &["reload_config"], "use `failStrategy: FAIL_RELOAD`, whose back-off is fixed"),
    (PLUGIN, &["pullPolicy"], "use `imagePullPolicy`"),
    (
        PLUGIN,
        &["pullSecretRef", "pullSecret", "imagePullSecrets"],
        "use `imagePullSecret`, with the name of one Secret",
    ),
    (PLUGIN, &["vmID"], "use `id` under `vmConfig`"),
    (PLUGIN, &["env", "environment_variables"], "use `env` under `vmConfig`"),
    (PLUGIN, &["revisionHistoryLimit"], "use `keepVersions`"),
    (PLUGIN, &["tls", "caCertificateRef"], "use `caFile` or `tlsSecret` under `registries`"),
    (PLUGIN, &["verificationKey"], "use `signatures`, at the top of the file"),
    (
        PLUGIN,
        &["phase", "priority"],
        "larder has no equivalent: plugins run in the order of Envoy's filters",
    ),
    (
        PLUGIN,
        &["selector", "targetRef", "targetRefs", "targetSelectors"],
        "larder has no equivalent: a plugin runs wherever Envoy's configuration names it",
    ),
    (PLUGIN, &["capability_restriction_config"], NO_EQUIVALENT),
    (PLUGIN, &["apiVersion", "kind", "metadata", "spec", "wasm"], NOT_A_RESOURCE),
    (PLUGIN, &["hosts", "pathPrefix", "methods", "matchRules"], "use a list under `match`"),
    (PLUGIN, &["canary", "steps", "watch"], "use `steps` or `watch` under `rollout`"),
    (PLUGIN, &["disabled"], "use `enabled: false`"),
    (MATCH, &["mode", "ports"], "an entry has `hosts`, `pathPrefix` and `methods`"),
    (
        MATCH,
        &["path", "paths", "prefix", "uri"],
        "use `pathPrefix`, with one entry for each prefix",
    ),
    (MATCH, &["domain", "domains", "authority"], "use `hosts`"),
    (STEP, &["weight", "setWeight"], "use `percent`"),
    (STEP, &["duration", "pause", "interval"], "use `for`"),
    (VM, &["vm_id"], "use `id`"),
    (VM, &["config"], "use `configuration`"),
    (VM, &["environment_variables", "key_values"], "use `env`, a list of `name` and `value`"),
    (VM, &["host_env_keys", "hostKeys"], "use `env`, a list of `name` and `valueFrom: HOST`"),
    (VM, &["code"], "use the plugin's `url`"),
    (VM, &["runtime", "allow_precompiled", "nack_on_code_cache_miss"], NO_EQUIVALENT),
    (REGISTRY, &["insecure"], "use `plainHttp` or `insecureSkipVerify`"),
    (REGISTRY, &["imagePullSecret", "pullSecretRef"], "use `pullSecret`"),
    (REGISTRY, &["tls", "caCertificateRef"], "use `caFile` or `tlsSecret`"),
    (TOP_LEVEL, &["apiVersion", "kind", "metadata", "spec", "wasm"], NOT_A_RESOURCE),
    (TOP_LEVEL, &["xdsListen"], "put it under `envoy`"),
    (TOP_LEVEL, &["envoyDir"], "use `dir` under `envoy`"),
    (TOP_LEVEL, &["plainHttp"], "put it under its host in `registries`"),
    (TOP_LEVEL, &["trialMemory", "trialTimeout"], "use `memory` or `timeout` under `trialLimits`"),
    (
        TOP_LEVEL,
        &["dockerConfig", "secretsDir", "providerConfig", "providerBinDir"],
        "put it under `credentials`",
    ),
    (
        TOP_LEVEL,
        &["WASM_INSECURE_REGISTRIES", "insecureRegistries"],
        "use `plainHttp` or `insecureSkipVerify` under `registries`",
    ),
    (TOP_LEVEL, &["WASM_MODULE_EXPIRY"], "use `expiry`"),
    (TOP_LEVEL, &["WASM_HTTP_REQUEST_TIMEOUT"], "use `connectTimeout` and `silenceTimeout`"),
    (TOP_LEVEL, &["ISTIO_WASM_MAX_BINARY_SIZE_BYTES"], "use `maxModuleSize`"),
    (TOP_LEVEL, &["BLOCKED_CIDRS_IN_WASM_FETCH"], "use `denyNetworks`"),
    (TOP_LEVEL, &["WASM_PURGE_INTERVAL", "WASM_HTTP_REQUEST_MAX_RETRIES"], NO_EQUIVALENT),
];

const NO_EQUIVALENT: &str = "larder has no equivalent";
const NOT_A_RESOURCE: &str = "this file is no Kubernetes resource: each entry of `plugins` has a `name`, a `url` and its settings";
