//! Turns the query string of a lookup into a request for the fetcher.

use larder_fetcher::{Code, Request, Source};

use crate::http::api_types::Problem;

const PARAMETERS: [&str; 5] = ["url", "policy", "sha256", "secret", "version"];

/// An unknown parameter is an error, since a misspelt `sha256` would silently skip the digest
/// check.
pub(super) fn parse(query: &str) -> Result<Request, Problem> {
    let invalid = |problem: String| {
        Problem::new(Code::InvalidRequest, format_args!("reading the query: {problem}"))
    };
    let mut values = [const { None }; PARAMETERS.len()];
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
        let Some(index) = PARAMETERS.iter().position(|known| *known == name) else {
            // A name without a value may be a piece of a signed URL, so it is not shown.
            let shown: String = name.chars().take(if value.is_empty() { 0 } else { 24 }).collect();
            return Err(invalid(format!(
                "unknown parameter {shown:?}; the known ones are {}, and a `&` inside the url must be percent-encoded",
                PARAMETERS.join(", ")
            )));
        };
        if values[index].replace(value).is_some() {
            return Err(invalid(format!("{name} is given twice")));
        }
    }
    let [url, policy, sha256, secret, version] =
        values.map(|value| value.filter(|text| !text.trim().is_empty()));

    let source: Source = url.ok_or_else(|| invalid("url is required".into()))?.parse()?;
    if source.is_file() {
        let detail = "file:// sources are not served over HTTP; use `larder warm`, and then the module's href";
        return Err(Problem::new(Code::ForbiddenSource, detail));
    }
    let mut request = Request::new(source);
    request.policy = policy.map(|policy| policy.parse()).transpose()?;
    request.pin = sha256
        .map(|pin| pin.parse())
        .transpose()
        .map_err(|error| invalid(format!("sha256: {error}")))?;
    request.secret = secret.map(Into::into);
    request.version = version.map(Into::into);
    Ok(request)
}
