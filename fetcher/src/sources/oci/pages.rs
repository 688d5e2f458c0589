//! Follows the `Link` headers of a paged list, such as a repository's tags or an image's referrers.

use std::collections::HashSet;

use larder_cache::Digest;
use reqwest::header::LINK;

use crate::{
    error::{Code, Error},
    net::HttpReply,
};

/// The position in one list.
#[derive(Default)]
pub(super) struct Pages {
    /// The query of the page to get next. It is empty for the first.
    pub(super) query: String,
    followed: HashSet<Digest>,
    bytes: usize,
}

impl Pages {
    /// The number of the page to get next, from 1.
    pub(super) fn number(&self) -> usize {
        self.followed.len() + 1
    }

    /// Takes the reply to the current page. Returns whether there is another page.
    pub(super) fn advance(&mut self, reply: &HttpReply, body: &[u8]) -> Result<bool, Error> {
        let Some(link) = next_link(reply) else { return Ok(false) };
        self.bytes += body.len();
        if self.number() >= MAX_PAGES || self.bytes > MAX_BYTES {
            let detail = format!(
                "the list is longer than the limit of {MAX_PAGES} pages or {} MiB",
                MAX_BYTES >> 20
            );
            return Err(Error::new(Code::TooLarge, detail).with_note("remove some"));
        }
        // Only the query is taken, so that no link can lead the login elsewhere.
        let next = link.find('?').map(|start| &link[start..]);
        let Some(next) = next.filter(|next| self.followed.insert(Digest::of(next))) else {
            let detail = "its link to the next page has no query, or leads back to an earlier page";
            return Err(Error::new(Code::Unavailable, detail));
        };
        self.query = next.to_owned();
        Ok(true)
    }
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

/// At ten referrers to a page, an image that is scanned daily gets there in 27 years.
const MAX_PAGES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;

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
