//! What a plugin did with a series of exchanges. It holds numbers, the trial's own words and the
//! names of tests, and no text from the plugin or its configuration.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Behaviour {
    pub(crate) exchanges: Vec<ExchangeRecord>,
    /// How many exchanges were sent, with their repeats.
    pub(crate) sent: u32,
    /// `None` if the run ended too early to tell.
    pub(crate) memory: Option<MemoryTrend>,
}

/// The series with the paths and a key from the plugin's configuration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Configured {
    /// A digest. Another configuration leads to other exchanges under the same names.
    pub(crate) configuration: String,
    pub(crate) key_search: KeySearch,
    pub(crate) behaviour: Behaviour,
}

/// Whether a text of the configuration gets a request through that the plugin refuses without it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum KeySearch {
    Found,
    /// The plugin refused every text.
    NotFound,
    /// The plugin needs no key, or the search was cut short.
    Undecided,
}

/// All runs of one exchange.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ExchangeRecord {
    pub(crate) name: String,
    /// How often the exchange was begun.
    pub(crate) runs: u32,
    /// How often it ended without a failure, and not in a wait for what the trial cannot give.
    pub(crate) finished: u32,
    pub(crate) forwarded: u32,
    /// How often the plugin answered or closed in place of the upstream, or held back the data.
    pub(crate) refused: u32,
    /// The status of the first local reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) status: Option<u32>,
    /// The least fuel that a finished run used, which leaves out warm-up and garbage collection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cost: Option<u64>,
    /// The plugin changed the size of a body and left its `content-length`, which cuts the message
    /// short or keeps the receiver waiting.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_wrong_length: bool,
    /// The size of the bodies or data that the exchange has.
    pub(crate) payload: u64,
    /// By how many bytes the plugin's memory grew in these runs, after the first round.
    pub(crate) growth: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) failure: Option<Failure>,
    #[serde(skip_serializing_if = "Overlap::is_untried")]
    pub(crate) overlap: Overlap,
}

/// What came of sending other requests while an exchange was under way.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Overlap {
    #[default]
    Untried,
    /// In each turn, the exchange is overlapped by one more of the others.
    KeptApart { turns: usize },
    /// The exchange got a header or a body of the one with this name.
    MixedUp { with: String, turn: usize },
}

impl Overlap {
    fn is_untried(&self) -> bool {
        *self == Self::Untried
    }

    /// What the plugin did wrong, if anything.
    pub(crate) fn mix_up(&self) -> Option<String> {
        let Self::MixedUp { with, .. } = self else { return None };
        Some(format!("used a header or a body of {with}, which came at the same time"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) kind: FailureKind,
    pub(crate) callback: String,
    /// If the exchange had worked before: how many exchanges had been sent by then. Such a failure
    /// comes of the plugin's state or of chance, and may strike any exchange.
    pub(crate) after: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FailureKind {
    Trap,
    Hang,
    Spin,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let callback = &self.callback;
        match self.kind {
            FailureKind::Trap => write!(f, "trapped in {callback}"),
            FailureKind::Hang => write!(f, "paused in {callback} with nothing to wake it"),
            FailureKind::Spin => write!(f, "spun in {callback} without returning"),
        }?;
        self.after.map_or(Ok(()), |sent| write!(f, " after {sent} exchanges"))
    }
}

/// How a plugin's memory, with its shared data and queues, changed as the exchanges were repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MemoryTrend {
    Steady,
    /// It was still growing by so many bytes for each exchange, but a cache that fills or a garbage
    /// collector that has yet to run could explain that.
    Growing(u64),
    /// It grew by so many bytes for each exchange, beyond what those could explain.
    Leaking(u64),
}

impl Behaviour {
    pub(crate) fn is_empty(&self) -> bool {
        self.exchanges.is_empty()
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = (&ExchangeRecord, &Failure)> {
        self.exchanges.iter().filter_map(|record| Some((record, record.failure.as_ref()?)))
    }

    /// The first trap, hang, spin, leak, mix-up or wrong `content-length`.
    pub(crate) fn problem(&self) -> Option<String> {
        match (self.failures().next(), self.memory) {
            (Some((record, failure)), _) => Some(format!("on {} it {failure}", record.name)),
            (_, Some(MemoryTrend::Leaking(bytes))) => {
                Some(format!("it leaks about {} with each request", bytesize::ByteSize(bytes)))
            }
            _ => self.exchanges.iter().find_map(|record| {
                let wrong_length = "changed a body's size but not its content-length";
                let problem = record.overlap.mix_up();
                let problem = problem.or(record.has_wrong_length.then(|| wrong_length.into()))?;
                Some(format!("on {} it {problem}", record.name))
            }),
        }
    }
}

/// What came of the built-in exchanges. It prints as one line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ExchangeSummary {
    /// How many were sent. A slow plugin is not sent all of them.
    pub tried: usize,
    /// How many there are for this type of plugin.
    pub total: usize,
    /// The first trap, hang, spin, leak, mix-up or wrong `content-length`, if there was one.
    pub problem: Option<String>,
}

impl fmt::Display for ExchangeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = match &self.problem {
            Some(problem) => problem,
            None if self.tried == 0 => "the others need a longer trialLimits.timeout",
            None => "no trap, hang, spin or leak was seen",
        };
        write!(f, "{} of {} tried, and {problem}", self.tried, self.total)
    }
}
