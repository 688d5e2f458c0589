//! Finds an image's signatures in a registry: at cosign's `.sig` tag, through the referrers API, or
//! in the index that registries without that API hold under a tag.

use larder_cache::Digest;
use serde::Deserialize;

use super::{
    MAX_MANIFEST, RegistrySession, manifest::not_a_manifest, pages::Pages,
    signatures::concerns_one_document,
};
use crate::{
    error::{Code, Error, RetryHint},
    verify::{Attachment, AttachmentKind, MAX_SIGNATURE_BYTES},
};

#[derive(Deserialize)]
struct Listing {
    manifests: Option<Vec<Attachment>>,
}

type ReferrerEntry = (AttachmentKind, Digest);

/// The tag of the index of referrers. With `.sig` appended, it is the tag of cosign's legacy
/// layout.
pub(crate) fn referrers_tag(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}

impl RegistrySession<'_> {
    pub(super) async fn find_attachments(
        &mut self,
        subject: Digest,
        found: &mut Vec<String>,
    ) -> Result<(), Error> {
        let tag = referrers_tag(subject);
        // A failure here does not stop the search, since the referrers may hold a signature.
        let legacy =
            self.manifest_if_present(&format!("{tag}.sig"), None).await.map(|it| found.extend(it));

        let mut referrers = Vec::new();
        let mut listed = self.list_referrers(subject, &mut referrers).await;
        // A registry that has gained the API may still have the older index.
        if referrers.iter().all(|(kind, _)| *kind > AttachmentKind::Unknown) {
            match self.manifest_if_present(&tag, None).await {
                Ok(Some(index)) => add_candidates(
                    parse_listing(index.as_bytes()).unwrap_or_default(),
                    &mut referrers,
                ),
                other => listed = listed.and(other.map(drop)),
            }
        }
        referrers.reverse();
        referrers.sort_by(|a, b| a.0.cmp(&b.0));
        // Keep one unverifiable attachment, to tell the user why it does not count.
        let mut unverifiable = None;
        for (count, (kind, digest)) in referrers.into_iter().enumerate() {
            if kind > AttachmentKind::Unknown && (unverifiable.is_some() || !found.is_empty()) {
                break;
            }
            if count >= MAX_REFERRERS
                || found.iter().map(String::len).sum::<usize>() > MAX_SIGNATURE_BYTES
            {
                let detail = format!(
                    "{subject} has more than {MAX_REFERRERS} referrers that may be signatures, or very large ones"
                );
                return Err(Error::new(Code::TooLarge, detail).with_note("remove some"));
            }
            let Some(text) = self.manifest_if_present(&digest.to_string(), Some(digest)).await?
            else {
                continue;
            };
            match Attachment::parse(&text).map(|attachment| attachment.kind()) {
                Some(AttachmentKind::Legacy | AttachmentKind::Bundle) => found.push(text),
                Some(AttachmentKind::Unverifiable(_)) => unverifiable = Some(text),
                _ => {}
            }
        }
        found.extend(unverifiable.filter(|_| found.is_empty()));
        legacy.and(listed)
    }

    async fn manifest_if_present(
        &mut self,
        selector: &str,
        expected: Option<Digest>,
    ) -> Result<Option<String>, Error> {
        match self.manifest_at(selector, expected).await {
            // While a credential helper fails, a 404 may only hide a private repository.
            Err(error)
                if concerns_one_document(&error) && error.retry_hint == RetryHint::GiveUp =>
            {
                Ok(None)
            }
            // This may be a login page, which does not show that there are no signatures.
            Ok(text) if Attachment::parse(&text).is_none() && expected.is_none() => {
                Err(not_a_manifest(text.as_bytes(), "it is not JSON"))
            }
            other => other.map(Some),
        }
    }

    /// Follows the list to its last page. What was read before an error stays in `referrers`.
    async fn list_referrers(
        &mut self,
        subject: Digest,
        referrers: &mut Vec<ReferrerEntry>,
    ) -> Result<(), Error> {
        let mut pages = Pages::default();
        loop {
            let page = pages.number();
            let step = |error: Error| error.during(format_args!("page {page} of the referrers"));
            let path = format!("referrers/{subject}{}", pages.query);
            let (reply, body) = match self.document(&path, MAX_MANIFEST).await {
                Err(error) if page == 1 && may_lack_the_api(&error) => return Ok(()),
                answer => answer.map_err(step)?,
            };
            match parse_listing(&body) {
                Some(entries) => add_candidates(entries, referrers),
                None if page == 1 => return Ok(()),
                None => return Err(step(not_a_manifest(&body, "it is no list of referrers"))),
            }
            if !pages.advance(&reply, &body).map_err(step)? {
                return Ok(());
            }
        }
    }
}

/// Registries that lack the referrers API say so with all kinds of statuses.
fn may_lack_the_api(error: &Error) -> bool {
    !matches!(error.retry_hint, RetryHint::RetryAfter(_)) && error.code() != Code::TooLarge
}

fn parse_listing(json: &[u8]) -> Option<Vec<Attachment>> {
    Some(serde_json::from_slice::<Listing>(json).ok()?.manifests.unwrap_or_default())
}

/// Adds the entries that may be signatures, likeliest first. It keeps one more than the limit, so
/// that the caller can tell when the limit is passed.
fn add_candidates(entries: Vec<Attachment>, referrers: &mut Vec<ReferrerEntry>) {
    let entries = entries.into_iter();
    let entries = entries.filter_map(|entry| Some((entry.kind(), entry.digest?.parse().ok()?)));
    referrers.extend(entries.filter(|(kind, _)| *kind != AttachmentKind::Unrelated));
    referrers.sort_by(|a, b| a.0.cmp(&b.0));
    referrers.truncate(MAX_REFERRERS + 1);
}

/// Without the referrers API, each attestation of an image takes a request to rule out.
const MAX_REFERRERS: usize = 1000;
