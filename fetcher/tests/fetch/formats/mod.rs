//! URLs, images and archives, and finding the module in them.

mod fuzz;
mod images;
mod istio_rules;
mod urls;
