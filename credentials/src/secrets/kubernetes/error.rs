//! Turns kube's errors, which can quote a response or a token, into ones that are safe to show.

use std::{error::Error, iter};

use kube::runtime::watcher;

/// Why listing or watching Secrets failed.
///
/// `Display` leaves out the details on purpose. kube searches the text of an error for an early end
/// of the response, and would then resume the watch with no back-off.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot watch Secrets")]
pub(super) enum WatchError {
    Forbidden,
    /// The resource version is too old to watch from.
    Expired,
    /// Any other failure, with the message for the user.
    Other(String),
}

impl WatchError {
    pub(super) fn from_status(status: u16) -> Self {
        match status {
            403 => Self::Forbidden,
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

impl From<watcher::Error> for WatchError {
    fn from(error: watcher::Error) -> Self {
        if let watcher::Error::WatchError(status) = &error {
            return Self::from_status(if status.code == 0 { 500 } else { status.code });
        }
        // The client in `client.rs` reports every failed request as a `WatchError`, which kube
        // wraps. Any other error comes from parsing a response.
        let from_client = causes(&error).find_map(|cause| cause.downcast_ref::<Self>()).cloned();
        from_client.unwrap_or_else(|| Self::Other("the API server's answer is not a Secret".into()))
    }
}

fn causes(error: &dyn Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(error.source(), |cause| (*cause).source())
}
