//! Reads Envoy's access log. An entry also has the request's path and addresses, which are skipped
//! without being decoded.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use larder_plugins::{Counts, Observation, VersionTag};
use prost::{DecodeError, Message};
use prost_types::{Struct, value::Kind};
use tokio::time::Instant;
use tonic::{Status, Streaming};

use super::{Findings, Reports};
use crate::{
    filter::composite::{Action, RANDOM_KEY},
    proto::{fields, messages::Any},
    setup::{ACTIONS_KEY, CRASH_DETAILS, REPLY_OWNER_KEY, STUCK_AFTER},
    xds::grpc::undecodable,
};

impl Reports {
    /// Each of Envoy's workers has a stream of its own.
    pub(crate) async fn read_access_log(
        self: Arc<Self>,
        mut messages: Streaming<Bytes>,
    ) -> Result<(), Status> {
        while let Some(message) = messages.message().await? {
            let is_declared = |name: &str| self.plugins.is_declared(name);
            read(&message, &is_declared, &mut self.findings.lock()).map_err(undecodable)?;
            self.has_findings.notify_one();
            // A flood of entries must not keep the thread from other work.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

fn read(
    message: &[u8],
    is_declared: &dyn Fn(&str) -> bool,
    findings: &mut Findings,
) -> Result<(), DecodeError> {
    const HTTP_LOGS: u32 = 2;
    let now = Instant::now();
    for entry in fields::iter(fields::last(message, HTTP_LOGS)?) {
        let entry = entry?.contents;
        if entry.len() > MAX_ENTRY_SIZE {
            continue;
        }
        let Entry { common, response } = Entry::decode(entry)?;
        let (common, response) = (common.unwrap_or_default(), response.unwrap_or_default());
        let state =
            |key| common.filter_state.get(key).map(|any| any.value.clone()).unwrap_or_default();
        let owner = String::decode(state(REPLY_OWNER_KEY))?;
        let actions = Struct::decode(state(ACTIONS_KEY))?.fields;
        let mut actions = actions.iter().filter_map(|(plugin, name)| match &name.kind {
            Some(Kind::StringValue(name)) if is_declared(plugin) => {
                Some((plugin, Action::parse(name)?))
            }
            _ => None,
        });
        // Such an entry is sent whether or not it is sampled, so it is no part of a sample.
        if response.details == CRASH_DETAILS.as_bytes() {
            let tag = actions.find_map(|(plugin, action)| match action {
                Action::Ran(tag) if *plugin == owner => Some(tag),
                _ => None,
            });
            if is_declared(&owner) {
                findings.add_failure(&owner, tag, common.began(now), now);
            }
            continue;
        }
        if common.was_stuck(&response) {
            findings.stuck.add(common.began(now));
        }
        for (plugin, action) in actions {
            match action {
                Action::Skipped(tag) => findings.add_once(plugin, Observation::Skipped(tag), now),
                Action::Ran(VersionTag { percent: 100.., .. }) => {}
                Action::Ran(tag) if common.filter_state.contains_key(RANDOM_KEY) => {
                    let counts =
                        count(response.status.unwrap_or(0), *plugin == owner, common.own_time());
                    findings.add_sample(plugin, tag, counts, now);
                }
                // A malformed request gets no random value either, since it meets no filter.
                Action::Ran(_) if common.sent_upstream.is_some() => {
                    findings.add_once(plugin, Observation::Unsplit, now);
                }
                Action::Ran(_) => {}
            }
        }
    }
    Ok(())
}

fn count(status: u32, is_own_reply: bool, time: Duration) -> Counts {
    Counts {
        requests: 1,
        refused: (is_own_reply && status != 429).into(),
        limited: (is_own_reply && status == 429).into(),
        errors: (!is_own_reply && status >= 500).into(),
        crashes: 0,
        slower_than: Counts::DELAYS.map(|delay| (time > delay).into()),
    }
}

/// Envoy's `HTTPAccessLogEntry`.
#[derive(Message)]
#[prost(skip_debug)]
struct Entry {
    #[prost(message, tag = "1")]
    common: Option<Common>,
    #[prost(message, tag = "4")]
    response: Option<Response>,
}

/// The durations count from `start`.
#[derive(Message)]
#[prost(skip_debug)]
struct Common {
    #[prost(message, tag = "5")]
    start: Option<prost_types::Timestamp>,
    #[prost(message, tag = "6")]
    request_done: Option<prost_types::Duration>,
    #[prost(message, tag = "7")]
    sent_upstream: Option<prost_types::Duration>,
    #[prost(message, tag = "8")]
    all_sent_upstream: Option<prost_types::Duration>,
    #[prost(message, tag = "9")]
    upstream_began: Option<prost_types::Duration>,
    #[prost(message, tag = "10")]
    upstream_done: Option<prost_types::Duration>,
    #[prost(message, tag = "11")]
    sent_to_client: Option<prost_types::Duration>,
    #[prost(btree_map = "string, message", tag = "21")]
    filter_state: BTreeMap<String, Any>,
    #[prost(message, tag = "23")]
    done: Option<prost_types::Duration>,
    #[prost(uint32, tag = "24")]
    upstream_attempts: u32,
}

impl Common {
    /// Envoy runs on the same machine, so it has the same clock.
    fn began(&self, received_at: Instant) -> Instant {
        // The two clocks are read together, or a pause between them would make the request older.
        let age = self.start.and_then(|start| SystemTime::try_from(start).ok()?.elapsed().ok());
        age.and_then(|age| Instant::now().checked_sub(age))
            .map_or(received_at, |it| it.min(received_at))
    }

    /// Whether a filter kept the request, or its response, until the client or Envoy gave up. A client
    /// that sends or reads slowly does not count, and nor does a slow upstream.
    fn was_stuck(&self, response: &Response) -> bool {
        let [request_done, upstream_began, done] =
            [self.request_done, self.upstream_began, self.done].map(duration);
        let is_body_kept = self.sent_upstream.is_some() && self.all_sent_upstream.is_none();
        let awaits_upstream =
            self.upstream_attempts > 0 && upstream_began.is_none() && !is_body_kept;
        let is_unanswered =
            self.sent_to_client.is_none() || response.details == b"stream_idle_timeout";
        let waited = request_done.zip(done).map(|(request_done, done)| {
            done.saturating_sub(request_done.max(upstream_began.unwrap_or_default()))
        });
        let is_streaming = self.upstream_began.is_some() && self.sent_to_client.is_some();
        is_unanswered && !awaits_upstream && !is_streaming && waited >= Some(STUCK_AFTER)
    }

    /// The time before the request went to the upstream, and after the upstream's answer.
    fn own_time(&self) -> Duration {
        let [sent, answered, done] =
            [self.sent_upstream, self.upstream_done, self.done].map(duration);
        let after = done.zip(answered).map(|(done, answered)| done.saturating_sub(answered));
        sent.or(done).unwrap_or_default().saturating_add(after.unwrap_or_default())
    }
}

fn duration(time: Option<prost_types::Duration>) -> Option<Duration> {
    time?.try_into().ok()
}

#[derive(Message)]
struct Response {
    /// In protobuf, this is a `UInt32Value`.
    #[prost(message, tag = "1")]
    status: Option<u32>,
    #[prost(bytes, tag = "6")]
    details: Vec<u8>,
}

/// This is several times what Envoy allows for the headers of a request.
const MAX_ENTRY_SIZE: usize = 512 << 10;

#[cfg(test)]
mod tests {
    use larder_testkit::fuzz;

    use super::*;
    use crate::proto::fields::MessageEditor;

    const TAG: &str = "0123456789ab/10/0";

    /// An entry for a request that spent 70 ms in Envoy, and five seconds at the upstream.
    fn entry(status: u32, details: &str, owner: &str, action: &str) -> Vec<u8> {
        let action = prost_types::Value { kind: Some(Kind::StringValue(action.into())) };
        let fields = ["auth", "foreign"].map(|name| (name.to_owned(), action.clone())).into();
        let filter_state = [
            (REPLY_OWNER_KEY.into(), Any::new("", &owner.to_owned())),
            (ACTIONS_KEY.into(), Any::new("", &Struct { fields })),
            (RANDOM_KEY.into(), Any::new("", &"random".to_owned())),
        ];
        let [sent_upstream, upstream_done, done] =
            [40, 5040, 5070].map(|it| Duration::from_millis(it).try_into().ok());
        let common = Common {
            sent_upstream,
            upstream_done,
            done,
            filter_state: filter_state.into(),
            ..Common::default()
        };
        let response = Response { status: Some(status), details: details.into() };
        Entry { common: Some(common), response: Some(response) }.encode_to_vec()
    }

    #[test]
    fn a_request_is_stuck_only_if_it_waits_for_a_filter() {
        // The seconds until: the request has come, its start and its end have gone to the upstream, the
        // upstream's answer has begun, and the client's has.
        let was_stuck = |times: [Option<u64>; 5], upstream_attempts, details: &str| {
            let time = |seconds| Duration::from_secs(seconds).try_into().ok();
            let [request_done, sent_upstream, all_sent_upstream, upstream_began, sent_to_client] =
                times.map(|seconds| time(seconds?));
            let common = Common {
                request_done,
                sent_upstream,
                all_sent_upstream,
                upstream_began,
                sent_to_client,
                done: time(20),
                upstream_attempts,
                ..Common::default()
            };
            common.was_stuck(&Response { status: None, details: details.into() })
        };
        let (early, late, idle) = (Some(1), Some(19), "stream_idle_timeout");
        for (what, times, attempts, details, expected) in [
            ("paused headers", [early, None, None, None, None], 0, "", true),
            ("the same, until Envoy gives up", [early, None, None, None, late], 0, idle, true),
            ("a paused body", [early, early, None, None, None], 1, "", true),
            ("a paused response", [early, early, early, early, None], 1, "", true),
            ("a late refusal", [early, None, None, None, late], 0, "", false),
            ("an unfinished upload", [None, early, None, None, None], 1, "", false),
            ("a slow upload", [late, None, None, None, None], 0, "", false),
            ("no connection to the upstream", [early, None, None, None, None], 1, "", false),
            ("a silent upstream", [early, early, early, None, late], 1, idle, false),
            ("a slow upstream", [early, early, early, late, None], 1, "", false),
            ("an idle stream", [early, early, early, early, early], 1, idle, false),
        ] {
            assert_eq!(was_stuck(times, attempts, details), expected, "{what}");
        }
    }

    #[test]
    fn entries_become_counts_of_declared_plugins_and_fuzz_never_panics() {
        let (ran, skipped) = (format!("ran/{TAG}"), format!("skipped/{TAG}"));
        let entries = [
            entry(200, "via_upstream", "", &ran),
            entry(401, "", "auth", &ran),
            entry(429, "", "auth", &ran),
            entry(403, "", "foreign", &ran),
            entry(503, "no_healthy_upstream", "router", &ran),
            entry(200, "via_upstream", "", &skipped),
            entry(200, "via_upstream", "", "stand-in"),
            entry(503, CRASH_DETAILS, "auth", &ran),
            entry(503, CRASH_DETAILS, "foreign", &ran),
        ];
        let entries = MessageEditor::default().with_each(1, entries).finish();
        let message = MessageEditor::default().with(2, entries).finish();
        let observe = |message: &[u8]| {
            let mut findings = Findings::default();
            let _ = read(message, &|name| name == "auth", &mut findings);
            findings.take_due(Instant::now() + Duration::from_secs(9))
        };
        let (tag, slower_than) = (TAG.parse().unwrap(), [5, 0, 0, 0, 0, 0, 0]);
        let counts =
            Counts { requests: 5, refused: 1, limited: 1, errors: 1, crashes: 0, slower_than };
        let expected = vec![
            Observation::Sampled(tag, counts),
            Observation::Skipped(tag),
            Observation::Failed(tag),
        ];
        assert_eq!(observe(&message), [("auth".to_owned(), expected)].into());

        for mut case in fuzz::cases(2000) {
            assert!(observe(&case.mutate(&message, &["/", "auth"])).keys().all(|it| it == "auth"));
        }
    }
}
