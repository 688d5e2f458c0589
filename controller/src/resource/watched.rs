//! A resource of the cluster, parsed into what the controller uses of it.

use std::{borrow::Cow, sync::Arc};

use kube::{
    core::{DynamicObject, NamespaceResourceScope, ObjectMeta},
    runtime::reflector::ObjectRef,
};
use larder_credentials::LoginHash;
use larder_fetcher::{Policy, Request};
use larder_plugins::{FilterKind, FilterSlot, Settings, SharedSettings, Template};
use serde_json::{Value, json};

use super::{Entry, Following, Kind, ResourceSettings, annotations::find_mistake};

/// It does not print, since a plugin's configuration may hold secrets.
#[derive(Clone)]
pub(crate) struct Resource {
    /// All kinds share one store and one queue, so the name in here starts with the kind.
    key: ObjectMeta,
    pub(crate) kind: Kind,
    pub(crate) api_version: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    pub(crate) generation: i64,
    /// In seconds since 1970.
    pub(crate) created_at: i64,
    pub(crate) plugins: Arc<[Plugin]>,
    /// An Envoy Gateway policy's references to its Gateways and routes.
    pub(crate) targets: Value,
}

/// One plugin of a resource.
pub(crate) struct Plugin {
    /// The entry's name, in a kind that has a list of plugins.
    pub(crate) entry: Option<String>,
    /// The pull that the mesh makes, or why it would refuse the plugin.
    pub(crate) request: Result<Request, String>,
    pub(crate) settings: SharedSettings,
    /// The name of the pull Secret, which is `namespace/name` if that is in another namespace.
    pub(crate) secret: Option<String>,
    pub(crate) following: Option<Following>,
    /// What is wrong with the annotations, unless `following` says so.
    pub(crate) mistake: Option<String>,
}

impl Resource {
    pub(crate) fn parse(kind: Kind, api_version: &str, object: DynamicObject) -> Self {
        let ObjectMeta {
            name,
            namespace,
            uid,
            resource_version,
            generation,
            annotations,
            creation_timestamp,
            ..
        } = object.metadata;
        let (name, namespace) = (name.unwrap_or_default(), namespace.unwrap_or_default());
        let (spec, annotations) = (&object.data["spec"], annotations.unwrap_or_default());
        let mut plugins: Vec<_> = match kind.entries(spec) {
            Ok(entries) if entries.len() > MAX_PLUGINS => {
                vec![Plugin::invalid(format!(
                    "it has more than the limit of {MAX_PLUGINS} plugins"
                ))]
            }
            Ok(entries) => entries.iter().filter_map(|it| Plugin::parse(it, &namespace)).collect(),
            Err(problem) => vec![Plugin::invalid(problem)],
        };
        let gate_name = format!("{namespace}/{name}");
        let at_gate = plugins.iter().position(|plugin| plugin.pulls_from_gate(&gate_name));
        let is_ambiguous = at_gate.is_none() && plugins.len() > 1;
        if let Some(plugin) = plugins.get_mut(at_gate.unwrap_or(0)) {
            plugin.following = Following::parse(&annotations, plugin.secret.is_some());
            plugin.mistake = find_mistake(&annotations);
            if is_ambiguous && plugin.following.take().is_some() {
                plugin.mistake = Some(format!(
                    "the plugin that follows the source needs the url oci://GATE/{gate_name}:current"
                ));
            }
        }
        // A plugin in the proxy's own file system cannot be checked from here.
        plugins.retain(|it| {
            it.following.is_some() || !it.request.as_ref().is_ok_and(|it| it.source.is_file())
        });
        let key = Self::reference(kind, &namespace, &name);
        Self {
            key: ObjectMeta {
                name: Some(key.name),
                namespace: key.namespace,
                ..ObjectMeta::default()
            },
            kind,
            api_version: api_version.into(),
            namespace,
            name,
            uid: uid.unwrap_or_default(),
            resource_version: resource_version.unwrap_or_default(),
            generation: generation.unwrap_or_default(),
            created_at: creation_timestamp.map_or(0, |time| time.0.as_second()),
            plugins: plugins.into(),
            targets: match kind {
                Kind::EnvoyExtensionPolicy => {
                    json!([spec["targetRef"], spec["targetRefs"], spec["targetSelectors"]])
                }
                _ => Value::Null,
            },
        }
    }

    pub(crate) fn reference(kind: Kind, namespace: &str, name: &str) -> ObjectRef<Self> {
        ObjectRef::new(&format!("{}/{name}", kind.label())).within(namespace)
    }

    pub(crate) fn to_reference(&self) -> ObjectRef<Self> {
        ObjectRef::from_obj(self)
    }

    /// The repository at the gate.
    pub(crate) fn gate_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub(crate) fn following(&self) -> Option<&Following> {
        self.plugins.iter().find_map(|plugin| plugin.following.as_ref())
    }
}

