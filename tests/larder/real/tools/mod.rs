//! Exchanges images with real registry clients and signers.

mod buildah;
mod cosign;
mod crane;
mod gate;
mod oras;
mod push;

use super::*;
