//! Finds an image's signatures in a registry: at cosign's `.sig` tag, through the referrers API, or
//! in the index that registries without that API hold under a tag.

use std::collections::HashSet;

use larder_cache::Digest;
use reqwest::header::LINK;
use serde::Deserialize;

use super::{
    MAX_MANIFEST, RegistrySession, manifest::not_a_manifest, signatures::concerns_one_document,
};
use crate::{
    error::{Code, Error, RetryHint},
    net::HttpReply,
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
        let (mut query, mut followed, mut size) = (String::new(), HashSet::new(), 0);
        for page in 1..=MAX_PAGES {
            let step = |error: Error| error.during(format_args!("page {page} of the referrers"));
            let path = format!("referrers/{subject}{query}");
            let (reply, body) = match self.document(&path, MAX_MANIFEST).await {
                Err(error) if page == 1 && may_lack_the_api(&error) => return Ok(()),
                answer => answer.map_err(step)?,
            };
            match parse_listing(&body) {
                Some(entries) => add_candidates(entries, referrers),
                None if page == 1 => return Ok(()),
                None => return Err(step(not_a_manifest(&body, "it is no list of referrers"))),
            }
            let Some(link) = next_link(&reply) else { return Ok(()) };
            // Only the query is taken, so that no link can lead the login elsewhere.
            let next = link.find('?').map(|start| &link[start..]);
            let Some(next) = next.filter(|next| followed.insert(Digest::of(next))) else {
                let detail =
                    "its link to the next page has no query, or leads back to an earlier page";
                return Err(step(Error::new(Code::Unavailable, detail)));
            };
            query = next.to_owned();
            size += body.len();
            if size > MAX_LISTING {
                break;
            }
        }
        let detail = format!(
            "the list of the referrers of {subject} is longer than the limit of {MAX_PAGES} pages or {} MiB",
            MAX_LISTING >> 20
        );
        Err(Error::new(Code::TooLarge, detail).with_note("remove some"))
    }
}

/// Registries that lack the referrers API say so with all kinds of statuses.
fn may_lack_the_api(error: &Error) -> bool {
    !matches!(error.retry_hint, RetryHint::RetryAfter(_)) && error.code() != Code::TooLarge
}

fn next_link(reply: &HttpReply) -> Option<&str> {
    let headers = reply.headers().get_all(LINK).into_iter();
    headers.filter_map(|header| header.to_str().ok()).find_map(next_target)
}

/// The target of the link with `rel="next"`, or of one that names no relation.
fn next_target(header: &str) -> Option<&str> {
    header.split('<').skip(1).find_map(|link| {
        let (target, parameters) = link.split_once('>')?;
        let mut parameters = parameters.split([';', ',']).filter_map(|it| it.split_once('='));
        let relations = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("rel"));
        let is_next = relations.is_none_or(|(_, relations)| {
            relations.split(['"', ' ']).any(|relation| relation.eq_ignore_ascii_case("next"))
        });
        is_next.then_some(target)
    })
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
/// At ten referrers to a page, an image that is scanned daily gets there in 27 years.
const MAX_PAGES: usize = 1000;
const MAX_LISTING: usize = 64 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_link_is_found_among_others() {
        for (header, expected) in [
            (r#"</v2/a?n=2>; rel="next""#, Some("/v2/a?n=2")),
            ("<?a,b;c>;REL=Next", Some("?a,b;c")),
            (r#"<?1>; rel="prev", <?3>; title="x"; rel="last next""#, Some("?3")),
            ("<?2>", Some("?2")),
            (r#"<?1>; rel="first", <?2>; rel=prev"#, None),
            ("<?2", None),
            ("", None),
        ] {
            assert_eq!(next_target(header), expected, "{header}");
        }
    }
}
