//! The versions of proxy-wasm, and the functions in each.

use std::{fmt, sync::LazyLock};

use crate::types::{EnvoyVersion, Since, printable};

/// A version of proxy-wasm. It prints as its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// 0.1.0
    V0_1_0,
    /// 0.2.0
    V0_2_0,
    /// 0.2.1
    V0_2_1,
}

impl Abi {
    /// The version that a plugin declares by exporting a function of this name.
    pub(crate) fn from_marker(export: &str) -> Option<Self> {
        match export.strip_prefix(MARKER_PREFIX)? {
            "0_1_0" => Some(Self::V0_1_0),
            "0_2_0" => Some(Self::V0_2_0),
            "0_2_1" => Some(Self::V0_2_1),
            _ => None,
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::V0_1_0 => "0.1.0",
            Self::V0_2_0 => "0.2.0",
            Self::V0_2_1 => "0.2.1",
        }
    }
}

impl fmt::Display for Abi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A function that the host offers or that a plugin may export: one row of `functions.txt`.
pub(crate) struct Function {
    /// Who provides the function: `env`, `wasi` or `plugin`.
    provider: &'static str,
    name: &'static str,
    pub(crate) signature: Signature,
    /// The ABI versions that have the function. Empty means all of them.
    pub(crate) abis: &'static str,
    traits: &'static str,
}

impl Function {
    pub(crate) fn of_host(module: &str, name: &str) -> Option<&'static Self> {
        let provider = if is_wasi(module) { "wasi" } else { (module == "env").then_some("env")? };
        FUNCTIONS.iter().find(|row| row.provider == provider && row.name == name)
    }

    /// The rows for a plugin's export. A function whose signature has changed has several.
    pub(crate) fn of_plugin(name: &str) -> impl Iterator<Item = &'static Self> {
        FUNCTIONS.iter().filter(move |row| row.provider == "plugin" && row.name == name)
    }

    pub(crate) fn is_in(&self, abi: Abi) -> bool {
        self.abis.is_empty() || self.abis.contains(abi.as_str())
    }

    pub(crate) fn is_envoy_specific(&self) -> bool {
        self.name.starts_with("envoy_")
    }

    pub(crate) fn takes_a_pointer(&self) -> bool {
        self.traits.contains("memory")
    }

    pub(crate) fn available_since(&self) -> Since {
        match self.trait_since("since") {
            Since::Never => Since::Always,
            since => since,
        }
    }

    pub(crate) fn allowed_in_entry_point(&self) -> Since {
        self.trait_since("entry")
    }

    pub(crate) fn allowed_in_allocator(&self) -> Since {
        self.trait_since("allocator")
    }

    fn trait_since(&self, name: &str) -> Since {
        let Some(rest) = self.traits.split(' ').find_map(|word| word.strip_prefix(name)) else {
            return Since::Never;
        };
        rest.trim_start_matches(':').parse::<EnvoyVersion>().map_or(Since::Always, Since::Version)
    }
}

/// A function's type, as text.
#[derive(PartialEq, Eq)]
pub(crate) struct Signature(String);

impl Signature {
    pub(crate) fn new<T: fmt::Display>(
        params: impl IntoIterator<Item = T>,
        results: impl IntoIterator<Item = T>,
    ) -> Self {
        let params: Vec<_> = params.into_iter().map(|ty| ty.to_string()).collect();
        let results: Vec<_> = results.into_iter().map(|ty| ty.to_string()).collect();
        let arrow = if results.is_empty() { "" } else { " -> " };
        Self(format!("({}){arrow}{}", params.join(", "), results.join(", ")))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0, 120))
    }
}

pub(crate) fn is_wasi(module: &str) -> bool {
    matches!(module, "wasi_snapshot_preview1" | "wasi_unstable")
}

pub(crate) const MARKER_PREFIX: &str = "proxy_abi_version_";
/// The names of a plugin's allocator. The host uses the first one that the plugin exports.
pub(crate) const ALLOCATORS: [&str; 2] = ["malloc", "proxy_on_memory_allocate"];
/// Envoy's limit on one memory.
pub(crate) const MAX_MEMORY: u64 = 1 << 30;
/// V8's limit on one table.
pub(crate) const MAX_TABLE: u64 = 10_000_000;

static FUNCTIONS: LazyLock<Vec<Function>> = LazyLock::new(|| {
    let rows = include_str!("functions.txt").lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| {
        let mut cells = row.split('|').map(str::trim);
        let [provider, name, params, results, abis, traits] =
            std::array::from_fn(|_| cells.next().unwrap_or_default());
        let signature = Signature::new(params.split_whitespace(), results.split_whitespace());
        Function { provider, name, signature, abis, traits }
    })
    .collect()
});
