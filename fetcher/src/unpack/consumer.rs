//! The interface between a download and the code that reads its bytes.

use std::io::Read;

use larder_cache::Digest;

use crate::error::Error;

/// Reads a body on a blocking thread. If the download restarts, `read` is called again.
pub(crate) trait BodyConsumer: Clone + Send + Sync + 'static {
    type Output: Send + 'static;

    /// Fails if a body of `size` bytes would be over the consumer's limit.
    fn check_size(&self, size: u64) -> Result<(), Error>;

    fn read(&self, body: &mut dyn Read) -> Result<Self::Output, Error>;

    /// Whether the output has this digest although the raw body did not, as when a proxy compressed
    /// the body on the way.
    fn proves(_output: &Self::Output, _digest: Digest) -> bool {
        false
    }
}
