//! Authenticates to a registry: its challenges, the logins to try, and the tokens that they give.

pub(super) mod challenge;
pub(super) mod logins;
pub(super) mod token;
pub(super) mod token_cache;
