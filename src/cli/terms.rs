use larder_cache::Digest;
use larder_fetcher::{Policy, Request, Source};

/// On what terms a URL is pulled.
#[derive(clap::Args, Default, PartialEq)]
pub(super) struct Terms {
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

impl Terms {
    pub(super) fn request(&self, source: Source) -> Request {
        let mut request = Request::new(source);
        (request.policy, request.pin) = (self.policy, self.sha256);
        request.secret = self.secret.clone().filter(|name| !name.is_empty());
        request
    }
}
