//! Signature rules: who must have signed what, and whether they have.

mod claims;
mod dossier;
mod keyless;
mod keys;
mod repository;
mod rule;
mod rulebook;

pub(crate) use self::{
    claims::{Attachment, Kind, signed_digest},
    dossier::{Dossier, MAX_EVIDENCE},
    rulebook::Rulebook,
};
pub use self::{
    repository::SignatureRepository,
    rule::{KeylessSigner, SignatureRule},
};
use crate::Error;

/// What the signature rules make of a module that they let pass.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Approval {
    /// The keys and identities that satisfied a rule, in words.
    pub signers: Vec<String>,
    /// Why a rule that only warns is not satisfied.
    pub warning: Option<Error>,
}
