//! Lists a repository's tags.

use serde::Deserialize;

use super::{RegistrySession, pages::Pages};
use crate::{
    error::{Code, Error},
    request::TagRange,
};

#[derive(Deserialize)]
struct TagList {
    /// A repository whose tags were all deleted has `null` here.
    #[serde(deserialize_with = "Option::deserialize")]
    tags: Option<Vec<String>>,
}

impl RegistrySession<'_> {
    /// Returns the tags within `range`, from the highest down. A page that fails is an error, since
    /// it may hold the highest tag.
    pub(crate) async fn tags_in(
        mut self,
        range: &TagRange,
        in_use: Option<&str>,
    ) -> Result<Vec<String>, Error> {
        let (mut pages, mut tags) = (Pages::default(), Vec::new());
        loop {
            let (reply, body) =
                self.document(&format!("tags/list{}", pages.query), MAX_PAGE).await?;
            let page: TagList = serde_json::from_slice(&body).map_err(|_| {
                Error::new(Code::Unavailable, "the answer is no list of tags")
                    .with_note("check the host, and any proxy in between")
            })?;
            tags.extend(page.tags.into_iter().flatten().filter(|tag| range.contains(tag)));
            if tags.len() > MAX_TAGS {
                let detail = format!("more than {MAX_TAGS} tags are within the range");
                return Err(Error::new(Code::TooLarge, detail).with_note("narrow it"));
            }
            if !pages.advance(&reply, &body)? {
                break;
            }
        }
        // These are errors, so that the next mirror or the registry is asked.
        let may_lag =
            |tag: &&str| !self.endpoint.is_last_resort && !tags.iter().any(|it| it == tag);
        if let Some(tag) = in_use.filter(may_lag) {
            Err(Error::new(Code::NotFound, format!("it lacks the tag {tag}, which is in use")))
        } else if tags.is_empty() {
            Err(Error::new(Code::NotFound, format!("none is within {range}"))
                .with_note("a tag counts only if it has three numbers, such as 1.2.0 or v1.2.0"))
        } else {
            Ok(range.select(tags))
        }
    }
}

/// Some registries send all tags on one page. This is room for 50,000 of cosign's long tags.
const MAX_PAGE: usize = 4 << 20;
const MAX_TAGS: usize = 100_000;
