//! Reads `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.

use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use url::Url;

/// Which URLs the environment sends through a proxy.
pub(super) struct Proxies {
    matcher: Matcher,
    /// The entries of `NO_PROXY` that have a port, which Go's tools accept and the matcher does not.
    exempt: Vec<String>,
}

impl Proxies {
    pub(super) fn from_env() -> Self {
        let listed =
            std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy")).unwrap_or_default();
        let entries = listed.split(',').filter(|entry| entry.contains(':'));
        let exempt = entries.map(|entry| {
            format!(".{}", entry.trim().trim_start_matches(['*', '.']).to_ascii_lowercase())
        });
        Self { matcher: Matcher::from_env(), exempt: exempt.collect() }
    }

    /// The proxy through which `url` is requested, if any.
    pub(super) fn proxy_for(&self, url: &Url) -> Option<Intercept> {
        let dotted = format!(
            ".{}:{}",
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default()
        );
        let is_exempt = self.exempt.iter().any(|entry| dotted.ends_with(entry));
        self.matcher.intercept(&url.as_str().parse().ok()?).filter(|_| !is_exempt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exemption_with_a_port_covers_that_port_of_the_host_and_its_subdomains() {
        let matcher = Matcher::builder().all("http://proxy.example").no("plain.example").build();
        let proxies = Proxies { matcher, exempt: vec![".r.example:443".into()] };
        for (url, proxied) in [
            ("https://r.example", false),
            ("https://eu.r.example", false),
            ("https://plain.example:5000", false),
            ("https://r.example:5000", true),
            ("https://other.example", true),
        ] {
            assert_eq!(proxies.proxy_for(&url.parse().unwrap()).is_some(), proxied, "{url}");
        }
    }
}