impl Plugin {
    /// Returns `None` if the resource turns the plugin off.
    fn parse(entry: &Entry, namespace: &str) -> Option<Self> {
        let (request, settings) = match entry.settings() {
            Ok(settings) => (entry.request(), template_of(settings?)),
            Err(problem) => (Err(problem), Settings::default()),
        };
        let name = entry.request().ok().and_then(|request| request.secret);
        let secret = match entry.secret_namespace().filter(|other| *other != namespace) {
            Some(other) => name.map(|name| format!("{other}/{name}")),
            None => name,
        };
        let (entry, settings) = (entry.name.clone(), settings.into());
        Some(Self { entry, request, settings, secret, following: None, mistake: None })
    }

    fn invalid(problem: String) -> Self {
        let settings = Settings::default().into();
        Self {
            entry: None,
            request: Err(problem),
            settings,
            secret: None,
            following: None,
            mistake: None,
        }
    }

    /// The name of the ConfigMap with its tests.
    pub(crate) fn tests_name(&self) -> Option<&String> {
        self.following.as_ref()?.tag.as_ref().ok()?.tests.as_ref()
    }

    /// Whether the plugin's own URL names `gate_name` at some gate.
    pub(crate) fn pulls_from_gate(&self, gate_name: &str) -> bool {
        let url = self.request.as_ref().map(Request::url).unwrap_or_default();
        let path = url.splitn(4, '/').nth(3).unwrap_or_default();
        path == format!("{gate_name}:current") || path == format!("modules/{gate_name}.wasm")
    }

    /// Why the mesh would not get new releases of a plugin that follows a tag.
    pub(crate) fn obstacle_to_following(&self, gate_name: &str) -> Option<String> {
        let request = self.request.as_ref().ok()?;
        if !self.pulls_from_gate(gate_name) {
            Some(format!(
                "the mesh does not pull it from the gate yet; set the url to oci://GATE/{gate_name}:current"
            ))
        } else if request.pin.is_some() {
            Some("its sha256 would refuse every new release; remove that".into())
        } else if request.policy != Some(Policy::Always) {
            Some("the mesh would never pull a new release; set its pull policy to Always".into())
        } else {
            None
        }
    }

    /// Why the gate would refuse the mesh's pull. `logins` are those that the plugin's Secret has for
    /// the gate, if it names a Secret.
    pub(crate) fn missing_gate_login(
        &self,
        logins: Option<&[LoginHash]>,
        gate_needs_login: bool,
    ) -> Option<String> {
        let host = self.request.as_ref().ok()?.source.host();
        let Some(secret) = &self.secret else {
            return gate_needs_login.then(|| {
                format!(
                    "the gate needs a login, and the plugin names no pull Secret; \
                     name one that has a login for {host}, with a password of your own choice"
                )
            });
        };
        logins?.is_empty().then(|| {
            format!(
                "the gate serves a plugin that names a Secret only to that Secret's login for {host}; \
                 add one to the Secret {secret:?}, with a password of your own choice"
            )
        })
    }

    /// Reads what [`template_of`] has written.
    pub(crate) fn read_template(template: &Template) -> Option<larder_preflight::Plugin> {
        let mut parts = template.bytes().splitn(2, |byte| *byte == b'\n');
        let mut plugin: larder_preflight::Plugin = serde_json::from_slice(parts.next()?).ok()?;
        plugin.configuration = parts.next()?.to_vec();
        Some(plugin)
    }
}

/// Encodes the settings as a line of JSON, followed by the configuration. The variables that come
/// from the proxy's environment are only marked as missing, so a tenant never gets the controller's.
fn template_of(ResourceSettings { mut plugin, host_variables }: ResourceSettings) -> Settings {
    plugin.environment_is_partial = !host_variables.is_empty();
    let configuration = std::mem::take(&mut plugin.configuration);
    let bytes = [json!(plugin).to_string().as_bytes(), b"\n", &configuration].concat();
    let is_network = plugin.kind == Some(larder_preflight::Kind::Network);
    let kind = if is_network { FilterKind::Network } else { FilterKind::Http };
    let slot = FilterSlot { kind, ..FilterSlot::default() };
    Settings { template: Some(Template::new(bytes)), slot, ..Settings::default() }
}

/// Whether the text could name a Kubernetes object. Only such text goes into a path.
pub fn is_object_name(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(is_word)
        && text.chars().all(|c| is_word(c) || "-.".contains(c))
}

/// Whether the text could name a namespace, which unlike other objects has no dot.
pub fn is_namespace_name(text: &str) -> bool {
    is_object_name(text) && !text.contains('.')
}

impl kube::Resource for Resource {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "Resource".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.key
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.key
    }
}

/// Envoy Gateway's own limit is 16.
const MAX_PLUGINS: usize = 64;
