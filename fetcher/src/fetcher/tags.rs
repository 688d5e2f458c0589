//! Finds the tags that a request's `semver` range selects.

use std::borrow::Cow;

use super::Fetcher;
use crate::{
    blocking::blocking,
    error::{Code, Error, RetryHint},
    request::{Reference, Request, TagRange},
    sources::oci::{RegistrySession, try_endpoints},
};

/// The tags within a range.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TagsInRange {
    /// The tags, from the highest down. There is at least one.
    pub tags: Vec<String>,
    /// Why the registry gave no list. The tags are then those in the cache and the seeds.
    pub failure: Option<Error>,
}

impl Fetcher {
    /// Lists the tags within the request's range. The cached tags stand in for the registry's while
    /// that fails, and if the pull policy forbids asking it. A mirror that lacks the tag `in_use` may
    /// only be lagging, so the registry is asked then.
    pub async fn tags_in_range(
        &self,
        request: &Request,
        in_use: Option<&str>,
    ) -> Result<TagsInRange, Error> {
        let Some((range, reference)) = request.semver.as_ref().zip(request.source.reference())
        else {
            return Err(Error::new(Code::InvalidRequest, "semver needs a range and an oci:// URL"));
        };
        self.context.check_request(request)?;
        let failure = match self.context.may_ask(request) {
            true => match self.list_tags(request, reference, range, in_use).await {
                Ok(tags) => return Ok(TagsInRange { tags, failure: None }),
                Err(error) if error.retry_hint == RetryHint::GiveUp => return Err(error),
                Err(error) if !self.context.options.stale_if_error => return Err(error),
                Err(error) => Some(error),
            },
            false => None,
        };
        let tags = range.select(self.cached_tags(request).await?);
        match (tags.is_empty(), failure) {
            (false, failure) => Ok(TagsInRange { tags, failure }),
            (true, Some(failure)) => Err(failure),
            (true, None) => Err(Error::new(
                Code::NotCached,
                format!(
                    "looking in the cache: no tag is within {range}, and offline or the policy \
                     Never forbids asking the registry"
                ),
            )),
        }
    }

    /// Returns the request for the highest tag in the range, or `request` itself if it has no range.
    pub async fn resolve<'a>(&self, request: &'a Request) -> Result<Cow<'a, Request>, Error> {
        if request.semver.is_none() {
            return Ok(Cow::Borrowed(request));
        }
        let listed = Box::pin(self.tags_in_range(request, None)).await?;
        let highest = listed.tags.iter().find_map(|tag| request.for_tag(tag));
        highest.map(Cow::Owned).ok_or_else(|| Error::new(Code::NotFound, "no tag is in the range"))
    }

    async fn list_tags(
        &self,
        request: &Request,
        reference: &Reference,
        range: &TagRange,
        in_use: Option<&str>,
    ) -> Result<Vec<String>, Error> {
        let pull = self.unshared_pull(request);
        let list = |session| RegistrySession::tags_in(session, range, in_use);
        let listed = pull.with_pull_permit(|| try_endpoints(&pull, reference, list)).await;
        listed.map_err(|error| error.during("listing the tags"))
    }

    async fn cached_tags(&self, request: &Request) -> Result<Vec<String>, Error> {
        let (store, seeds) = (self.store().clone(), self.context.seed_stores());
        let source = request.source.clone();
        blocking(move || {
            // A seed that cannot be read is passed over, as it is in a pull.
            let seeded = seeds.iter().filter_map(|seed| seed.listings().ok()).flatten();
            let entries = store.listings()?.chain(seeded).flat_map(|listing| listing.entries);
            Ok(entries.filter_map(|entry| source.tag_in(&entry.label).map(Into::into)).collect())
        })
        .await
    }
}
