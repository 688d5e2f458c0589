//! Tests of reading and rewriting Wasm filters, in every encoding that a control plane may use.

use larder_fetcher::Policy;
use larder_testkit::{
    fuzz, sha256,
    xds::{
        Proto,
        resources::{TYPED_STRUCTS, Wasm, rbac},
    },
};
use serde_json::json;

use super::{
    template::{settings, with_module},
    *,
};

/// The filter as binary protobuf and in each `TypedStruct`, both for HTTP and for the network.
fn in_each_encoding(wasm: Wasm) -> impl Iterator<Item = Wasm> {
    let forms = [None].into_iter().chain(TYPED_STRUCTS.map(Some));
    forms.flat_map(move |typed_struct| {
        [false, true].map(|is_network| Wasm { typed_struct, is_network, ..wasm.clone() })
    })
}

fn relayed(resource: &Proto) -> RelayedSpec {
    match read(&resource.0, TrialMode::Enforce) {
        Ok((_, Rewrite::Remote(relayed))) => *relayed,
        other => panic!("{:?}", other.map(|(name, _)| name)),
    }
}

fn template_of(resource: &Proto) -> Template {
    relayed(resource).spec.unwrap().wanted.settings.template.clone().unwrap()
}

fn file(path: &str) -> DataSource {
    DataSource::file(path.as_ref())
}

