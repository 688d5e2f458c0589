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
    manifests: Option<Vec<Referrer>>,
}

#[derive(Deserialize)]
struct Referrer {
    digest: String,
    #[serde(flatten)]
    attachment: Attachment,
}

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
        found.extend(self.unless_absent(&format!("{tag}.sig"), None).await?);

        let mut referrers = Vec::new();
        let listed = self.list_referrers(subject, &mut referrers).await;
        // A registry that has gained the API may still have the older index.
        if referrers.iter().all(|referrer| referrer.attachment.kind() > Kind::Unknown) {
            let index = self.unless_absent(&tag, None).await?;
            referrers.extend(index.and_then(|text| parse(text.as_bytes())).into_iter().flatten());
        }
        referrers.reverse();
        referrers.sort_by_cached_key(|referrer| referrer.attachment.kind());
        for (count, Referrer { digest, attachment }) in referrers.iter().enumerate() {
            match (attachment.kind(), digest.parse::<Digest>()) {
                // One of these is enough to tell the user why it does not count.
                (Kind::Unverifiable(_), _) if !found.is_empty() => break,
                (Kind::Unrelated, _) | (_, Err(_)) => {}
                _ if count >= MAX_REFERRERS
                    || found.iter().map(String::len).sum::<usize>() > MAX_EVIDENCE =>
                {
                    let detail = format!(
                        "{subject} has more than {MAX_REFERRERS} referrers that may be signatures, or very large ones"
                    );
                    return Err(Error::new(Code::TooLarge, detail).noting("remove some"));
                }
                (_, Ok(digest)) => {
                    let text = self.unless_absent(&digest.to_string(), Some(digest)).await?;
                    found.extend(text.filter(|text| {
                        Attachment::parse(text).is_some_and(|it| it.kind() != Kind::Unrelated)
                    }));
                }
            }
        }
        listed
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
            referrers.extend(parse(&body).into_iter().flatten());
            // Only the query is taken, so that no link can lead the login elsewhere.
            let link = reply.header(LINK).and_then(|link| link.split_once('>')?.0.split_once('?'));
            let Some((_, next)) = link else { break };
            query = format!("?{next}");
        }
        Ok(())
    }
}

fn parse(json: &[u8]) -> Option<Vec<Referrer>> {
    serde_json::from_slice::<Listing>(json).ok()?.manifests
}

const MAX_REFERRERS: usize = 64;
const MAX_PAGES: usize = 16;
