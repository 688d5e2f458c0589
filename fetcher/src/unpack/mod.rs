//! Finds the module in what was downloaded, going by the bytes and not by their label.
//!
//! Archives are read and never unpacked: an entry's name is never a path on disk.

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