fn with_credentials() -> Wasm {
    let wasm = Wasm::new("auth", "https://user:hunter2@r.example/auth.wasm");
    let wasm = wasm.with(PULL_SECRET, r#"{"auths": {"r.example": {"auth": "hunter2"}}}"#);
    Wasm {
        has_unknown_fields: true,
        configuration: "ours".into(),
        ..wasm.with(PULL_POLICY, "Always").with("KEPT", "yes")
    }
}

#[test]
fn istios_conventions_are_read_in_each_encoding() {
    let pinned =
        Wasm { sha256: sha256("x"), failure_policy: 3, timeout_seconds: 7, ..with_credentials() };
    for wasm in in_each_encoding(pinned) {
        let RelayedSpec { slot, spec, url, .. } = relayed(&wasm.resource());
        assert_eq!(url, "https://REDACTED@r.example/auth.wasm");
        assert!(
            (slot.kind == FilterKind::Network) == wasm.is_network
                && slot.fail_strategy == FailStrategy::Open
        );
        let spec = spec.unwrap();
        let Request { policy, pin, version, secret_contents, .. } = spec.wanted.request.clone();
        assert_eq!(
            (policy, pin.unwrap().hex(), version.unwrap()),
            (Some(Policy::Always), sha256("x"), "1".into())
        );
        assert_eq!(
            secret_contents.unwrap().keyring().unwrap().unwrap().keys().collect::<Vec<_>>(),
            ["r.example"]
        );
        assert_eq!(spec.first_attempt_timeout, Duration::from_secs(7));
        let plugin = settings(&template_of(&wasm.resource())).unwrap().plugin;
        assert_eq!(
            (plugin.configuration, json!(plugin.environment)),
            (b"ours".into(), json!({"KEPT": "yes"}))
        );
    }
    for wasm in in_each_encoding(
        Wasm::new("auth", "r.example/auth:v1")
            .with(PULL_POLICY, "UNSPECIFIED_POLICY")
            .with(RESOURCE_VERSION, ""),
    ) {
        let RelayedSpec { slot, spec, .. } = relayed(&wasm.resource());
        assert!(slot.fail_strategy == FailStrategy::Close);
        assert_eq!(
            spec.unwrap().wanted.request,
            Request::new("r.example/auth:v1".parse().unwrap())
        );
    }
}

#[test]
fn only_the_code_and_istios_variables_change() {
    for wasm in in_each_encoding(with_credentials()) {
        let local = Wasm { url: "/cache/a.wasm".into(), ..wasm.clone() };
        let expected = Wasm { variables: vec![("KEPT", "yes".into())], ..local.clone() }.resource();
        assert_eq!(
            Proto(with_module(&template_of(&wasm.resource()), &file("/cache/a.wasm"))),
            expected
        );
        let (_, rewrite) = read(&local.resource().0, TrialMode::Off).unwrap();
        assert!(matches!(rewrite, Rewrite::WithoutIstioVariables(it) if it == expected.0));
        assert!(matches!(read(&expected.0, TrialMode::Off), Ok((_, Rewrite::Unchanged))));
        assert!(
            template_of(&wasm.resource())
                == template_of(&wasm.clone().with(RESOURCE_VERSION, "2").resource())
        );
    }
    assert!(matches!(read(&rbac("other").0, TrialMode::Off), Ok((_, Rewrite::Unchanged))));
}

#[test]
fn a_crash_is_reloaded_or_let_through_unless_the_control_plane_chose_otherwise() {
    use messages::{FAIL_CLOSED, FAIL_OPEN, FAIL_RELOAD, UNSPECIFIED};
    for (given, sent, strategy) in [
        ((UNSPECIFIED, false), (FAIL_RELOAD, false), FailStrategy::Reload),
        ((FAIL_OPEN, false), (UNSPECIFIED, true), FailStrategy::Open),
        ((UNSPECIFIED, true), (UNSPECIFIED, true), FailStrategy::Open),
        ((FAIL_CLOSED, false), (FAIL_CLOSED, false), FailStrategy::Close),
        ((FAIL_RELOAD, false), (FAIL_RELOAD, false), FailStrategy::Reload),
    ] {
        let wasm =
            Wasm { failure_policy: given.0 as usize, fails_open: given.1, ..with_credentials() };
        for resource in in_each_encoding(wasm).map(|wasm| wasm.resource()) {
            assert!(relayed(&resource).slot.fail_strategy == strategy);
            let local = with_module(&template_of(&resource), &DataSource::inline(b"code".into()));
            let (_, filter) =
                parse(TypedExtensionConfig::decode(&local[..]).unwrap()).unwrap().unwrap();
            assert_eq!((filter.failure_policy, filter.fail_open), sent);
            // The back-off is ten milliseconds, as JSON or as protobuf.
            let has_back_off = [&b"0.010s"[..], b"\x10\x80\xad\xe2\x04"]
                .map(|it| Proto(local.clone()).contains(it));
            assert_eq!(has_back_off.contains(&true), given == (UNSPECIFIED, false));
        }
    }
}

#[test]
fn a_module_that_can_never_be_pulled_is_a_failure_of_the_plugin() {
    let good = Wasm::new("auth", "r.example/auth:v1");
    for (wasm, code) in [
        (good.clone().with(PULL_SECRET, ""), "access_denied"),
        (Wasm { url: "FILE:///etc/passwd".into(), ..good.clone() }, "forbidden_source"),
        (Wasm { url: "ftp://r.example/a".into(), ..good.clone() }, "invalid_request"),
        (Wasm { url: String::new(), ..good.clone() }, "invalid_request"),
        (Wasm { sha256: "short".into(), ..good }, "invalid_request"),
    ] {
        for wasm in in_each_encoding(wasm) {
            let failure = relayed(&wasm.resource()).spec.err().unwrap();
            assert_eq!(json!(failure)["code"], code);
        }
    }
}

#[test]
fn a_trial_gets_the_configuration_as_envoy_would_pass_it() {
    let object = Proto::object(&json!({"limit": 10, "share": 0.5}));
    for (kind, value, expected) in [
        ("google.protobuf.BytesValue", Proto::of(1, b"\xff"), &b"\xff"[..]),
        ("google.protobuf.Struct", object, br#"{"limit":10,"share":0.5}"#),
        ("team.Settings", Proto::of(1, "x"), b"\n\x01x"),
    ] {
        // Protobuf merges a message field that occurs twice, so this adds to the filter.
        let filter = Wasm::new("auth", "r.example/auth:v1").resource().at(&[2, 2]);
        let any = Proto::any(&format!("types.example/{kind}"), value);
        let filter = filter.and(1, Proto::of(3, Proto::of(4, &any)).and(4, &any));
        let resource =
            Proto::of(1, "auth").and(2, Proto::any(wasm_type_url(FilterKind::Http), filter));
        let plugin = settings(&template_of(&resource)).unwrap().plugin;
        assert_eq!([plugin.configuration, plugin.vm_configuration], [expected, expected]);
    }
}

#[test]
fn remote_code_is_removed_in_any_spelling_that_is_read() {
    let mut reencoded = 0;
    for wasm in in_each_encoding(with_credentials()) {
        let Proto(mut bytes) = wasm.resource();
        // Only a `TypedStruct` names its fields.
        let Some(at) = bytes.windows(6).position(|it| it == b"remote") else { continue };
        bytes[at] = b'R';
        let local = Proto(with_module(&template_of(&Proto(bytes)), &file("/a")));
        assert!(local.contains("/a") && !local.contains("hunter2"), "{local:?}");
        reencoded += 1;
    }
    assert!(reencoded > 0);
}

#[test]
fn fuzz_a_damaged_filter_causes_no_panic_and_no_error_quotes_the_secret() {
    let forms: Vec<_> =
        in_each_encoding(with_credentials()).map(|wasm| wasm.resource().0).collect();
    let mut outcomes = [0; 2];
    for mut case in fuzz::cases(10_000) {
        let form = Proto(case.pick(&forms));
        let form = if case.bool() { form.reencoded(&mut case) } else { form };
        let bytes = case.mutate(&form.0, &["\x0a", "\x12", "\x1a", "\x3a", "\x0b", "_"]);
        match read(&bytes, TrialMode::Off) {
            Err(problem) => {
                outcomes[0] += 1;
                assert!(!problem.contains("hunter2"), "{problem}");
            }
            Ok((_, Rewrite::Remote(relayed))) => {
                let Ok(spec) = relayed.spec else { continue };
                let local =
                    with_module(spec.wanted.settings.template.as_ref().unwrap(), &file("/a"));
                let again =
                    read(&local, TrialMode::Off).map(|(_, it)| matches!(it, Rewrite::Unchanged));
                assert_eq!(again, Ok(true), "{}", bytes.escape_ascii());
                assert!(Proto(local).contains("/a"));
                outcomes[1] += 1;
            }
            Ok(_) => {}
        }
    }
    assert!(outcomes.iter().all(|count| *count > 500), "{outcomes:?}");
}

#[test]
fn fuzz_every_encoding_gives_the_same_request_and_a_filter_without_the_secret() {
    let forms: Vec<_> = in_each_encoding(with_credentials()).map(|wasm| wasm.resource()).collect();
    for mut case in fuzz::cases(2000) {
        let form = case.pick(&forms);
        let reencoded = form.reencoded(&mut case);
        let [plain, other] = [&form, &reencoded].map(|it| relayed(it).spec.unwrap());
        let [mut plain, mut other] = [plain, other].map(|it| it.wanted.request.clone());
        (plain.secret_contents, other.secret_contents) = (None, None);
        assert_eq!(plain, other);
        let local = Proto(with_module(&template_of(&reencoded), &file("/a")));
        assert!(!local.contains("hunter2") && !local.contains("ISTIO_META"), "{local:?}");
        assert!(local.contains("KEPT") && local.contains("/a"), "{local:?}");
    }
}
