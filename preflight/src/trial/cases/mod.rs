//! What follows the first request: the built-in exchanges, and a plugin's declared tests.

mod built_in;
pub(super) mod declared;
mod expectations;
mod growth;
pub(super) mod rounds;
#[cfg(test)]
mod tests;
