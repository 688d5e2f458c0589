use std::time::Duration;

use larder_cache::Digest;
use serde_json::{Value, json};

use super::*;

const SOURCE: &str = "oci://registry.example/team/auth:stable";

fn parse(kind: Kind, annotations: Value, spec: Value) -> Resource {
    let metadata = json!({"namespace": "team", "name": "auth", "annotations": annotations});
    let object = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    Resource::parse(kind, "", object)
}

/// A WasmPlugin that pulls from the gate, and has these annotations without their prefix.
fn annotated(annotations: &[(&str, &str)]) -> Resource {
    let all = annotations.iter().map(|(key, value)| (format!("wasm-larder/{key}"), json!(value)));
    let spec = json!({"url": "oci://gate.example/team/auth:current", "imagePullPolicy": "Always"});
    parse(Kind::IstioWasmPlugin, all.collect(), spec)
}

fn tag_with(key: &str, value: &str) -> Result<Tag, String> {
    let resource = annotated(&[("source", SOURCE), (key, value)]);
    resource.plugins[0].mistake.clone().map_or(Ok(()), Err)?;
    resource.following().unwrap().tag.clone()
}

#[test]
fn annotations_may_have_stray_spaces_any_letter_case_or_no_value() {
    let interval = |text| tag_with("refresh-interval", text).unwrap().refresh_interval;
    assert_eq!(["5m", " 5M\r\n", "300 s", ""].map(interval), [Duration::from_secs(300); 4]);
    assert!(tag_with("hold", " True\n").unwrap().stay_on == Some(StayOn::Served));
    assert!(["False", " "].iter().all(|text| tag_with("hold", text).unwrap().stay_on.is_none()));
    assert_eq!(tag_with("source", &format!(" {SOURCE}\n")).unwrap().source.to_string(), SOURCE);
    assert!(annotated(&[("source", " ")]).following().is_none());
}

#[test]
fn a_mistake_in_an_annotation_is_named() {
    for (key, value, words) in [
        ("test", "auth-tests", "there is no annotation wasm-larder/test;"),
        ("Tests", "auth-tests", "there is no annotation wasm-larder/Tests;"),
        ("tests", "shop/tests", "in the resource's own namespace"),
        ("source", "file:///etc/passwd", "not a file"),
        ("semver", "^1", "an oci:// URL with none"),
        ("refresh-interval", "300", "reads like 30s"),
        ("refresh-interval", "10ms", "from 1s"),
        ("hold", "yes", "wasm-larder/hold: "),
        ("hold", "0123456789ab", "is no recorded module"),
        ("promote", "latest", "wasm-larder/promote: "),
    ] {
        let problem = tag_with(key, value).err().unwrap_or_default();
        assert!(problem.contains(words), "{key}: {value}: {problem}");
    }
    let mistake = annotated(&[("tests", "auth-tests")]).plugins[0].mistake.clone();
    assert_eq!(mistake.unwrap(), "wasm-larder/tests has no effect without wasm-larder/source");
}

#[test]
fn the_record_keeps_five_releases_and_a_rollback_keeps_the_newer_ones() {
    let release = |number: u8| RecordedRelease {
        module: Digest::of([number]),
        url: SOURCE.into(),
        private: false,
    };
    let serve = |record: Record, number| {
        Record::parse(
            &serde_json::from_value(
                record.annotations_for(&release(number), Kind::IstioWasmPlugin),
            )
            .unwrap(),
            false,
        )
    };
    let record = (1..=7).chain([5]).fold(Record::default(), serve);
    assert!(record.serves(&release(5)) && record.served_and_older() == [5, 4, 3].map(release));
    assert!(record.find(release(7).module).is_some() && record.find(release(2).module).is_none());
}

#[test]
fn a_released_record_is_read_and_its_private_releases_need_a_secret() {
    let [new, old] = ["new", "old"].map(Digest::of);
    let releases = format!(
        r#"[{{"module":"{new}","url":"{SOURCE}","private":true}},{{"module":"{old}","url":"{SOURCE}","later":1}}]"#
    );
    let annotations =
        json!({"wasm-larder/istio.io-release": new, "wasm-larder/releases": releases});
    let annotations = serde_json::from_value(annotations).unwrap();
    let served = |has_login| Record::parse(&annotations, has_login).served().map(|it| it.module);
    assert_eq!([true, false].map(served), [Some(new), Some(old)]);
}

#[test]
fn fuzz_any_resource_is_read_without_a_panic() {
    let keys = "url sha256 imagePullPolicy imagePullSecret pluginConfig pluginName vmConfig env name value \
                valueFrom type wasm code image http pullSecretRef namespace config rootID hostKeys matchRules \
                defaultConfig defaultConfigDisable ingress targetRefs";
    let keys: Vec<_> = keys.split_whitespace().collect();
    let texts = [
        "",
        " ",
        "é\0",
        SOURCE,
        "https://[",
        "file:///a",
        "Always",
        "HOST",
        "^1",
        "true",
        "[{}]",
        "99999999999999999999d",
    ];
    fn value(random: &mut fastrand::Rng, keys: &[&str], texts: &[&str], depth: u8) -> Value {
        match random.u8(..if depth == 0 { 3 } else { 7 }) {
            0 => json!([null, true, -1, 1e99])[random.usize(..4)].take(),
            1 | 2 => json!(random.choice(texts)),
            3 => (0..random.u8(..3)).map(|_| value(random, keys, texts, depth - 1)).collect(),
            _ => (0..6)
                .map(|_| (*random.choice(keys).unwrap(), value(random, keys, texts, depth - 1)))
                .collect(),
        }
    }
    let own = [
        "source",
        "semver",
        "refresh-interval",
        "tests",
        "hold",
        "promote",
        "releases",
        "istio.io-release",
    ];
    let mut pulls = 0;
    for mut random in larder_testkit::fuzz::cases(4000) {
        let kind = random.pick(&Kind::ALL);
        let annotations = (0..3)
            .map(|_| {
                (
                    format!("wasm-larder/{}", random.choice(own).unwrap()),
                    json!(random.choice(texts)),
                )
            })
            .collect();
        let resource = parse(kind, annotations, value(&mut random, &keys, &texts, 4));
        for request in resource.plugins.iter().filter_map(|it| it.request.as_ref().ok()) {
            pulls += usize::from(!request.source.is_file());
        }
        let tag = resource.following().and_then(|it| it.tag.as_ref().ok());
        assert!(tag.is_none_or(|tag| !tag.source.is_file()));
    }
    assert!(pulls > 0, "no generated resource was valid");
}
