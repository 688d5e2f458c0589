//! Finds the module in a download, going by its bytes and not by its media type or name.
//!
//! Archives are read as streams and never extracted, so an entry's name never becomes a path on
//! disk.

mod archive;
mod consumer;
mod format;
mod layer;
mod search;
mod whiteouts;

pub(crate) use self::{
    archive::normalised_path,
    consumer::BodyConsumer,
    format::is_html,
    layer::{Layer, LayerReader, LayerRole},
    search::ModuleSearch,
};
