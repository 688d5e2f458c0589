//! Plugins that depend on the id or the configuration of their VM.

use super::{Case, PASS, Setup, byte_is, expect, on};

pub(super) fn vm_settings() -> Vec<Case> {
    let case = |name, body: &str, expected, words, setup| {
        let parts = r#"(data (i32.const 32) "plugin_vm_id") (data (i32.const 48) "ours")"#;
        Case::new(name, &(parts.to_owned() + &on("vm_start", body)), expected, words).with(setup)
    };
    let id = |vm_id| Setup { vm_id, ..Setup::default() };
    let configured = |vm_configuration| Setup { vm_configuration, ..Setup::default() };
    let needs_id =
        expect(0, "proxy_get_property 32 12 0 4") + &byte_is(4, 4) + &byte_is(4096, b'o');
    let needs_text = expect(0, "proxy_get_buffer_bytes 6 0 99 0 4") + &byte_is(4096, b'e');
    let finds_its_queue = |id_size| {
        expect(0, "proxy_register_shared_queue 32 6 0")
            + &expect(0, &format!("proxy_resolve_shared_queue 48 {id_size} 32 6 4"))
            + "(if (i32.ne (i32.load (i32.const 0)) (i32.load (i32.const 4))) (then unreachable))"
    };
    vec![
        case("VM id", &needs_id, PASS, "", id("ours")),
        case("wrong VM id", &needs_id, "fail start", "trapped", id("other")),
        case("VM configuration", &needs_text, PASS, "", configured("eu")),
        case("wrong VM configuration", &needs_text, "fail start", "trapped", configured("us")),
        case("queue under its VM's id", &finds_its_queue(4), PASS, "", id("ours")),
        case("queue under the empty id", &finds_its_queue(0), PASS, "", id("ours")),
        case(
            "queue under another id",
            &finds_its_queue(4),
            "inconclusive start",
            "vmConfig.id",
            id("other"),
        ),
    ]
}
