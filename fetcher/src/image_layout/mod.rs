//! Imports and exports OCI image layouts, which carry modules and signatures across an air gap.

mod copier;
mod export;
mod files;
mod import;
mod index;
mod manifest;
mod naming;
mod writer;

pub use self::{
    export::{Export, Exported},
    import::Image,
    index::Layout,
};

/// The annotations of an entry in `index.json`. Later releases must still read them.
const REF_NAME: &str = oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME;
const CONTAINERD_NAME: &str = "io.containerd.image.name";
/// The source's URL, with any login or query redacted.
const URL: &str = "wasm-larder.url";
/// The cache's key for the full URL, if that had to be redacted.
const KEY: &str = "wasm-larder.key";
