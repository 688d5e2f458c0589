//! Fetches a module as Istio, Envoy Gateway or Higress would, and refuses what they would refuse.

mod inspect;
mod rules;

use std::fmt;

use larder_cache::{Digest, Packaging, Provenance};

use self::{
    inspect::{manifests_after_failure, may_go_unchecked, read_packaging, with_current_manifest},
    rules::Selection,
};
use crate::{
    error::{Code, Error},
    fetcher::Fetcher,
    request::{Answer, Plan, Request},
};

/// A system that downloads modules itself, and accepts fewer kinds of packaging than the fetcher.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ControlPlane {
    /// Istio.
    Istio,
    /// Envoy Gateway.
    EnvoyGateway,
    /// Higress.
    Higress,
}

impl fmt::Display for ControlPlane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Istio => "Istio",
            Self::EnvoyGateway => "Envoy Gateway",
            Self::Higress => "Higress",
        })
    }
}

impl Fetcher {
    /// Returns the module that `plane` would load, cached or not, or says why it would load none.
    ///
    /// It also returns the request that leads to that module. That request names an image by its
    /// digest if `plane` takes another entry of an index than [`fetch`](Self::fetch) does. If the
    /// cache does not say how the module was packed, and the source cannot be asked,
    /// [`Answer::failure`] says so.
    pub async fn fetch_for(
        &self,
        plane: ControlPlane,
        wanted: &Request,
    ) -> Result<(Request, Answer), Error> {
        let mut request = wanted.clone();
        for _ in 0..MAX_STEPS {
            let pull = self.unshared_pull(&request);
            let fetched = self.fetch(&request).await;
            let provenance = match &fetched {
                Ok(answer) => {
                    pull.with_pull_permit(|| with_current_manifest(&pull, answer)).await?
                }
                // The fault may lie in an entry of an index that the control plane does not take.
                Err(error) if is_about_the_image(error) => pull
                    .with_pull_permit(|| manifests_after_failure(&pull))
                    .await
                    .ok_or_else(|| error.clone())?,
                Err(error) => return Err(error.clone()),
            };
            self.context
                .denied
                .check(provenance.manifests.iter().map(|text| Some(Digest::of(text))))?;
            let selection = select(plane, wanted, &provenance)?;
            if let Some(entry) = entry_request(wanted, selection.as_ref()) {
                request = entry;
                continue;
            }
            let mut answer = fetched?;
            let mut packaging = provenance.packaging;
            if packaging.is_none() {
                match pull
                    .with_pull_permit(|| read_packaging(&pull, &answer, selection.as_ref()))
                    .await
                {
                    Ok(found) => packaging = found,
                    Err(error) if may_go_unchecked(&pull, &error) => {
                        let step = format!("checking that {plane} can unpack it");
                        answer.failure = Some(error.during(step));
                    }
                    Err(error) => return Err(error),
                }
            }
            check_contents(plane, &answer, selection.as_ref(), packaging.as_ref())?;
            return Ok((request, answer));
        }
        Err(too_deep())
    }

    /// Says what [`fetch_for`](Self::fetch_for) would do, with no request and no write.
    pub async fn plan_for(&self, plane: ControlPlane, wanted: &Request) -> Result<Plan, Error> {
        let mut request = wanted.clone();
        for _ in 0..MAX_STEPS {
            let answer = match self.plan(&request).await? {
                Plan::Hit(answer) => answer,
                other => return Ok(other),
            };
            let provenance = self.unshared_pull(&request).provenance(&answer).await?;
            let selection = select(plane, wanted, &provenance)?;
            if let Some(entry) = entry_request(wanted, selection.as_ref()) {
                request = entry;
                continue;
            }
            check_contents(plane, &answer, selection.as_ref(), provenance.packaging.as_ref())?;
            return Ok(Plan::Hit(answer));
        }
        Err(too_deep())
    }
}

/// What `plane` would select from the manifests. `None` if the module is not from a registry.
fn select(
    plane: ControlPlane,
    wanted: &Request,
    provenance: &Provenance,
) -> Result<Option<Selection>, Error> {
    wanted.source.reference().map(|_| plane.select(wanted, &provenance.manifests)).transpose()
}

/// The request for the selected entry of an index. It has no pin, since [`select`] checks the pin
/// once the image's manifest is known.
fn entry_request(wanted: &Request, selection: Option<&Selection>) -> Option<Request> {
    let Selection::Entry(digest) = selection? else { return None };
    Some(Request { source: wanted.source.at(*digest)?, pin: None, ..wanted.clone() })
}

fn check_contents(
    plane: ControlPlane,
    answer: &Answer,
    selection: Option<&Selection>,
    packaging: Option<&Packaging>,
) -> Result<(), Error> {
    let module = answer.module.digest;
    match (selection, packaging) {
        (Some(Selection::RawLayer(layer)), _) => plane.check_raw_layer(*layer, module),
        (Some(_), Some(layer)) => plane.check_archive_layer(layer, module),
        (None, Some(download)) => plane.check_download(download, module),
        (_, None) => Ok(()),
    }
}

/// Whether another entry of the index might avoid this error. A denied digest or a missing
/// signature is always final.
fn is_about_the_image(error: &Error) -> bool {
    use Code::{
        ChecksumMismatch, IncompatibleModule, InvalidModule, NoModule, NotCached, TooLarge,
    };
    matches!(
        error.code(),
        ChecksumMismatch | IncompatibleModule | InvalidModule | NoModule | NotCached | TooLarge
    )
}

fn too_deep() -> Error {
    Error::new(Code::TooLarge, format!("indexes nest more than {} deep", MAX_STEPS - 1))
}

const MAX_STEPS: usize = 5;
