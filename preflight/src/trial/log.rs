//! Records what explains a run: the plugin's log, and the simulated answers that the plugin got.

use std::collections::VecDeque;

use crate::types::printable;

#[derive(Default)]
pub(super) struct TrialLog {
    lines: VecDeque<String>,
    /// A panic message that has dropped out of `lines`. Go prints more lines after it than are
    /// kept.
    earlier_panic: Option<String>,
    /// What was written to stdout or stderr since the last line feed.
    unfinished: Vec<u8>,
    /// Answers that a real proxy might give differently. A failure after one is inconclusive.
    simulated_answers: Vec<String>,
}

impl TrialLog {
    pub(super) fn add_message(&mut self, level: &str, message: &[u8]) {
        for line in head(message, MAX_LINES * MAX_LINE).split(|byte| *byte == b'\n') {
            self.push(level, line);
        }
    }

    pub(super) fn add_output(&mut self, text: &[u8]) {
        let last = &text[text.len().saturating_sub(MAX_LINES * MAX_LINE)..];
        for piece in last.split_inclusive(|byte| *byte == b'\n') {
            let room = (MAX_LINE + 1).saturating_sub(self.unfinished.len());
            self.unfinished.extend(head(piece, room));
            if piece.ends_with(b"\n") {
                self.finish_line();
            }
        }
    }

    /// Clears the plugin's lines before another VM starts and logs them again.
    pub(super) fn clear_logs(&mut self) {
        *self = Self {
            simulated_answers: std::mem::take(&mut self.simulated_answers),
            ..Self::default()
        };
    }

    pub(super) fn take_logs(&mut self) -> Vec<String> {
        self.finish_line();
        let gap = self.earlier_panic.as_ref().map(|_| "…".to_owned());
        self.earlier_panic.take().into_iter().chain(gap).chain(self.lines.drain(..)).collect()
    }

    /// Notes that the plugin got an answer which a real proxy might give differently.
    pub(super) fn note_simulated_answer(&mut self, what: &str, name: &[u8]) {
        if self.simulated_answers.len() < MAX_SIMULATED_ANSWERS {
            let name = String::from_utf8_lossy(head(name, 200)).replace('\0', ".");
            let answer = format!("{what} {}", printable(&name, 60)).trim_end().to_owned();
            if !self.simulated_answers.contains(&answer) {
                self.simulated_answers.push(answer);
            }
        }
    }

    pub(super) fn forget_simulated_answer(&mut self, what: &str) {
        self.simulated_answers.retain(|answer| answer != what);
    }

    pub(super) fn simulated_answer_count(&self) -> usize {
        self.simulated_answers.len()
    }

    pub(super) fn forget_first_simulated_answers(&mut self, count: usize) {
        self.simulated_answers.drain(..count.min(self.simulated_answers.len()));
    }

    /// The clause that a failure's reason gets if the plugin had any simulated answers.
    pub(super) fn simulation_warning(&self) -> Option<String> {
        let list = self.simulated_answers.join(", ");
        (!list.is_empty()).then(|| {
            format!(", but it had used what the trial makes up or lacks, and may work with the real thing: {list}")
        })
    }

    fn finish_line(&mut self) {
        let line = std::mem::take(&mut self.unfinished);
        self.push("output", &line);
    }

    fn push(&mut self, level: &str, line: &[u8]) {
        let text = String::from_utf8_lossy(head(line, MAX_LINE + 1)).replace('\t', "  ");
        if text.trim().is_empty() {
            return;
        }
        self.lines.push_back(format!("{level}: {}", printable(text.trim_end(), MAX_LINE)));
        if self.lines.len() > MAX_LINES
            && let Some(dropped) = self.lines.pop_front()
            && ["output: panic", "output: fatal error"]
                .iter()
                .any(|start| dropped.starts_with(start))
        {
            self.earlier_panic.get_or_insert(dropped);
        }
    }
}

fn head(bytes: &[u8], size: usize) -> &[u8] {
    &bytes[..bytes.len().min(size)]
}

const MAX_LINES: usize = 20;
const MAX_LINE: usize = 500;
const MAX_SIMULATED_ANSWERS: usize = 6;
