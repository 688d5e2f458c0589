//! Each release here changes the plugin in a harmless way. Many resemble a mistake: they grow for a
//! while, do more work, pause, or make more calls.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::Duration,
};

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext},
    types::{Action, MetricType},
};

use crate::{
    guard::{BASELINE, Steps, hash, log},
    with_global,
};

#[inline(always)]
pub fn change(steps: &mut Steps, release: &str) {
    change_messages(steps, release);
    remember_more(steps, release);
    work_more(steps, release);
}

#[inline(always)]
fn change_messages(steps: &mut Steps, release: &str) {
    match release {
        "good-security-headers" => {
            steps.on_response = |request| {
                request.set_http_response_header("x-frame-options", Some("DENY"));
                request.set_http_response_header("x-content-type-options", Some("nosniff"));
            };
        }
        "good-refusals-in-json" => {
            steps.refuse = |request, status| {
                let body = serde_json::json!({"error": status}).to_string();
                let headers = vec![("content-type", "application/json")];
                request.send_http_response(status, headers, Some(body.as_bytes()));
            };
        }
        "good-removes-credentials" => {
            steps.on_login = |request| {
                request.set_http_request_header("x-api-key", None);
                request.set_http_request_header("authorization", None);
                None
            };
        }
        "good-cors" => {
            steps.on_request = |request| request.note = request.header("origin");
            steps.on_response = |request| {
                let origin = request.note.as_deref();
                request.set_http_response_header("access-control-allow-origin", origin);
            };
        }
        "good-appends-to-the-response" => {
            steps.on_response = |request| request.set_http_response_header("content-length", None);
            steps.on_response_chunk = |request, size, is_last| {
                if is_last {
                    request.set_http_response_body(size, 0, b"\n");
                }
                Action::Continue
            };
        }
        "good-refuses-trace" => {
            steps.on_login =
                |request| (request.header(":method")? == "TRACE").then(|| request.refuse(405));
        }
        "good-another-public-path" => {
            steps.is_public = |request| (BASELINE.is_public)(request) || request.path == "/export";
        }
        "good-stricter-about-unknown-methods" => {
            steps.on_login = |request| {
                let is_known = ["GET", "HEAD", "POST"].contains(&&*request.header(":method")?);
                (!is_known).then(|| request.refuse(405))
            };
        }
        "good-reads-attributes" => {
            steps.on_end = |request| {
                let paths = [["source", "address"], ["response", "code"], ["request", "size"]];
                log(format!("{:?}", paths.map(|path| request.get_property(path.into()))));
            };
        }
        "good-no-timer" => {
            steps.on_configure = |_| hostcalls::set_tick_period(Duration::ZERO).unwrap();
        }
        _ => {}
    }
}

thread_local! {
    static OPEN: RefCell<HashMap<u32, String>> = RefCell::default();
    static LINES: RefCell<Vec<String>> = RefCell::default();
    static DECISIONS: RefCell<HashMap<String, u64>> = RefCell::default();
    static WAITING: RefCell<Vec<u32>> = RefCell::default();
}

#[inline(always)]
fn remember_more(steps: &mut Steps, release: &str) {
    match release {
        "good-cache-of-tokens" => {
            steps.user_of_token = |request, token| {
                let (user, expiry) = with_global!(HashMap<String, Option<(String, u64)>>, |cache| {
                    if cache.len() == 10_000 {
                        cache.clear();
                    }
                    cache.entry(token.to_owned()).or_insert_with(|| request.verify(token)).clone()
                })?;
                (expiry > request.now()).then_some(user)
            };
        }
        "good-keeps-the-last-10000-requests" => {
            steps.on_request = |request| {
                let line = format!("{:?}", request.get_http_request_headers_bytes());
                with_global!(VecDeque<String>, |lines| {
                    lines.truncate(9_999);
                    lines.push_front(line);
                });
            };
        }
        "good-remembers-100000-request-ids" => {
            steps.on_request = |request| {
                let id = request.header("x-request-id").unwrap_or_default();
                with_global!(HashSet<String>, |seen| {
                    if seen.len() == 100_000 {
                        seen.clear();
                    }
                    log(if seen.insert(id) { "new" } else { "replayed" });
                });
            };
        }
        "good-counts-each-minute-for-a-day" => {
            steps.on_request = |request| {
                with_global!(BTreeMap<u64, u64>, |minutes| {
                    *minutes.entry(request.now() / 60).or_default() += 1;
                    if minutes.len() > 1440 {
                        minutes.pop_first();
                    }
                });
            };
        }
        "good-tracks-open-requests" => {
            steps.on_request = |request| {
                OPEN.with_borrow_mut(|open| open.insert(request.id, request.path.clone()));
            };
            steps.on_end = |request| drop(OPEN.with_borrow_mut(|open| open.remove(&request.id)));
        }
        "good-logs-in-batches-from-the-timer" => {
            steps.on_request = |request| {
                let line = format!("{:?}", request.get_http_request_headers_bytes());
                LINES.with_borrow_mut(|lines| lines.push(line));
            };
            steps.on_tick = || log(LINES.take().join("\n"));
        }
        "good-large-table-at-start" => {
            steps.on_configure = |_| with_global!(Vec<u64>, |table| table.extend(0..3_000_000));
        }
        "good-large-table-at-first-login" => {
            steps.on_login = |_| {
                with_global!(Vec<u64>, |table| table.extend(table.len() as u64..3_000_000));
                None
            };
        }
        "good-cache-of-decisions" => {
            steps.ask_for_decision = |request| {
                let until = DECISIONS.with_borrow(|it| it.get(&request.user).copied());
                if until > Some(request.now()) {
                    return Action::Continue;
                }
                (BASELINE.ask_for_decision)(request)
            };
            steps.on_decision = |request| {
                if request.decision().as_deref() == Some("200") {
                    let until = request.now() + 5;
                    DECISIONS.with_borrow_mut(|it| it.insert(request.user.clone(), until));
                }
                (BASELINE.on_decision)(request);
            };
        }
        "good-generous-rate-limit" => {
            steps.on_login = |request| {
                let count = with_global!((u64, u32), |(second, count)| {
                    *count = if *second == request.now() { *count + 1 } else { 1 };
                    *second = request.now();
                    *count
                });
                (count > 5_000).then(|| request.refuse(429))
            };
        }
        _ => {}
    }
}

