//! Where a registry keeps signatures: at a tag, behind the referrers API, or in the index that
//! stands in for that API.

use larder_cache::Digest;
use reqwest::header::LINK;
use serde::Deserialize;

use super::{endorsement::is_its_own_fault, remote::MAX_MANIFEST, session::Session};
use crate::{
    Code, Error,
    error::Recourse,
    signatures::{Attachment, Kind, MAX_EVIDENCE},
};

#[derive(Deserialize)]
struct Listing {
    manifests: Option<Vec<Attachment>>,
}

type Referrer = (Kind, Digest);

/// The tag of the index of referrers. With `.sig` it is that of the legacy layout.
pub(crate) fn tag_for(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}

impl Session<'_> {
    pub(super) async fn find_attachments(
        &mut self,
        subject: Digest,
        found: &mut Vec<String>,
    ) -> Result<(), Error> {
        let tag = tag_for(subject);
        // One layout may do without the other.
        let legacy =
            self.unless_absent(&format!("{tag}.sig"), None).await.map(|it| found.extend(it));

        let mut referrers = Vec::new();
        let listed = self.list_referrers(subject, &mut referrers).await;
        // A registry that has gained the API may still have the older index.
        if referrers.iter().all(|(kind, _)| *kind > Kind::Unknown) {
            let index = self.unless_absent(&tag, None).await?;
            referrers.extend(index.iter().flat_map(|text| candidates(text.as_bytes())));
        }
        referrers.reverse();
        referrers.sort_by(|a, b| a.0.cmp(&b.0));
        // One is enough to tell the user why it does not count.
        let mut unverifiable = None;
        for (count, (kind, digest)) in referrers.into_iter().enumerate() {
            if kind > Kind::Unknown && (unverifiable.is_some() || !found.is_empty()) {
                break;
            }
            if count >= MAX_REFERRERS || found.iter().map(String::len).sum::<usize>() > MAX_EVIDENCE
            {
                let detail = format!(
                    "{subject} has more than {MAX_REFERRERS} referrers that may be signatures, or very large ones"
                );
                return Err(Error::new(Code::TooLarge, detail).noting("remove some"));
            }
            let Some(text) = self.unless_absent(&digest.to_string(), Some(digest)).await? else {
                continue;
            };
            match Attachment::parse(&text).map(|attachment| attachment.kind()) {
                Some(Kind::Legacy | Kind::Bundle) => found.push(text),
                Some(Kind::Unverifiable(_)) => unverifiable = Some(text),
                _ => {}
            }
        }
        found.extend(unverifiable.filter(|_| found.is_empty()));
        legacy.and(listed)
    }

    async fn unless_absent(
        &mut self,
        selector: &str,
        expected: Option<Digest>,
    ) -> Result<Option<String>, Error> {
        match self.manifest_at(selector, expected).await {
            Err(error) if is_its_own_fault(&error) => Ok(None),
            // Such as a login page, which says nothing about signatures.
            Ok(text) if Attachment::parse(&text).is_none() && expected.is_none() => {
                Err(super::manifest::unintelligible(text.as_bytes(), "it is not JSON"))
            }
            other => other.map(Some),
        }
    }

    async fn list_referrers(
        &mut self,
        subject: Digest,
        referrers: &mut Vec<Referrer>,
    ) -> Result<(), Error> {
        let mut query = String::new();
        for _ in 0..MAX_PAGES {
            let path = format!("referrers/{subject}{query}");
            let (reply, body) = match self.document(&path, MAX_MANIFEST).await {
                Ok(page) => page,
                Err(error) if matches!(error.recourse, Recourse::Retry(_)) => return Err(error),
                // Registries that lack the API say so with all kinds of statuses.
                Err(_) => break,
            };
            referrers.extend(candidates(&body));
            // Only the query is taken, so that no link can lead the login elsewhere.
            let link = reply.header(LINK).and_then(|link| link.split_once('>')?.0.split_once('?'));
            let Some((_, next)) = link else { break };
            query = format!("?{next}");
        }
        Ok(())
    }
}

/// One more than the limit, so that passing it shows.
fn candidates(listing: &[u8]) -> Vec<Referrer> {
    let entries = serde_json::from_slice::<Listing>(listing).ok().and_then(|it| it.manifests);
    let entries = entries.into_iter().flatten();
    let entries = entries.filter_map(|entry| Some((entry.kind(), entry.digest?.parse().ok()?)));
    let mut entries: Vec<Referrer> = entries.filter(|(kind, _)| *kind != Kind::Unrelated).collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    entries.truncate(MAX_REFERRERS + 1);
    entries
}

/// Where there is no API, each attestation of an image takes a request to rule out.
const MAX_REFERRERS: usize = 1000;
const MAX_PAGES: usize = 16;
