//! Turns kube's errors, which can quote a response or a token, into ones that are safe to show.

use std::{error::Error, iter};

use kube::runtime::watcher;

/// Why a request to the API server failed.
///
/// `Display` leaves out the details on purpose. kube searches the text of an error for an early end
/// of the response, and would then resume the watch with no back-off.
#[derive(Debug, Clone, thiserror::Error)]
#[error("a request to the API server failed")]
#[non_exhaustive]
pub enum ApiError {
    /// RBAC does not allow the request.
    Forbidden,
    /// There is no such object, or no such kind.
    NotFound,
    /// The object exists already, or has changed since it was read.
    Conflict,
    /// The resource version is too old to watch from.
    Expired,
    /// Any other failure, with the message for the user.
    Other(String),
}

impl ApiError {
    /// The message for the user.
    pub fn message(&self) -> &str {
        match self {
            Self::Forbidden => "the API server forbids it (403)",
            Self::NotFound => "the API server answered 404",
            Self::Conflict => "the API server answered 409",
            Self::Expired => "the API server answered 410",
            Self::Other(message) => message,
        }
    }

    /// The client in `client.rs` reports every failed request as an `ApiError`, which kube wraps.
    /// Any other error comes from parsing a response.
    fn from_wrapped(error: &dyn Error) -> Self {
        let from_client = causes(error).find_map(|cause| cause.downcast_ref::<Self>()).cloned();
        from_client
            .unwrap_or_else(|| Self::Other("the API server's answer cannot be parsed".into()))
    }

    pub(super) fn from_status(status: u16) -> Self {
        match status {
            403 => Self::Forbidden,
            404 => Self::NotFound,
            409 => Self::Conflict,
            410 => Self::Expired,
            401 => {
                Self::Other("the API server does not accept our token or certificate (401)".into())
            }
            _ => Self::Other(format!("the API server answered {status}")),
        }
    }

    /// For an error from sending a request or receiving the response.
    pub(super) fn from_transport(error: kube::Error) -> Self {
        // An error of authentication can quote the output of an exec plugin.
        let is_auth = matches!(error, kube::Error::Auth(_))
            || causes(&error).any(|cause| cause.is::<kube::client::AuthError>());
        match causes(&error).last().filter(|_| !is_auth) {
            Some(cause) => Self::Other(format!("cannot reach the API server: {cause}")),
            None => Self::Other("cannot get a token for the API server".into()),
        }
    }
}

impl From<watcher::Error> for ApiError {
    fn from(error: watcher::Error) -> Self {
        if let watcher::Error::WatchError(status) = &error {
            return Self::from_status(if status.code == 0 { 500 } else { status.code });
        }
        Self::from_wrapped(&error)
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        Self::from_wrapped(&error)
    }
}

fn causes(error: &dyn Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(error.source(), |cause| (*cause).source())
}
