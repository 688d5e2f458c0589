//! Tests the comparison of two versions, with a module for each kind of regression and for each
//! harmless change that resembles one.

use larder_testkit::cases::on;

use super::parts::*;
use crate::types::find_regression;

#[track_caller]
fn assert_held(running: &str, candidates: &[(String, &str)]) {
    let running = trial(running);
    for (candidate, words) in candidates {
        let candidate = trial(candidate);
        let found = find_regression(&running, &candidate, true).map(|it| it.to_string());
        assert!(found.as_ref().is_some_and(|it| it.contains(words)), "{words}: {found:?}");
        assert_eq!(find_regression(&candidate, &candidate, true), None, "{words}");
    }
}

/// None of these is a regression against any other.
#[track_caller]
fn assert_alike(versions: &[String]) {
    let reports: Vec<_> = versions.iter().map(|parts| trial(parts)).collect();
    for (old, running) in reports.iter().enumerate() {
        assert!(running.behaviour.exchanges.iter().all(|it| it.runs > 1), "{old}: {running:?}");
        for (new, candidate) in reports.iter().enumerate() {
            assert_eq!(find_regression(running, candidate, true), None, "from {old} to {new}");
        }
    }
}

#[test]
fn a_new_trap_is_a_regression() {
    let third_tick = format!("{COUNT} {}", when(&count_is("eq", 3), "unreachable"));
    let large = "(i32.gt_u (local.get 1) (i32.const 9999))";
    assert_held(
        &request(""),
        &[
            (
                request(&when(&has_cookie(), "unreachable")),
                "on a GET with cookies, this release trapped in proxy_on_request_headers, where \
                 the version before it forwarded it",
            ),
            (on("response_trailers", "unreachable"), "a POST with trailers"),
            (on("request_body", &when(large, "unreachable")), "a large body"),
            (timer(1000) + &on("tick", &third_tick), "the ticks of its timer"),
            (asks(&(when("(i32.eqz (local.get 2))", "unreachable") + &resume())), "are reset"),
            (request(&when(&count_is("eq", 300), "unreachable")), "after 31"),
            (
                "(func $deeper (call $deeper))".to_owned()
                    + &request(&when(&has_cookie(), "(call $deeper)")),
                "trapped",
            ),
        ],
    );
}

#[test]
fn a_first_version_passes_with_a_warning_and_may_keep_its_fault() {
    let faulty = trial(&on("request_trailers", "unreachable"));
    assert_eq!(
        faulty.exchanges().unwrap().to_string(),
        "24 of 24 tried, and on a POST with trailers it trapped in proxy_on_request_trailers"
    );
    let next = trial(&(on("request_trailers", "unreachable") + &request(&work(9))));
    assert_eq!(find_regression(&faulty, &next, true), None);
    assert_eq!(find_regression(&faulty, &trial(""), true), None);
    let rarely = |number| trial(&request(&when(&count_is("eq", number), "unreachable")));
    assert_eq!(find_regression(&rarely(200), &rarely(100), true), None);
}

#[test]
fn a_new_hang_or_spin_is_a_regression() {
    let forever = |body: &str| request(&when(&has_cookie(), &format!("(loop $l {body} (br $l))")));
    assert_held(
        &request(""),
        &[
            (
                request(&when(&has_cookie(), PAUSE)),
                "paused in proxy_on_request_headers with nothing",
            ),
            (timer(1) + &request(&when(&has_cookie(), PAUSE)), "with nothing to wake it"),
            (asks(&when("(local.get 2)", &resume())), "are reset, this release paused"),
            (forever(""), "spun in proxy_on_request_headers"),
            (forever(&run("proxy_get_current_time_nanoseconds 8")), "spun"),
        ],
    );
}

#[test]
fn a_pause_that_ends_or_that_the_trial_cannot_end_is_none() {
    let wake =
        "(drop (call $proxy_set_effective_context (global.get $stream)))".to_owned() + &resume();
    assert_alike(&[
        request(""),
        asks(&resume()),
        timer(60_000) + &request(PAUSE) + &on("tick", &wake),
        request(&(run("proxy_grpc_stream 100 3 100 3 100 3 0 0 8") + GROW + PAUSE)),
    ]);
}

#[test]
fn a_leak_is_a_regression() {
    let new_key = "(i32.store (i32.const 16) (global.get $n))".to_owned()
        + &run("proxy_set_shared_data 16 4 0 60000 0");
    let by_request_id = run("proxy_get_header_map_value 0 180 12 8 12")
        + &run("proxy_set_shared_data 4096 36 0 60000 0");
    let leaks = "this release leaks about";
    assert_held(
        &request(""),
        &[
            (request(GROW), leaks),
            (request(&when(&every(8), GROW)), leaks),
            (request("(drop (memory.grow (i32.const 40)))"), leaks),
            (request("(drop (memory.grow (i32.const 160)))"), leaks),
            (
                request(&when(&has_cookie(), "(drop (memory.grow (i32.const 9)))")),
                "most of all on a GET with cookies",
            ),
            (request(&new_key), leaks),
            (request(&by_request_id), leaks),
        ],
    );
}

