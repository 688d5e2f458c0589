//! The interface between a download and the code that reads its bytes.

use std::io::Read;

use larder_cache::Digest;

use crate::error::Error;

/// Reads a body on a blocking thread, and from its start again if the download starts over.
pub(crate) trait BodyConsumer: Clone + Send + Sync + 'static {
    type Output: Send + 'static;

    /// Refuses a body of `size` bytes that is past its limit.
    fn check_size(&self, size: u64) -> Result<(), Error>;

    fn read(&self, body: &mut dyn Read) -> Result<Self::Output, Error>;

    /// Whether what it has read has that digest, though the body had another.
    fn proves(_output: &Self::Output, _digest: Digest) -> bool {
        false
    }
}
