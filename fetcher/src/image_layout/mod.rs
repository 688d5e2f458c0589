//! OCI image layouts, in which modules and their signatures cross an air gap.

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

/// The annotations of an entry in `index.json`. Later releases must read them.
const REF_NAME: &str = oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME;
const CONTAINERD_NAME: &str = "io.containerd.image.name";
/// The URL as it prints.
const URL: &str = "wasm-larder.url";
/// The cache's key for a URL that does not print in full.
const KEY: &str = "wasm-larder.key";
