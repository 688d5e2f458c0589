//! Each release here makes one mistake. The first word of its name says what comes of it.

use std::{collections::HashMap, net::Ipv4Addr};

use proxy_wasm::{
    traits::{Context, HttpContext},
    types::Action,
};

use crate::{
    REQUESTS,
    guard::{BASELINE, Steps, hash, log},
    with_global,
};

#[inline(always)]
pub fn change(steps: &mut Steps, release: &str) {
    crash(steps, release);
    hang(steps, release);
    waste(steps, release);
    answer_wrongly(steps, release);
}

// These are inlined so that a module has the code and the imports of its own release only.
#[inline(always)]
fn crash(steps: &mut Steps, release: &str) {
    match release {
        "crash-on-a-new-required-setting" => {
            steps.on_configure = |json| log(json["realm"].as_str().unwrap());
        }
        "crash-without-a-user-agent" => {
            steps.on_request = |request| log(request.header("user-agent").unwrap());
        }
        "crash-on-a-header-that-is-not-utf8" => {
            steps.on_request = |request| {
                let name = request.get_http_request_header_bytes("x-name").unwrap_or_default();
                log(String::from_utf8(name).unwrap());
            };
        }
        "crash-on-an-ipv6-client" => {
            steps.on_request = |request| {
                if let Some(addresses) = request.header("x-forwarded-for") {
                    let first: Ipv4Addr = addresses.split(',').next().unwrap().parse().unwrap();
                    log(first.is_private().to_string());
                }
            };
        }
        "crash-by-editing-a-forwarded-request" => {
            steps.on_response = |request| request.set_http_request_header("x-done", Some("yes"));
        }
        "crash-on-a-token-without-dots" => {
            steps.user_of_token = |request, token| {
                log(token.split('.').collect::<Vec<_>>()[1]);
                (BASELINE.user_of_token)(request, token)
            };
        }
        "crash-by-cutting-text-inside-a-character" => {
            steps.on_order = |_, order| {
                let note = order["note"].as_str().unwrap_or_default();
                log(&note[..note.len().min(4)]);
            };
        }
        "crash-on-a-mistyped-cluster" => {
            steps.ask_for_decision = |request| {
                request.awaited_call = Some(request.call("upstraem", "/decide").unwrap());
                Action::Pause
            };
        }
        "crash-when-a-call-is-reset" => {
            steps.on_decision = |request| {
                log(request.decision().unwrap());
                (BASELINE.on_decision)(request);
            };
        }
        "crash-by-a-second-borrow-in-the-timer" => {
            steps.on_tick = || {
                REQUESTS.with_borrow(|count| {
                    if *count > 20 {
                        REQUESTS.set(0);
                    }
                });
            };
        }
        "crash-when-a-table-of-users-is-full" => {
            steps.on_login = |request| {
                with_global!((HashMap<String, usize>, [u64; 32]), |(slots, logins)| {
                    let next = slots.len();
                    logins[*slots.entry(request.user.clone()).or_insert(next)] += 1;
                });
                None
            };
        }
        _ => {}
    }
}

