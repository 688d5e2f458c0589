//! Plugins that pass the interface check, and whose behaviour decides their trial.

use super::{
    Case, PASS, Setup, abi_table::marker, byte_is, call, expect, on, pauses::pauses,
    vm_settings::vm_settings,
};

pub fn behaviours() -> Vec<Case> {
    [traps(), harmless_behaviours(), inconclusive_failures(), pauses(), vm_settings()].concat()
}

fn traps() -> Vec<Case> {
    let network = Setup { is_network: true, ..Setup::default() };
    let trap = |callback: &str, expected| {
        Case::new(
            &format!("trap in {callback}"),
            &on(callback, "unreachable"),
            expected,
            &format!("{callback} trapped"),
        )
    };
    let main = r#"(func (export "main") (param i32 i32) (result i32) unreachable)"#;
    let ticks = on("configure", &expect(0, "proxy_set_tick_period_milliseconds 1"));
    let queues = on(
        "request_headers",
        &format!(
            "{} (drop (call $proxy_enqueue_shared_queue (i32.load (i32.const 8)) (i32.const 0) (i32.const 1)))",
            expect(0, "proxy_register_shared_queue 0 1 8")
        ),
    );
    let mut cases = vec![
        Case::new(
            "trap in the start section",
            "(func $s unreachable) (start $s)",
            "fail start",
            "trapped",
        ),
        Case::new(
            "data outside of memory",
            r#"(data (i32.const 70000) "x")"#,
            "fail start",
            "out of bounds",
        ),
        Case::new("trap in main", &(on("_initialize", "") + main), "fail start", "main trapped"),
        Case::new("main without _initialize", main, PASS, ""),
        Case::new(
            "_start beside _initialize",
            &(on("_initialize", "") + &on("_start", "unreachable")),
            PASS,
            "",
        ),
        Case::new(
            "command that exits",
            &on("_start", &call("proc_exit 0")),
            "fail start",
            "c-shared",
        ),
        Case::new(
            "refused start",
            &on("vm_start", "(return (i32.const 0))"),
            "fail start",
            "refused to start",
        ),
        Case::new(
            "refused configuration",
            &on("configure", "(return (i32.const 0))"),
            "fail configure",
            "which is empty",
        ),
        Case::new(
            "trap in a timer",
            &(ticks + &on("tick", "unreachable")),
            "fail request",
            "tick trapped",
        ),
        Case::new("timer that is not set", &on("tick", "unreachable"), PASS, ""),
        Case::new(
            "trap in a queue",
            &(queues + &on("queue_ready", "unreachable")),
            "fail request",
            "queue_ready trapped",
        ),
        Case::new(
            "exception",
            &format!("(tag $t) {}", on("request_headers", "(throw $t)")),
            "fail request",
            "exception",
        ),
        Case::new(
            "headers that have passed",
            &on("response_headers", &expect(0, "proxy_get_header_map_value 0 0 1 8 12")),
            "fail request",
            "trapped",
        ),
        Case::new(
            "property outside of a stream",
            &on("configure", &expect(0, "proxy_set_property 0 1 0 1")),
            "fail configure",
            "trapped",
        ),
        Case::new(
            "call without a path",
            &on("request_headers", &expect(0, "proxy_http_call 0 0 0 0 0 0 0 0 1 8")),
            "fail request",
            "trapped",
        ),
        Case::new(
            "shared data",
            &on(
                "vm_start",
                &format!(
                    "{} {} (if (i32.eq (i32.load (i32.const 16)) (i32.const 0)) (then unreachable))",
                    expect(0, "proxy_set_shared_data 0 1 0 1 0"),
                    expect(0, "proxy_get_shared_data 0 1 8 12 16")
                ),
            ),
            PASS,
            "",
        ),
        trap("configure", "fail configure"),
    ];
    cases.extend(["proxy_log 2 0 1", "fd_close 9", "fd_seek 9 0 0 0"].map(|text| {
        Case::new(
            text,
            &format!("(func $s {} drop) (start $s)", call(text)),
            "fail start",
            "start section",
        )
    }));
    cases.extend(
        ["_initialize", "_start", "context_create", "vm_start"]
            .map(|name| trap(name, "fail start")),
    );
    let http = [
        "request_headers",
        "request_body",
        "response_headers",
        "response_body",
        "log",
        "done",
        "delete",
    ];
    cases.extend(http.map(|name| trap(name, "fail request")));
    let tcp = [
        "new_connection",
        "downstream_data",
        "upstream_data",
        "upstream_connection_close",
        "downstream_connection_close",
    ];
    cases.extend(tcp.map(|name| trap(name, "fail request").with(network.clone())));
    cases
}

