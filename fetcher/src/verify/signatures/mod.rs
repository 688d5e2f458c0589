//! Verifies cosign signatures against the configured signature rules.

mod cosign;
mod keyless;
mod keys;
mod repository;
mod rule;
mod signature_policy;
mod signature_set;
mod subjects;

pub(crate) use self::{
    cosign::{Attachment, AttachmentKind, signed_digest},
    signature_policy::SignaturePolicy,
    signature_set::{MAX_SIGNATURE_BYTES, SignatureSet},
    subjects::{index_digest, subjects},
};
pub use self::{
    repository::SignatureRepository,
    rule::{KeylessSigner, SignatureRule},
};
