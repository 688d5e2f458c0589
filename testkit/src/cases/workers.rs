//! Plugins whose VMs affect each other through shared data. Each answers every request with 403.

use super::{Case, PASS, Setup, on};

/// A configuration under which the plugins of [`races`] wait until both of Envoy's workers can swap
/// at the same time. A trial runs its VMs one after the other, so it must get no configuration.
pub const WAIT_FOR_BOTH_WORKERS: &str = "meet";

/// Plugins that Envoy accepts, and that then fail in every worker or in none.
pub fn later_vms() -> Vec<Case> {
    let once = |action: &str| format!("(if (call $read {DATA}) (then {action})) {WRITE_DATA}");
    let property = "(drop (call $proxy_get_property (i32.const 0) (i32.const 1) (i32.const 32) (i32.const 36)))";
    let third = "(if (i32.gt_u (call $count) (i32.const 2)) (then unreachable))";
    vec![
        case("trap in the second VM", "configure", &once("unreachable"), "fail configure"),
        case("refusal in the second VM", "configure", &once(REFUSE), "fail configure"),
        case("trap at the second start", "vm_start", &once("unreachable"), "fail start"),
        case(
            "trap in the second VM, after a property",
            "configure",
            &format!("{property} {}", once("unreachable")),
            "fail configure",
        ),
        case("trap in the third VM", "configure", third, "fail configure"),
        case(
            "data that only the first VM writes",
            "configure",
            &once("(return (i32.const 1))"),
            PASS,
        ),
        case("count of VMs", "configure", "(drop (call $count))", PASS),
    ]
}

/// Plugins that lose a compare-and-swap in one of two workers.
pub fn races() -> Vec<Case> {
    // Envoy has set up two VMs before those of its workers.
    let read_and_wait = format!(
        "(drop (call $read {DATA})) (global.set $seen (global.get $cas))
         (if (i32.and (i32.gt_u (call $count) (i32.const 2)) (i32.ne (local.get 1) (i32.const 0)))
           (then (loop $wait (br_if $wait (i32.lt_u (call $read {COUNTER}) (i32.const 4))))))"
    );
    let on_loss = |action: &str| {
        format!(
            "{read_and_wait} (if (call $swap {DATA} (i32.const 1) (global.get $seen)) (then {action}))"
        )
    };
    let must_swap = |key, value| {
        format!(
            "(drop (call $read {key}))
             (if (call $swap {key} (i32.const {value}) (global.get $cas)) (then unreachable))"
        )
    };
    let retry = format!(
        "(loop $again (drop (call $read {DATA}))
           (br_if $again (call $swap {DATA} (i32.const 1) (global.get $cas))))"
    );
    let under_lock = format!(
        "{read_and_wait}
         (loop $again (br_if $again (call $read {LOCK}))
           (br_if $again (call $swap {LOCK} (i32.const 1) (global.get $cas))))
         {} {}",
        must_swap(DATA, 1),
        must_swap(LOCK, 0)
    );
    let lost = |name, action| Case {
        words: "lost a compare-and-swap on the shared data d".into(),
        ..case(name, "configure", &on_loss(action), "fail configure")
    };
    vec![
        lost("trap after a lost swap", "unreachable"),
        lost("refusal after a lost swap", REFUSE),
        case("retry after a lost swap", "configure", &on_loss(&retry), PASS),
        case("lost swap that is ignored", "configure", &on_loss(""), PASS),
        case("swaps under a lock", "configure", &under_lock, PASS),
    ]
}

fn case(name: &str, callback: &str, body: &str, expected: &'static str) -> Case {
    let deny = "(drop (call $proxy_send_local_response (i32.const 403) (i32.const 0) (i32.const 0)
        (i32.const 0) (i32.const 0) (i32.const 0) (i32.const 0) (i32.const -1))) (return (i32.const 1))";
    let parts = [HELPERS, &on(callback, body), &on("request_headers", deny)].concat();
    let words = if expected == PASS { "403" } else { "requests would bypass it" };
    Case::new(name, &parts, expected, words).with(Setup { more_workers: 1, ..Setup::default() })
}

/// Keys and values are one byte. `$read` gives 0 for a missing key, and `$count` numbers the VMs.
const HELPERS: &str = r#"
  (data (i32.const 0) "dcl")
  (global $cas (mut i32) (i32.const 0))
  (global $seen (mut i32) (i32.const 0))
  (func $read (param $key i32) (result i32)
    (i32.store8 (i32.const 4096) (i32.const 0))
    (i32.store (i32.const 16) (i32.const 0))
    (drop (call $proxy_get_shared_data (local.get $key) (i32.const 1) (i32.const 8) (i32.const 12) (i32.const 16)))
    (global.set $cas (i32.load (i32.const 16)))
    (i32.load8_u (i32.const 4096)))
  (func $swap (param $key i32) (param $value i32) (param $cas i32) (result i32)
    (i32.store8 (i32.const 20) (local.get $value))
    (call $proxy_set_shared_data (local.get $key) (i32.const 1) (i32.const 20) (i32.const 1) (local.get $cas)))
  (func $count (result i32) (local $number i32)
    (loop $again
      (local.set $number (i32.add (call $read (i32.const 1)) (i32.const 1)))
      (br_if $again (call $swap (i32.const 1) (local.get $number) (global.get $cas))))
    (local.get $number))"#;
const DATA: &str = "(i32.const 0)";
const COUNTER: &str = "(i32.const 1)";
const LOCK: &str = "(i32.const 2)";
const WRITE_DATA: &str = "(drop (call $swap (i32.const 0) (i32.const 1) (i32.const 0)))";
const REFUSE: &str = "(return (i32.const 0))";
