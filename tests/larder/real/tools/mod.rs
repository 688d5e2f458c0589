//! Pulls what real registry clients and signers have pushed.

mod buildah;
mod cosign;
mod crane;
mod oras;

use super::*;
