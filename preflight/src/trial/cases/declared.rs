//! Runs a plugin's declared tests, as requests that reach one fresh worker in their order.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, SystemTime},
};

use serde_json::Value;

use super::{
    case::{Case, Traffic},
    expectations::{compare, mismatch, quoted},
};
use crate::{
    trial::{
        abort::{Abort, Fault},
        message::{Message, Pairs},
        simulator::Simulator,
        state::OutboundCall,
        traffic::{Answer, Exchange, sample::request_id},
        vm::Vm,
    },
    types::{
        Kind, Mismatch, TestResult,
        plugin_tests::{Call, CallFailure, Chunks, Headers, Property, Test},
        printable,
    },
};

#[derive(Default)]
pub(crate) struct TestRun {
    pub(crate) results: Vec<TestResult>,
    /// Where the plugin stopped, if the first failure was a trap.
    pub(crate) backtrace: Vec<String>,
    pub(crate) hit_limit: bool,
}

pub(crate) fn run(simulator: &Simulator<'_>, kind: Kind) -> TestRun {
    let (mut run, mut worker) = (TestRun::default(), None);
    let mut obstacle = (kind != Kind::Http)
        .then(|| format!("no run, since tests send HTTP requests and this is a {kind} plugin"));
    for (index, test) in simulator.request.plugin.tests.iter().enumerate() {
        let failures = run.results.iter().filter(|result| !result.mismatches.is_empty()).count();
        let mut result =
            TestResult { name: test.name.clone(), mismatches: Vec::new(), logs: Vec::new() };
        if let Some(obstacle) = &obstacle {
            result.mismatches.push(mismatch("test", "a run", obstacle));
            run.results.push(result);
            continue;
        }
        let is_fresh = worker.is_none();
        // Tokens expire in a test as they do in Envoy, so the date is the real one.
        let vm = worker.get_or_insert_with(|| simulator.repeatable_vm(SystemTime::now()));
        let outcome = run_test(simulator, vm, is_fresh, test, index);
        let logs = vm.state().host.log.take_logs();
        result.mismatches = outcome.unwrap_or_else(|abort| {
            // Like Envoy under `FAIL_RELOAD`, go on with a new VM.
            worker = None;
            run.hit_limit |= abort.fault() == Fault::Limit;
            if run.hit_limit || abort.is_out_of_fuel() {
                obstacle = Some("no run, since an earlier test did not finish".into());
            }
            if failures == 0 {
                run.backtrace = abort.backtrace();
            }
            vec![mismatch("plugin", "no crash", &abort.describe(simulator.request))]
        });
        result.mismatches.truncate(MAX_MISMATCHES);
        if !result.mismatches.is_empty() && failures < MAX_LOGS {
            result.logs = logs;
        }
        run.results.push(result);
    }
    run
}

fn run_test(
    simulator: &Simulator<'_>,
    vm: &mut Vm,
    is_fresh: bool,
    test: &Test,
    index: usize,
) -> Result<Vec<Mismatch>, Abort> {
    let mut script = Script { answers: &test.calls, used: 0, mismatches: Vec::new() };
    let answerer = &mut |call: &OutboundCall| script.answer(call);
    vm.state().host.properties.clear();
    add_properties(&mut vm.state().host.properties, "", &test.properties);
    if is_fresh {
        simulator.set_up_worker(vm)?;
        vm.state().host.log.clear_logs();
    }
    vm.limit_fuel(MAX_FUEL);
    vm.catch_up(answerer)?;
    // Many plugins fetch their keys or rules on the first tick of a short timer.
    if is_fresh && vm.state().tick.is_some_and(|period| period <= WARM_UP) {
        vm.tick()?;
        vm.catch_up(answerer)?;
    }
    let exchange = exchange(test, index);
    let transcript = vm.send_exchange(&exchange, Some(answerer))?;
    vm.catch_up(answerer)?;
    let (of_calls, unused) = script.finish();
    Ok([of_calls, compare(&test.expect, &exchange, &transcript), unused].concat())
}

/// Hands out a test's answers to the plugin's outbound calls.
struct Script<'a> {
    answers: &'a [Call],
    used: usize,
    mismatches: Vec<Mismatch>,
}

