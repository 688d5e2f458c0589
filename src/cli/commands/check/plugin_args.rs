//! The flags of `larder check` that set a plugin up for its trial.

use std::{collections::BTreeMap, fs::File, io::Read, path::PathBuf};

use clap::builder::BoolishValueParser;
use larder_preflight::{Kind, Plugin};

use crate::error::UsageError;

#[derive(clap::Args, Clone, Default)]
pub(super) struct PluginArgs {
    /// The plugin's configuration, passed as it is [default: the declared one, else empty]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    plugin_config: Option<String>,

    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "plugin_config")]
    plugin_config_file: Option<PathBuf>,

    /// The VM's configuration [default: the declared one, else empty]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    vm_config: Option<String>,

    /// Envoy's vm_id, under which shared queues are found
    #[arg(long, value_name = "ID")]
    vm_id: Option<String>,

    /// Give the body to a plugin that pauses on headers, as Envoy's setting of this name does
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(hide_possible_values = true)]
    allow_on_headers_stop_iteration: Option<bool>,

    /// A variable for the plugin's environment; without a value, it comes from yours
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,

    /// Envoy's root_id, which Istio calls pluginName
    #[arg(long, visible_alias = "plugin-name", value_name = "NAME")]
    root_id: Option<String>,

    /// HTTP, NETWORK or SERVICE [default: HTTP, unless the plugin shows that it is NETWORK]
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<Kind>,
}

/// The flags, and the contents of the file and variables that they name, read once for all plugins.
pub(super) struct Overrides {
    args: PluginArgs,
    configuration: Option<Vec<u8>>,
    environment: BTreeMap<String, String>,
}

impl Overrides {
    pub(super) fn replaces_configuration(&self) -> bool {
        self.configuration.is_some()
    }

    pub(super) fn apply_to(&self, plugin: &mut Plugin) {
        let Self { args, configuration, environment } = self;
        plugin.kind = args.kind.or(plugin.kind);
        plugin.root_id = args.root_id.clone().or(plugin.root_id.take());
        plugin.vm_id = args.vm_id.clone().or(plugin.vm_id.take());
        if let Some(allow) = args.allow_on_headers_stop_iteration {
            plugin.allow_on_headers_stop_iteration = allow;
        }
        if let Some(text) = &args.vm_config {
            plugin.vm_configuration = text.clone().into();
        }
        if let Some(bytes) = configuration {
            plugin.configuration.clone_from(bytes);
        }
        plugin.environment.extend(environment.clone());
    }
}

impl PluginArgs {
    pub(super) fn read(&self) -> Result<Overrides, UsageError> {
        let mut configuration = self.plugin_config.clone().map(Vec::from);
        let mut environment = BTreeMap::new();
        if let Some(path) = &self.plugin_config_file {
            let invalid = |problem: &dyn std::fmt::Display| {
                UsageError(format!("--plugin-config-file {}: {problem}", path.display()))
            };
            let size = File::open(path).and_then(|file| {
                file.take(MAX_CONFIG_SIZE + 1).read_to_end(configuration.insert(Vec::new()))
            });
            if size.map_err(|error| invalid(&error))? as u64 > MAX_CONFIG_SIZE {
                return Err(invalid(&"it is larger than the limit of 4 MiB"));
            }
        }
        for variable in &self.env {
            let (name, value) = match variable.split_once('=') {
                Some(("", _)) => {
                    return Err(UsageError("--env needs a name before its `=`".into()));
                }
                Some((name, value)) => (name, value.to_owned()),
                None => {
                    let unset =
                        |_| UsageError(format!("--env {variable:?}: you have no such variable"));
                    (variable.as_str(), std::env::var(variable).map_err(unset)?)
                }
            };
            environment.insert(name.to_owned(), value);
        }
        Ok(Overrides { args: self.clone(), configuration, environment })
    }
}

const MAX_CONFIG_SIZE: u64 = 4 << 20;