/// Plugins that do something unusual, and still pass.
fn harmless_behaviours() -> Vec<Case> {
    let pauses = Setup { pauses: true, ..Setup::default() };
    let never = on("request_body", "unreachable");
    let old_abi = r#"(func (export "proxy_on_request_headers") (param i32 i32) (result i32) BODY i32.const 0)"#;
    vec![
        Case::new(
            "paused connection",
            &(on("new_connection", "(return (i32.const 1))")
                + &on("downstream_data", "unreachable")),
            PASS,
            "paused",
        )
        .with(Setup { is_network: true, ..pauses }),
        Case::new(
            "reply",
            &(on("request_headers", &expect(0, "proxy_send_local_response 403 0 0 0 1 0 0 -1"))
                + &never),
            PASS,
            "403",
        ),
        Case::new(
            "close",
            &(on("request_headers", &expect(0, "proxy_close_stream 0")) + &never),
            PASS,
            "closed",
        ),
        Case::new("exit in a callback", &on("request_headers", &call("proc_exit 1")), PASS, ""),
        Case::new("bad pointer", &on("configure", &expect(6, "proxy_log 2 65535 2")), PASS, ""),
        Case::new(
            "growth past 1 GiB",
            &on(
                "configure",
                "(if (i32.ne (memory.grow (i32.const 16384)) (i32.const -1)) (then unreachable))",
            ),
            PASS,
            "",
        ),
        Case::new(
            "configuration",
            &on(
                "configure",
                &(expect(0, "proxy_get_buffer_bytes 7 1 99 0 4")
                    + &byte_is(4, 2)
                    + &byte_is(4096, b'b')),
            ),
            PASS,
            "",
        )
        .with(Setup { configuration: "abc", ..Setup::default() }),
        Case::new(
            "configuration in 0.1.0",
            &(on("configure", &(expect(0, "proxy_get_configuration 0 4") + &byte_is(4096, b'a')))
                + &marker("0.1.0")),
            PASS,
            "",
        )
        .with(Setup { configuration: "abc", ..Setup::default() }),
        Case::new(
            "missing header in 0.1.0",
            &(old_abi.replace("BODY", &expect(0, "proxy_get_header_map_value 0 0 1 8 12"))
                + &marker("0.1.0")),
            PASS,
            "",
        ),
        Case::new(
            "environment",
            &on(
                "_initialize",
                &(expect(0, "environ_get 0 16") + &byte_is(0, 16) + &byte_is(18, b'b')),
            ),
            PASS,
            "",
        )
        .with(Setup { variable: Some(("A", "b")), ..Setup::default() }),
    ]
}

/// Plugins that fail after a simulated answer or at a limit, so they might work in a proxy.
fn inconclusive_failures() -> Vec<Case> {
    let after = |name: &str, text: &str, words| {
        let body = format!("(drop {}) unreachable", call(text));
        Case::new(
            name,
            &format!(r#"(data (i32.const 0) "key") {}"#, on("request_headers", &body)),
            "inconclusive request",
            words,
        )
    };
    vec![
        after(
            "trap after a header",
            "proxy_get_header_map_value 0 0 3 8 12",
            "the request header key",
        ),
        after(
            "trap after all headers",
            "proxy_get_header_map_pairs 0 8 12",
            "the request header map",
        ),
        after("trap after a property", "proxy_get_property 0 3 8 12", "the property key"),
        after("trap after shared data", "proxy_get_shared_data 0 3 8 12 16", "the shared data key"),
        after(
            "trap after a foreign queue",
            "proxy_resolve_shared_queue 0 0 0 3 8",
            "the shared queue key",
        ),
        after(
            "trap after a foreign function",
            "proxy_call_foreign_function 0 3 0 0 8 12",
            "the foreign function key",
        ),
        after(
            "trap after an outbound call",
            "proxy_grpc_stream 0 3 0 3 0 3 0 0 8",
            "outbound call",
        ),
        Case::new(
            "trap after the body",
            &on(
                "request_body",
                &format!("(drop {}) unreachable", call("proxy_get_buffer_bytes 0 0 9 8 12")),
            ),
            "inconclusive request",
            "body",
        ),
        Case::new(
            "trap on any body",
            &on("request_headers", "(if (i32.eqz (local.get 2)) (then unreachable))"),
            "inconclusive request",
            "second run",
        ),
        Case::new(
            "trap on a short body",
            &on("request_body", "(if (i32.lt_u (local.get 1) (i32.const 20)) (then unreachable))"),
            "inconclusive request",
            "second run",
        ),
        Case::new(
            "trap on a long body",
            &on("request_body", "(if (i32.gt_u (local.get 1) (i32.const 9)) (then unreachable))"),
            "inconclusive request",
            "second run",
        ),
        Case::new(
            "endless recursion",
            &format!("(func $deeper (call $deeper)) {}", on("configure", "(call $deeper)")),
            "inconclusive configure",
            "stack",
        ),
    ]
}