impl Script<'_> {
    fn answer(&mut self, call: &OutboundCall) -> Answer {
        let next = self.answers.get(self.used);
        let fits = |next: &Call| {
            next.cluster.as_ref().is_none_or(|cluster| cluster.0.trim().as_bytes() == call.cluster)
        };
        let is_expected = next.is_some_and(fits);
        // A test need not know of calls that the plugin makes at its start or from its timer. Nor need
        // it list a further call that the request does not wait for, such as one to an audit log.
        if !is_expected && !call.is_for_stream || next.is_none() && !call.is_awaited {
            return Err(CallFailure::Unreachable);
        }
        self.used += 1;
        if !is_expected {
            let expected = next.map_or_else(|| "no call, as `calls` has no answer".into(), wanted);
            let actual = format!("a call to {}", quoted(&call.cluster));
            self.mismatches.push(mismatch(&format!("call {}", self.used), &expected, &actual));
        }
        next.filter(|_| is_expected).map_or(Err(CallFailure::Unreachable), answer)
    }

    /// The calls that were not expected, and the first expected one that was not made.
    fn finish(self) -> (Vec<Mismatch>, Vec<Mismatch>) {
        let what = format!("call {}", self.used + 1);
        let unused = self.answers.get(self.used).map(|it| mismatch(&what, &wanted(it), "no call"));
        (self.mismatches, unused.into_iter().collect())
    }
}

/// The test's exchange, without its expectations.
pub(super) fn case(test: &Test) -> Case {
    let name = format!("the request of the test \"{}\"", printable(&test.name, 200));
    let mut case = Case::new(&name, Traffic::Http(exchange(test, 0)));
    case.answers = test.calls.iter().map(answer).collect();
    add_properties(&mut case.properties, "", &test.properties);
    case
}

fn answer(Call { error, status, headers, body, trailers, .. }: &Call) -> Answer {
    error.map_or_else(|| Ok(response(*status, headers, body, trailers)), Err)
}

fn wanted(call: &Call) -> String {
    match &call.cluster {
        Some(cluster) => format!("a call to {}", quoted(cluster.0.as_bytes())),
        None => "a call".into(),
    }
}

fn exchange(Test { request, upstream, .. }: &Test, index: usize) -> Exchange {
    let method = request.method.as_deref().unwrap_or("GET").trim().to_ascii_uppercase();
    let head = Message::new(&[
        (":authority", "example.com"),
        (":path", request.path.as_deref().unwrap_or("/").trim()),
        (":method", &method),
        (":scheme", "http"),
        ("x-forwarded-proto", "http"),
        ("x-request-id", &request_id(index as u64)),
    ]);
    let mut response =
        response(upstream.status, &upstream.headers, &upstream.body, &upstream.trailers);
    if method == "HEAD" {
        (response.chunks, response.trailers) = Default::default();
    }
    let request = message(head, &request.headers, &request.body, &request.trailers);
    Exchange { request, response: Some(response), is_http1: true }
}

fn response(status: Option<u32>, headers: &Headers, body: &Chunks, trailers: &Headers) -> Message {
    let mut head =
        Message::response(status.unwrap_or(200)).with("x-envoy-upstream-service-time", "0");
    if body.0.is_empty() && trailers.0.is_empty() && !matches!(status, Some(204 | 304)) {
        head = head.with("content-length", "0");
    }
    message(head, headers, body, trailers)
}

/// A body in one piece has a `content-length`. One in chunks, or with trailers, has none.
fn message(mut head: Message, headers: &Headers, body: &Chunks, trailers: &Headers) -> Message {
    if let ([body], true) = (&body.0[..], trailers.0.is_empty()) {
        head = head.with("content-length", body.0.len().to_string());
    }
    for (name, value) in &headers.0 {
        head = head.with(&name.0, value.0.trim());
    }
    let trailers = trailers.0.iter().map(|(name, value)| (name.0.as_str(), value.0.trim()));
    Message {
        headers: head.headers,
        chunks: body.0.iter().map(|chunk| chunk.0.clone().into()).collect(),
        trailers: trailers.map(|(name, value)| (name.into(), value.into())).collect::<Pairs>(),
    }
}

/// Encodes each value as Envoy does, under its path with dots.
fn add_properties(
    all: &mut HashMap<String, Option<Vec<u8>>>,
    prefix: &str,
    properties: &BTreeMap<String, Property>,
) {
    for (name, property) in properties {
        let path = format!("{prefix}{}", name.trim());
        let value = match property {
            Property::Nested(inner) => {
                add_properties(all, &format!("{path}."), inner);
                continue;
            }
            Property::Absent => None,
            Property::Text(text) => Some(text.clone().into()),
            Property::Typed(Value::Bool(value)) => Some(vec![u8::from(*value)]),
            Property::Typed(number) => (number.as_i64().map(i64::to_le_bytes))
                .or(number.as_u64().map(u64::to_le_bytes))
                .or(number.as_f64().map(f64::to_le_bytes))
                .map(Vec::from),
        };
        all.insert(path, value);
    }
}

/// A few seconds of work, which is enough to check a password against a slow hash.
const MAX_FUEL: u64 = 5_000_000_000;
const WARM_UP: Duration = Duration::from_secs(1);
/// These two bound the size of a report.
const MAX_MISMATCHES: usize = 10;
const MAX_LOGS: usize = 20;
