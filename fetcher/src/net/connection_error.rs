//! Turns a failed connection into an error that explains it and says whether to try again.

use std::{error::Error as StdError, io, iter};

use larder_credentials::Identity;
use rustls::{AlertDescription, CertificateError};

use super::tls::is_unknown_issuer;
use crate::error::{Code, Error, printable};

/// Like [`connection_error`], but also explains a server's refusal of the client certificate.
pub(super) fn request_error(error: reqwest::Error, host: &str, sent: Option<&Identity>) -> Error {
    use AlertDescription::*;
    let Some(rustls::Error::AlertReceived(alert)) = tls_error(&error) else {
        return connection_error(error, host);
    };
    let cause = match (alert, sent) {
        (CertificateRequired | BadCertificate | HandshakeFailure, None) => {
            let verb = if *alert == HandshakeFailure { "may want" } else { "wants" };
            format!(
                "it {verb} a client certificate; set certFile and keyFile, or tlsSecret, under registries.\"{host}\""
            )
        }
        (
            CertificateRequired
            | BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | AccessDenied
            | DecryptError,
            Some(identity),
        ) => {
            let why = match identity.expiry().elapsed() {
                Ok(_) => format!("it expired on {}", httpdate::fmt_http_date(identity.expiry())),
                Err(_) => "it has not expired, so check its issuer and that it allows client use"
                    .to_owned(),
            };
            format!("it refuses our client certificate ({alert:?}): {why}")
        }
        _ => return connection_error(error, host),
    };
    Error::new(Code::Unavailable, format!("TLS with {host} failed: {cause}"))
        .with_cause(&error.without_url())
}

pub(super) fn connection_error(error: reqwest::Error, host: &str) -> Error {
    // The URL's query may hold a signature.
    let error = error.without_url();

    if let Some(refusal) = causes(&error).find_map(|cause| cause.downcast_ref::<Error>()) {
        return refusal.clone().during(host);
    }
    if let Some(tls) = tls_error(&error) {
        return Error::new(
            Code::Unavailable,
            format!("TLS with {host} failed: {}", tls_cause(tls, host)),
        )
        .with_cause(&error);
    }
    let cause = printable(&causes(&error).last().map(ToString::to_string).unwrap_or_default(), 200);
    Error::temporary(match (error.is_connect(), error.is_timeout()) {
        (true, true) => format!("connecting to {host} timed out"),
        (true, false) => format!("cannot connect to {host}: {cause}"),
        (false, true) => format!("{host} stayed silent for too long"),
        (false, false) => format!("the connection to {host} broke: {cause}"),
    })
    .with_cause(&error)
}

fn tls_error(error: &reqwest::Error) -> Option<&rustls::Error> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    iter::successors(Some(error as &(dyn StdError + 'static)), |cause| direct_cause(*cause))
}

/// `io::Error::source` skips the error that it wraps.
fn direct_cause<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a (dyn StdError + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    }
}

fn tls_cause(error: &rustls::Error, host: &str) -> String {
    use CertificateError as Bad;
    let message = printable(&error.to_string(), 400);
    match error {
        _ if is_unknown_issuer(error) => {
            format!(
                "its certificate's issuer is not trusted; set caFile or tlsSecret under registries.\"{host}\""
            )
        }
        rustls::Error::InvalidCertificate(
            Bad::NotValidForName | Bad::NotValidForNameContext { .. },
        ) => {
            format!("its certificate is for another name ({message})")
        }
        rustls::Error::InvalidCertificate(
            Bad::Expired
            | Bad::ExpiredContext { .. }
            | Bad::NotValidYet
            | Bad::NotValidYetContext { .. },
        ) => format!(
            "its certificate is not valid at this date ({message}); check it and this machine's clock"
        ),
        rustls::Error::InvalidCertificate(Bad::Other(other))
            if matches!(other.0.downcast_ref(), Some(webpki::Error::UnsupportedCertVersion)) =>
        {
            "its certificate is X.509 v1, which holds no name; issue it again with a subjectAltName"
                .to_owned()
        }
        rustls::Error::InvalidMessage(_) => {
            format!(
                "it does not speak TLS; if it is a plain HTTP registry, set plainHttp under registries.\"{host}\""
            )
        }
        _ => message,
    }
}
