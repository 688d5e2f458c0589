//! The checks that a module must pass before it is returned: signatures, denied digests and the
//! caller's admission check. Nothing here makes a request.

mod admission;
mod deny_list;
mod signatures;

pub use self::signatures::{KeylessSigner, SignatureRepository, SignatureRule};
pub(crate) use self::{
    admission::AdmissionCache,
    deny_list::DeniedDigests,
    signatures::{
        Attachment, AttachmentKind, MAX_SIGNATURE_BYTES, SignaturePolicy, SignatureSet,
        index_digest, signed_digest, subjects,
    },
};
