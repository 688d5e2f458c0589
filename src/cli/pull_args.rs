//! The flags that say how a URL is pulled: `--policy`, `--sha256` and `--secret`.

use larder_cache::Digest;
use larder_fetcher::{Policy, Request};

#[derive(clap::Args, Default, PartialEq)]
pub(super) struct PullArgs {
    /// Always, IfNotPresent or Never [default: Always for latest and files, else IfNotPresent]
    #[arg(long)]
    policy: Option<Policy>,

    /// The digest that the index, the manifest or the module must have
    #[arg(long, value_name = "HEX")]
    pub(super) sha256: Option<Digest>,

    /// Use only the credentials of this Secret
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
}

impl PullArgs {
    /// Overrides what `request` says with the flags that were given. An empty `--secret` means
    /// none.
    pub(super) fn apply_to(&self, mut request: Request) -> Request {
        (request.policy, request.pin) =
            (self.policy.or(request.policy), self.sha256.or(request.pin));
        request.secret = self.secret.clone().or(request.secret).filter(|name| !name.is_empty());
        request
    }
}
