//! Envoy's side of ECDS, for tests with more filters than they can answer one by one.

use std::collections::BTreeMap;

use super::{DiscoveryRequest, EXTENSIONS, Peer, Proto, Variant};

/// An ECDS client. Like Envoy, it keeps its filters and their versions from one stream to the next.
pub struct Subscriber {
    variant: Variant,
    node: String,
    names: Vec<String>,
    version: String,
    /// Each filter, with its own version in delta.
    filters: BTreeMap<String, (Proto, String)>,
}

impl Subscriber {
    pub fn new(variant: Variant, node: &str, names: &[String]) -> Self {
        let (version, filters) = Default::default();
        Self { variant, node: node.into(), names: names.into(), version, filters }
    }

    /// Sends a stream's first request.
    pub fn subscribe(&self, peer: &Peer) {
        let known = self.filters.iter().filter(|_| self.variant == Variant::Delta);
        let known = known.map(|(name, (_, version))| Proto::of(1, name).and(2, version));
        peer.send(self.request(self.names.clone(), "", "").each(5, known));
    }

    /// ACKs the next response, and returns the names in it.
    #[track_caller]
    pub fn ack_next(&mut self, peer: &Peer) -> Vec<String> {
        self.reply(peer, &peer.next(), "")
    }

    /// ACKs responses until they have held that many resources. Returns the number of responses.
    #[track_caller]
    pub fn ack_resources(&mut self, peer: &Peer, mut resources: usize) -> usize {
        let mut responses = 0;
        while resources > 0 {
            resources -= self.ack_next(peer).len();
            responses += 1;
        }
        responses
    }

    /// ACKs responses until the stream ends, and returns the names in them.
    #[track_caller]
    pub fn ack_until_end(&mut self, peer: &Peer) -> Vec<String> {
        let responses = std::iter::from_fn(|| peer.next_or_end().ok());
        responses.flat_map(|response| self.reply(peer, &response, "")).collect()
    }

    /// Sends an ACK, or a NACK if `error` is not empty. Returns the names in the response.
    pub fn reply(&mut self, peer: &Peer, response: &Proto, error: &str) -> Vec<String> {
        let resources = self.variant.resources(response);
        let names: Vec<_> = resources.iter().map(|resource| resource.text(&[1])).collect();
        if error.is_empty() {
            self.version = response.text(&[1]);
            let versions = response.all(2).into_iter().map(|entry| entry.text(&[1]));
            self.filters.extend(names.iter().cloned().zip(resources.into_iter().zip(versions)));
        }
        let repeated = if self.variant == Variant::Sotw { self.names.clone() } else { Vec::new() };
        peer.send(self.request(repeated, &response.text(&[5]), error));
        names
    }

    pub fn filter(&self, name: &str) -> &Proto {
        &self.filters[name].0
    }

    fn request(&self, names: Vec<String>, nonce: &str, error: &str) -> Proto {
        let request = DiscoveryRequest {
            type_url: EXTENSIONS.into(),
            version: self.version.clone(),
            nonce: nonce.into(),
            names,
            error_detail: error.into(),
            ..DiscoveryRequest::default()
        };
        self.variant.request(&self.node, &request)
    }
}