#[inline(always)]
fn hang(steps: &mut Steps, release: &str) {
    match release {
        "hang-by-not-resuming" => {
            steps.on_decision = |request| {
                if request.decision().as_deref() != Some("200") {
                    request.refuse(403);
                }
            };
        }
        "hang-when-a-call-fails" => {
            steps.on_decision = |request| match request.decision().as_deref() {
                Some("200") => request.resume_http_request(),
                Some("403") => drop(request.refuse(403)),
                other => log(format!("the decider answered {other:?}")),
            };
        }
        "hang-by-awaiting-the-body-on-the-headers" => {
            steps.on_login = |request| {
                request.is_order = request.path == request.config.orders;
                request.is_order.then_some(Action::Pause)
            };
        }
        "hang-on-an-expired-token" => {
            steps.user_of_token = |request, token| Some(request.verify(token)?.0);
            steps.on_login = |request| {
                let (_, expiry) = request.verify(&request.token()?)?;
                (expiry <= request.now()).then_some(Action::Pause)
            };
        }
        "hang-in-a-loop-that-decodes-the-query" => {
            steps.on_request = |request| {
                let mut rest = request.path.as_str();
                while let Some(position) = rest.find('+') {
                    rest = std::hint::black_box(&rest[position..]);
                }
            };
        }
        "hang-by-retrying-a-swap-with-a-stale-number" => {
            steps.on_login = |request| {
                let (_, number) = request.get_shared_data("last user");
                while request.set_shared_data("last user", Some(b"none"), number).is_err() {}
                let user = Some(request.user.as_bytes());
                while request.set_shared_data("last user", user, number).is_err() {}
                None
            };
        }
        _ => {}
    }
}

#[inline(always)]
fn waste(steps: &mut Steps, release: &str) {
    match release {
        "leak-a-small-entry-for-each-request" => {
            steps.on_request = |request| {
                let entry = (request.now(), request.path.clone());
                with_global!(HashMap<u32, (u64, String)>, |open| open.insert(request.id, entry));
            };
        }
        "leak-each-order" => {
            steps.on_order = |_, order| {
                with_global!(Vec<serde_json::Value>, |orders| orders.push(order.clone()));
            };
        }
        "leak-shared-data-by-request-id" => {
            steps.on_request = |request| {
                let id = request.header("x-request-id").unwrap_or_default();
                let headers = format!("{:?}", request.get_http_request_headers_bytes());
                let _ = request.set_shared_data(&id, Some(headers.as_bytes()), None);
            };
        }
        "leak-the-configuration-at-each-login" => {
            steps.on_login = |request| {
                log(&Box::leak(Box::new((*request.config).clone())).admin);
                None
            };
        }
        "leak-an-audit-line-for-each-valid-token" => {
            steps.user_of_token = |request, token| {
                let user = (BASELINE.user_of_token)(request, token)?;
                let line = format!("{user} {:?}", request.get_http_request_headers_bytes());
                with_global!(Vec<String>, |lines| lines.push(line));
                Some(user)
            };
        }
        "slow-by-stretching-the-key-each-time" => {
            steps.user_of_key = |request, key| {
                let user = (BASELINE.user_of_key)(request, key)?;
                let rounds = 0..10_000_000;
                log(rounds
                    .fold(hash(key.as_bytes()), |sum, _| hash(&sum.to_le_bytes()))
                    .to_string());
                Some(user)
            };
        }
        _ => {}
    }
}

#[inline(always)]
fn answer_wrongly(steps: &mut Steps, release: &str) {
    match release {
        "wrong-by-finding-a-public-path-anywhere" => {
            steps.is_public =
                |request| request.config.public.iter().any(|it| request.path.contains(it));
        }
        "wrong-by-taking-expired-tokens" => {
            steps.user_of_token = |request, token| Some(request.verify(token)?.0);
        }
        "wrong-by-allowing-when-the-decider-fails" => {
            steps.on_decision = |request| match request.decision().as_deref() {
                Some("403") => drop(request.refuse(403)),
                _ => request.resume_http_request(),
            };
        }
        "wrong-by-keeping-the-clients-user-header" => steps.remove_user_header = |_| {},
        "wrong-by-lowering-the-case-of-keys" => {
            steps.user_of_key = |request, key| (BASELINE.user_of_key)(request, &key.to_lowercase());
        }
        "wrong-by-judging-the-first-chunk" => {
            steps.on_order_chunk = |request, size, _| request.check_order(size);
        }
        "wrong-by-comparing-seconds-with-milliseconds" => {
            steps.user_of_token = |request, token| {
                let (user, expiry) = request.verify(token)?;
                (expiry > request.now() * 1000).then_some(user)
            };
        }
        _ => {}
    }
}
