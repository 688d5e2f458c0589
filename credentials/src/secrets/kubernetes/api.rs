//! Lists and watches Secrets.
//!
//! kube connects and authenticates. The answers are parsed here, because its
//! own parsing keeps every key, and logs whole Secrets when it fails.

use std::{
    collections::HashMap,
    error::Error as _,
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use http_body_util::{BodyExt, Limited};
use kube::{Client, Config, client::Body};
use serde::Deserialize;
use tokio::{runtime::Handle, time::timeout};

use crate::{
    secrets::secret::{SecretData, used_keys},
    task,
};

pub(super) struct Api {
    client: Client,
    pub(super) namespace: String,
}

pub(super) enum Failure {
    Forbidden,
    /// The resource version is too old.
    Expired,
    Other(String),
}

impl Api {
    /// Uses `KUBECONFIG` or `~/.kube/config`, or else the pod's service account.
    pub(super) async fn connect(namespace: Option<String>) -> Result<Self, Failure> {
        // Their errors can quote a kubeconfig or an exec plugin's output.
        const NO_CONFIG: &str =
            "there is neither a usable kubeconfig nor a mounted service account token";
        const NO_CLIENT: &str = "the kubeconfig's token, certificates, proxy or exec plugin cannot be used; try it with kubectl";
        let build = async {
            let mut config = Config::infer().await.map_err(|_| NO_CONFIG)?;
            // It would retry beneath our back-off.
            config.default_retry = false;
            let namespace = namespace.unwrap_or_else(|| config.default_namespace.trim().to_owned());
            // kube panics on a token with a line break. That is bad input, which a retry may mend.
            let client = catch_unwind(AssertUnwindSafe(|| Client::try_from(config).ok()));
            Ok(Self { client: client.ok().flatten().ok_or(NO_CLIENT)?, namespace })
        };
        // kube reads files and runs plugins without yielding.
        let built = task::blocking(|| Handle::current().block_on(build)).await;
        built.map_err(|cause: &str| Failure::Other(cause.to_owned()))
    }

    /// One page of the Secret `name`, or of the namespace.
    pub(super) async fn list(&self, name: Option<&str>, after: &str) -> Result<Page, Failure> {
        let body = self.request(name, &[("limit", PAGE_SIZE), ("continue", after)]).await?;
        let bytes = timeout(REQUEST_TIMEOUT, Limited::new(body, MAX_PAGE).collect())
            .await
            .map_err(|_| silence())?;
        parse(
            &bytes
                .map_err(|error| Failure::Other(format!("reading a list of Secrets: {error}")))?
                .to_bytes(),
        )
    }

    pub(super) async fn watch(&self, name: Option<&str>, version: &str) -> Result<Events, Failure> {
        // A short watch bounds how long a dead connection or a revoked Role goes unnoticed.
        let seconds = fastrand::u64(45..60);
        let timeout = seconds.to_string();
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &timeout),
        ];
        let body = self.request(name, &parameters).await?;
        Ok(Events { body, buffer: Vec::new(), patience: Duration::from_secs(seconds + 10) })
    }

    async fn request(
        &self,
        name: Option<&str>,
        parameters: &[(&str, &str)],
    ) -> Result<Body, Failure> {
        // A Role limited by `resourceNames` allows exactly the first selector.
        let selector = name.map_or_else(
            || BULKY_TYPES_EXCLUDED.to_owned(),
            |name| format!("metadata.name={name}"),
        );
        let given = parameters.iter().filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("fieldSelector", &selector)
            .extend_pairs(given)
            .finish();
        let request =
            http::Request::get(format!("/api/v1/namespaces/{}/secrets?{query}", self.namespace));
        let request = request
            .body(Body::from(Vec::new()))
            .map_err(|error| Failure::Other(error.to_string()))?;
        let response = timeout(REQUEST_TIMEOUT, self.client.send(request))
            .await
            .map_err(|_| silence())?
            .map_err(unreachable)?;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status => Err(refusal(status.as_u16())),
        }
    }
}

