//! Runs a leader's decisions against a model of the pipeline, through seeded series of events.

use kube::core::DynamicObject;
use serde_json::{Value, json};

use super::*;
use crate::resource::{Following, Kind, Resource};

const SOURCE: &str = "oci://registry.example/auth:stable";

#[derive(Default)]
struct Model {
    annotations: serde_json::Map<String, Value>,
    tag: Option<Digest>,
    bad: Vec<Digest>,
    denied: Vec<Digest>,
    rules_version: u64,
    /// The modules that this replica has published, newest last.
    saved: Vec<Digest>,
    follower: Follower,
    status: Option<Status>,
}

impl Model {
    fn following(&self) -> Following {
        let mut annotations = self.annotations.clone();
        annotations.insert("wasm-larder/source".into(), SOURCE.into());
        let object = json!({"metadata": {"annotations": annotations}, "spec": {"url": SOURCE}});
        let object: DynamicObject = serde_json::from_value(object).unwrap();
        let resource = Resource::parse(Kind::IstioWasmPlugin, "", object);
        let Following { tag, record } = resource.following().unwrap();
        Following { tag: tag.clone(), record: record.clone() }
    }

    fn served(&self) -> Option<Digest> {
        self.following().record.served().map(|release| release.module)
    }

    /// What the pipeline reports once it has tried what the follower wants.
    fn attempt(&mut self) -> Option<Status> {
        let module = match &self.follower.wanted {
            Wanted::Nothing => return None,
            Wanted::Release(release) => release.module,
            Wanted::Tag => self.tag?,
        };
        let code = match (self.denied.contains(&module), self.bad.contains(&module)) {
            (true, _) => Some("untrusted_module"),
            (false, true) => Some("incompatible_module"),
            (false, false) => None,
        };
        self.saved.extend(code.is_none().then_some(module));
        let published = self.saved.iter().rfind(|it| !self.denied.contains(it));
        let refused = self.saved.iter().filter(|it| self.denied.contains(it));
        let refused = refused
            .map(|it| json!({"state": "refused", "sha256": it.hex(), "publishedAt": "then"}));
        let mut status: Status = serde_json::from_value(json!({
            "name": "auth", "url": SOURCE, "publishedUrl": SOURCE, "manifestDigest": published,
            "state": if code.is_some() { "degraded" } else { "ready" }, "code": code, "error": code,
            "sha256": published.map(Digest::hex),
            "type": "HTTP", "failStrategy": "FAIL_CLOSE", "fallback": false, "history": [],
        }))
        .unwrap();
        status.releases = refused.map(|it| serde_json::from_value(it).unwrap()).collect();
        (status.has_tried_all, status.is_refused) = (true, code.is_some());
        Some(status)
    }

    /// Reconciles until nothing changes, and returns how often the record was written.
    fn settle(&mut self, history: &str) -> usize {
        let mut writes = 0;
        for _ in 0..30 {
            let (Following { tag, record }, wanted) =
                (self.following(), self.follower.wanted.clone());
            self.status = self.attempt();
            self.follower.note_rules(self.rules_version);
            self.follower.advance(&record, tag.as_ref().ok(), self.status.as_ref(), true);
            if wanted != self.follower.wanted {
                continue;
            }
            let status = self.status.as_ref();
            match status.and_then(|it| self.follower.release_to_record(&record, it, false)) {
                Some(release) => {
                    let annotations = record.annotations_for(&release, Kind::IstioWasmPlugin);
                    self.annotations.extend(annotations.as_object().unwrap().clone());
                    writes += 1;
                }
                None => return writes,
            }
        }
        panic!("it never settles after {history}");
    }

    /// Makes one thing happen, and describes it.
    fn disturb(&mut self, random: &mut fastrand::Rng, known: &mut Vec<Digest>) -> String {
        let some = random.choice(known.iter().copied().enumerate());
        match (random.u8(..8), some) {
            (0, Some((index, module))) => {
                self.annotations.insert("wasm-larder/hold".into(), module.hex().into());
                format!("hold {index}")
            }
            (1, _) => {
                let value = random.bool();
                self.annotations.insert("wasm-larder/hold".into(), value.to_string().into());
                format!("hold {value}")
            }
            (2, Some((index, module))) => {
                self.denied.push(module);
                self.rules_version += 1;
                format!("deny {index}")
            }
            (3, _) => {
                (self.denied, self.rules_version) = (Vec::new(), self.rules_version + 1);
                "deny nothing".into()
            }
            (4, _) => {
                (self.follower, self.saved) = Default::default();
                "a new leader".into()
            }
            (number, _) => {
                let module = Digest::of(known.len().to_string());
                self.bad.extend((number == 5).then_some(module));
                self.tag = Some(module);
                known.push(module);
                format!("push {} {}", if number == 5 { "bad" } else { "good" }, known.len() - 1)
            }
        }
    }
}

#[test]
fn the_record_settles_on_the_right_release_after_any_series_of_events() {
    for seed in 0..150 {
        let (mut random, mut model) = (fastrand::Rng::with_seed(seed), Model::default());
        let (mut known, mut history) = (Vec::new(), format!("seed {seed}"));
        for _ in 0..12 {
            history = format!("{history}, {}", model.disturb(&mut random, &mut known));
            let before = model.following().record;
            let writes = model.settle(&history);
            assert!(writes <= 2, "every proxy pulls {writes} times after {history}");

            let is_good = |it: &Digest| !model.bad.contains(it) && !model.denied.contains(it);
            let (Following { tag, record }, served) = (model.following(), model.served());
            assert!(served.is_none_or(|it| !model.bad.contains(&it)), "{history}");
            let expected = match tag.map(|tag| tag.stay_on) {
                Ok(None) => model.tag,
                Ok(Some(StayOn::Release(digest))) => record.find(digest).map(|it| it.module),
                Ok(Some(StayOn::Served)) | Err(_) => before.served().map(|it| it.module),
            };
            if let Some(expected) = expected.filter(is_good) {
                assert_eq!(served, Some(expected), "{history}");
            } else if before.served_and_older().iter().any(|it| is_good(&it.module)) {
                assert!(served.as_ref().is_some_and(is_good), "{history}");
            }
        }
    }
}

#[test]
fn a_source_whose_name_starts_like_another_is_still_another() {
    let url = format!("oci://registry.example/auth2:stable@{}", Digest::of("image"));
    let release = RecordedRelease { module: Digest::of("module"), url, private: false };
    let sources = [SOURCE, "oci://registry.example/auth2:next", "https://registry.example/auth2"];
    assert_eq!(sources.map(|url| is_from(&release, &url.parse().unwrap())), [false, true, false]);
}