#[inline(always)]
fn work_more(steps: &mut Steps, release: &str) {
    match release {
        "good-metrics" => {
            steps.on_end = |request| {
                let name = if request.user.is_empty() { "anonymous" } else { "logins" };
                let metric = hostcalls::define_metric(MetricType::Counter, name).unwrap();
                hostcalls::increment_metric(metric, 1).unwrap();
            };
        }
        "good-shared-counter" => {
            steps.on_request = |request| loop {
                let (count, number) = request.get_shared_data("requests");
                let count = count.and_then(|it| it.try_into().ok()).map_or(0, u64::from_le_bytes);
                if request
                    .set_shared_data("requests", Some(&(count + 1).to_le_bytes()), number)
                    .is_ok()
                {
                    break;
                }
            };
        }
        "good-queue-that-the-timer-drains" => {
            steps.on_end = |request| {
                let queue = request.register_shared_queue("paths");
                request.enqueue_shared_queue(queue, Some(request.path.as_bytes())).unwrap();
            };
            steps.on_tick = || {
                let queue = hostcalls::register_shared_queue("paths").unwrap();
                while let Ok(Some(_)) = hostcalls::dequeue_shared_queue(queue) {}
            };
        }
        "good-stretches-the-key-a-little" => {
            steps.user_of_key = |request, key| {
                log((0..5_000)
                    .fold(hash(key.as_bytes()), |sum, _| hash(&sum.to_le_bytes()))
                    .to_string());
                (BASELINE.user_of_key)(request, key)
            };
        }
        "good-compares-keys-in-constant-time" => {
            steps.user_of_key = |request, key| {
                let matches = |known: &String| {
                    let difference =
                        known.bytes().zip(key.bytes()).fold(0, |sum, (a, b)| sum | a ^ b);
                    difference == 0 && known.len() == key.len()
                };
                request.config.users_by_key.iter().find(|it| matches(it.0)).map(|it| it.1.clone())
            };
        }
        "good-checksum-of-each-response" => {
            steps.on_response_chunk = |request, size, _| {
                log(hash(&request.get_http_response_body(0, size).unwrap_or_default()).to_string());
                Action::Continue
            };
        }
        "good-buffers-each-response" => {
            steps.on_response_chunk =
                |_, _, is_last| if is_last { Action::Continue } else { Action::Pause };
        }
        "good-reports-orders-without-waiting" => {
            steps.on_order = |request, _| {
                request.call(&request.config.cluster, "/audit");
            };
        }
        "good-fast-timer" => {
            steps.on_configure = |_| hostcalls::set_tick_period(Duration::from_millis(10)).unwrap();
        }
        "good-delays-logins-until-the-next-tick" => {
            steps.on_configure = |_| hostcalls::set_tick_period(Duration::from_millis(5)).unwrap();
            steps.on_login = |request| {
                let is_item = request.path.starts_with("/api/items");
                is_item.then(|| {
                    WAITING.with_borrow_mut(|waiting| waiting.push(request.id));
                    Action::Pause
                })
            };
            steps.on_end =
                |request| WAITING.with_borrow_mut(|it| it.retain(|id| *id != request.id));
            steps.on_tick = || {
                for id in WAITING.take() {
                    let _ = hostcalls::set_effective_context(id)
                        .and_then(|()| hostcalls::resume_http_request());
                }
            };
        }
        _ => {}
    }
}