pub(super) struct Events {
    body: Body,
    buffer: Vec<u8>,
    patience: Duration,
}

pub(super) enum Event {
    Applied(Object),
    Deleted(Object),
    Bookmark(Object),
}

impl Events {
    /// `None` when the server has ended the watch.
    pub(super) async fn next(&mut self) -> Result<Option<Event>, Failure> {
        #[derive(Deserialize)]
        struct Line {
            r#type: String,
            object: Object,
        }
        let mut searched = 0;
        let end = loop {
            if let Some(at) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                break searched + at;
            }
            searched = self.buffer.len();
            match timeout(self.patience, self.body.frame()).await.map_err(|_| silence())? {
                _ if searched > MAX_EVENT => {
                    return Err(Failure::Other("the API server sent an oversized event".into()));
                }
                Some(frame) => {
                    self.buffer.extend(frame.map_err(unreachable)?.into_data().unwrap_or_default())
                }
                None => return Ok(None),
            }
        };
        let rest = self.buffer.split_off(end + 1);
        let Line { r#type, object } = parse(&std::mem::replace(&mut self.buffer, rest))?;
        match r#type.as_str() {
            "ADDED" | "MODIFIED" => Ok(Some(Event::Applied(object))),
            "DELETED" => Ok(Some(Event::Deleted(object))),
            "BOOKMARK" => Ok(Some(Event::Bookmark(object))),
            _ => Err(refusal(object.code.unwrap_or(500))),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Page {
    pub(super) metadata: Metadata,
    pub(super) items: Option<Vec<Object>>,
}

/// A Secret, or the status of a failed watch. It cannot be printed.
#[derive(Deserialize)]
pub(super) struct Object {
    #[serde(default)]
    pub(super) metadata: Metadata,
    #[serde(default, deserialize_with = "data_that_matters")]
    pub(super) data: SecretData,
    code: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) name: String,
    pub(super) resource_version: String,
    pub(super) r#continue: String,
}

fn data_that_matters<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<SecretData, D::Error> {
    let all =
        Option::<HashMap<String, Option<String>>>::deserialize(deserializer)?.unwrap_or_default();
    let decode = |value: &Option<String>| {
        STANDARD
            .decode(value.as_deref().unwrap_or_default())
            .map_err(|_| "is not base64".to_owned())
    };
    Ok(SecretData(used_keys().filter_map(|key| Some((key, decode(all.get(key)?)))).collect()))
}

/// serde's own message could quote a value.
fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(json)
        .map_err(|_| Failure::Other("the API server's answer is not a Secret".into()))
}

fn refusal(status: u16) -> Failure {
    match status {
        403 => Failure::Forbidden,
        410 => Failure::Expired,
        401 => {
            Failure::Other("the API server does not accept our token or certificate (401)".into())
        }
        _ => Failure::Other(format!("the API server answered {status}")),
    }
}

fn unreachable(error: kube::Error) -> Failure {
    let causes = || iter::successors(error.source(), |cause| (*cause).source());
    let from_plugin = matches!(error, kube::Error::Auth(_))
        || causes().any(|cause| cause.is::<kube::client::AuthError>());
    match causes().last().filter(|_| !from_plugin) {
        Some(cause) => Failure::Other(format!("cannot reach the API server: {cause}")),
        None => Failure::Other("cannot get a token for the API server".into()),
    }
}

fn silence() -> Failure {
    Failure::Other("the API server does not answer".into())
}

const BULKY_TYPES_EXCLUDED: &str =
    "type!=helm.sh/release.v1,type!=kubernetes.io/service-account-token";
/// A page is held whole, and a Secret may have a mebibyte.
const PAGE_SIZE: &str = "25";
const MAX_EVENT: usize = 4 << 20;
const MAX_PAGE: usize = 64 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
