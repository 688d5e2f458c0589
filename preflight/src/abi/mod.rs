//! The versions of proxy-wasm, and the functions in each.

use std::{fmt, sync::LazyLock};

use crate::{EnvoyVersion, envoy_version::Since};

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
    pub(crate) fn marked_by(export: &str) -> Option<Self> {
        match export.strip_prefix(MARKER)? {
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

/// A row of `functions.txt`.
pub(crate) struct Function {
    place: &'static str,
    name: &'static str,
    pub(crate) signature: Signature,
    pub(crate) abis: &'static str,
    traits: &'static str,
}

impl Function {
    pub(crate) fn of_host(module: &str, name: &str) -> Option<&'static Self> {
        let place = if is_wasi(module) { "wasi" } else { (module == "env").then_some("env")? };
        TABLE.iter().find(|row| row.place == place && row.name == name)
    }

    /// A few have one row for each signature that they have had.
    pub(crate) fn of_plugin(name: &str) -> impl Iterator<Item = &'static Self> {
        TABLE.iter().filter(move |row| row.place == "plugin" && row.name == name)
    }

    pub(crate) fn is_in(&self, abi: Abi) -> bool {
        self.abis.is_empty() || self.abis.contains(abi.as_str())
    }

    pub(crate) fn is_envoys_own(&self) -> bool {
        self.name.starts_with("envoy_")
    }

    pub(crate) fn takes_a_pointer(&self) -> bool {
        self.traits.contains("memory")
    }

    pub(crate) fn exists(&self) -> Since {
        match self.has_trait("since") {
            Since::Never => Since::Always,
            since => since,
        }
    }

    pub(crate) fn suits_an_entry_point(&self) -> Since {
        self.has_trait("entry")
    }

    pub(crate) fn suits_the_allocator(&self) -> Since {
        self.has_trait("allocator")
    }

    fn has_trait(&self, name: &str) -> Since {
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
        f.write_str(&crate::report::printable(&self.0, 120))
    }
}

pub(crate) fn is_wasi(module: &str) -> bool {
    matches!(module, "wasi_snapshot_preview1" | "wasi_unstable")
}

pub(crate) const MARKER: &str = "proxy_abi_version_";
/// The first that a plugin exports is the one that is used.
pub(crate) const ALLOCATORS: [&str; 2] = ["malloc", "proxy_on_memory_allocate"];
/// Envoy's limit on one memory.
pub(crate) const MAX_MEMORY: u64 = 1 << 30;
/// V8's limit on one table.
pub(crate) const MAX_TABLE: u64 = 10_000_000;

static TABLE: LazyLock<Vec<Function>> = LazyLock::new(|| {
    let rows = include_str!("functions.txt").lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| {
        let mut cells = row.split('|').map(str::trim);
        let [place, name, params, results, abis, traits] =
            std::array::from_fn(|_| cells.next().unwrap_or_default());
        let signature = Signature::new(params.split_whitespace(), results.split_whitespace());
        Function { place, name, signature, abis, traits }
    })
    .collect()
});
