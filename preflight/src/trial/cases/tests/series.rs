//! Tests the series that get past a plugin's login: those from its configuration and from its tests.

use larder_testkit::cases::call;

use super::parts::*;
use crate::types::{Plugin, find_regression};

const CONFIGURATION: &str = r#"{"public": "/pub", "keys": ["open sesame"], "admin": "/adm"}"#;

/// Whether the header that `name` points to begins with these four bytes.
fn begins(name: &str, start: &[u8; 4]) -> String {
    let is_missing = call(&format!("proxy_get_header_map_value 0 {name} 8 12"));
    let start = u32::from_le_bytes(*start);
    format!(
        "(i32.and (i32.eqz {is_missing}) (i32.eq (i32.load (i32.const 4096)) (i32.const {start})))"
    )
}

/// A plugin that refuses a request unless `is_known` holds, and then runs `then`.
fn guard(is_known: &str, then: &str) -> String {
    request(&(when(&format!("(i32.eqz {is_known})"), &(refuse(401) + PAUSE)) + then))
}

fn configured(configuration: &str) -> Plugin {
    Plugin { configuration: configuration.into(), ..Plugin::default() }
}

fn regression([old, new]: [(&Plugin, &str); 2], compares_answers: bool) -> String {
    let [old, new] = [old, new].map(|(plugin, parts)| trial_of(plugin.clone(), parts));
    find_regression(&old, &new, compares_answers).map(|it| it.to_string()).unwrap_or_default()
}

#[test]
fn a_mistake_behind_a_key_or_a_path_of_the_configuration_is_a_regression() {
    let (plugin, key) = (configured(CONFIGURATION), begins("140 9", b"open"));
    for (candidate, words) in [
        (
            guard(&key, "unreachable"),
            "a plain GET (with a key from the configuration), this release trapped",
        ),
        (
            guard(&key, &when(&has_cookie(), PAUSE)),
            "with cookies (with a key from the configuration)",
        ),
        (
            guard(&key, &when(&begins("160 5", b"/adm"), PAUSE)),
            "(to path 2 of the configuration, with",
        ),
        (
            guard(
                &key,
                &(when("(global.get $i)", "unreachable") + "(global.set $i (i32.const 1))"),
            ),
            "trapped",
        ),
        (guard(&key, GROW), "this release leaks"),
        (guard(&begins("140 9", b"OPEN"), ""), "refused every text of its configuration"),
    ] {
        let found = regression([(&plugin, &guard(&key, "")), (&plugin, &candidate)], true);
        assert!(found.contains(words) && !found.contains("sesame"), "{words}: {found}");
        assert_eq!(regression([(&plugin, &candidate); 2], true), "");
    }
    let report = serde_json::to_string(&trial_of(plugin, &guard(&key, ""))).unwrap();
    assert!(!report.contains("sesame") && !report.contains("/adm"), "{report}");
}

#[test]
fn a_key_may_be_a_word_of_plain_text_or_a_password() {
    // The header is `Basic YWxpY2U6b3Blbg==`.
    let is_basic = format!(
        "(i32.and {} (i32.eq (i32.load (i32.const 4108)) (i32.const {})))",
        begins("100 13", b"Basi"),
        u32::from_le_bytes(*b"U6b3"),
    );
    for (configuration, key) in
        [("one open two", begins("140 9", b"open")), (r#"["alice:open"]"#, is_basic)]
    {
        let plugin = configured(configuration);
        let found = regression([(&plugin, &guard(&key, "")), (&plugin, &guard(&key, PAUSE))], true);
        assert!(found.contains("with a key from the configuration"), "{configuration}: {found}");
    }
}

#[test]
fn another_configuration_or_a_limit_is_no_lost_key() {
    let (plugin, keeper) = (configured(CONFIGURATION), guard(&begins("140 9", b"open"), ""));
    assert_eq!(regression([(&plugin, &keeper), (&configured(r#"["other"]"#), &keeper)], true), "");
    let refuser = request(&refuse(401));
    assert_eq!(regression([(&plugin, &keeper), (&plugin, &refuser)], false), "");
    let limit = request(&when(&format!("(i32.eqz {})", every(3)), &refuse(429)));
    let report = trial_of(plugin, &limit).configured.unwrap();
    assert_eq!(report.key_search, crate::types::behaviour::KeySearch::Undecided);
}

#[test]
fn a_leak_behind_a_token_that_only_a_test_has_is_a_regression() {
    let tests =
        "[{name: a user, request: {headers: {authorization: open}}, expect: {status: 200}}]";
    let tested = Plugin { tests: serde_saphyr::from_str(tests).unwrap(), ..Plugin::default() };
    let [running, leaking] = ["", GROW].map(|then| guard(&begins("100 13", b"open"), then));
    let found = regression([(&tested, &running), (&tested, &leaking)], false);
    assert!(found.contains(r#"most of all on the request of the test "a user""#), "{found}");
    assert_eq!(
        regression([(&Plugin::default(), &running), (&Plugin::default(), &leaking)], true),
        ""
    );
}