#[test]
fn memory_that_stops_growing_is_no_leak() {
    assert_alike(&[
        request(""),
        // A cache of 30 MiB, a table of 100 MiB that is built late, and a heap that doubles.
        request(&when(&count_is("lt_u", 480), GROW)),
        request(&when(&count_is("eq", 90), "(drop (memory.grow (i32.const 1600)))")),
        on("configure", "(drop (memory.grow (i32.const 1200)))")
            + &request(&when(&count_is("lt_u", 300), "(drop (memory.grow (i32.const 4)))")),
    ]);
    assert_alike(&[request(GROW), request(&GROW.repeat(2))]);
}

#[test]
fn a_far_higher_cost_is_a_regression() {
    assert_held(
        &request(&work(1000)),
        &[
            (request(&work(1_000_000)), "million instructions, where the version before it took"),
            (request(&work(30_000_000)), "on a plain GET, this release took"),
            (on("response_trailers", &work(1_000_000)), "a POST with trailers"),
        ],
    );
}

#[test]
fn added_headers_changed_bodies_and_modest_or_rare_work_are_none() {
    assert_alike(&[
        request(""),
        request(&run("proxy_add_header_map_value 0 120 3 100 3")),
        on("response_body", &run("proxy_set_buffer_bytes 1 0 0 100 9")),
        request(&work(50_000)),
        request(&when(&count_is("eq", 1), &work(100_000_000))),
        request(&when(&every(7), &work(2_000_000))),
    ]);
    let longer_body = trial(&on("response_body", &run("proxy_set_buffer_bytes 1 0 0 100 9")));
    assert!(longer_body.exchanges().unwrap().problem.unwrap().ends_with("not its content-length"));
    assert_alike(&[request(&work(500_000)), request(&work(2_000_000))]);
}

#[test]
fn answers_that_flip_wholesale_are_a_regression_only_if_they_are_compared() {
    let (checks, refuses) = (request(&when(&lacks_token(), &refuse(401))), request(&refuse(403)));
    assert_held(
        &request(""),
        &[
            (
                refuses.clone(),
                "refused it with 403, where the version before it forwarded it, and 21 more",
            ),
            (request(&run("proxy_close_stream 0")), "this release refused it, where"),
            (on("response_headers", &refuse(500)), "refused it with 500"),
        ],
    );
    let inverted = request(&when(&format!("(i32.eqz {})", lacks_token()), &refuse(401)));
    assert_held(
        &checks,
        &[
            (
                request(""),
                "this release forwarded it, where the version before it refused it with 401",
            ),
            (refuses.clone(), "on a GET with a bearer token, this release refused it with 403"),
            (inverted, "flipped alike"),
        ],
    );
    assert_eq!(find_regression(&trial(&checks), &trial(&refuses), false), None);
}

#[test]
fn limits_chance_and_single_rules_flip_nothing() {
    let limit = |number| request(&when(&count_is("gt_u", number), &refuse(429)));
    let chance = |source: &str, below: u8| {
        let is_unlucky = format!("(i32.lt_u (i32.load8_u (i32.const 9)) (i32.const {below}))");
        request(&(run(source) + &when(&is_unlucky, &refuse(403))))
    };
    let versions = [
        request(""),
        limit(1),
        limit(10),
        limit(100),
        request(&when(&every(2), &refuse(403))),
        chance("random_get 9 1", 128),
        chance("random_get 8 2", 240),
        chance("proxy_get_current_time_nanoseconds 8", 128),
        request(&when(&has_cookie(), &refuse(403))),
    ];
    assert_alike(&versions);
    assert!(versions[5..8].iter().all(|parts| trial(parts).behaviour == trial(parts).behaviour));
    assert_alike(&[request(&refuse(401)), request(&refuse(403))]);
}

#[test]
fn network_filters_are_compared_too() {
    let passes = on("downstream_data", "");
    let large = "(i32.gt_u (local.get 1) (i32.const 9999))";
    let small = "(i32.lt_u (local.get 1) (i32.const 6))";
    assert_held(
        &passes,
        &[
            (
                on("upstream_data", &when(large, "unreachable")),
                "a large download, this release trapped",
            ),
            (on("new_connection", PAUSE), "paused in proxy_on_new_connection"),
            (on("new_connection", &run("proxy_close_stream 2")), "refused it"),
            (on("downstream_data", PAUSE), "refused it"),
            (on("new_connection", GROW), "leaks"),
        ],
    );
    assert_alike(&[passes, on("downstream_data", &when(small, PAUSE))]);
}
