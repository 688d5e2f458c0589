//! What a run leaves to explain it: the plugin's log, and what the trial made up for it.

use std::collections::VecDeque;

use crate::report::printable;

#[derive(Default)]
pub(super) struct Journal {
    lines: VecDeque<String>,
    /// Go follows its message with more lines than are kept.
    earlier_panic: Option<String>,
    /// What was written to stdout or stderr since the last line feed.
    unfinished: Vec<u8>,
    doubts: Vec<String>,
}

impl Journal {
    pub(super) fn log(&mut self, level: &str, message: &[u8]) {
        for line in head(message, MAX_LINES * MAX_LINE).split(|byte| *byte == b'\n') {
            self.push(level, line);
        }
    }

    pub(super) fn print(&mut self, text: &[u8]) {
        let last = &text[text.len().saturating_sub(MAX_LINES * MAX_LINE)..];
        for piece in last.split_inclusive(|byte| *byte == b'\n') {
            let room = (MAX_LINE + 1).saturating_sub(self.unfinished.len());
            self.unfinished.extend(head(piece, room));
            if piece.ends_with(b"\n") {
                self.finish_line();
            }
        }
    }

    /// Another VM begins, and will say it all again.
    pub(super) fn clear_logs(&mut self) {
        *self = Self { doubts: std::mem::take(&mut self.doubts), ..Self::default() };
    }

    pub(super) fn into_logs(mut self) -> Vec<String> {
        self.finish_line();
        let gap = self.earlier_panic.as_ref().map(|_| "…".to_owned());
        self.earlier_panic.into_iter().chain(gap).chain(self.lines).collect()
    }

    /// Notes that the plugin has seen something that a real proxy may answer otherwise.
    pub(super) fn doubt(&mut self, what: &str, name: &[u8]) {
        if self.doubts.len() < MAX_DOUBTS {
            let name = String::from_utf8_lossy(head(name, 200)).replace('\0', ".");
            let doubt = format!("{what} {}", printable(&name, 60)).trim_end().to_owned();
            if !self.doubts.contains(&doubt) {
                self.doubts.push(doubt);
            }
        }
    }

    pub(super) fn retract(&mut self, what: &str) {
        self.doubts.retain(|doubt| doubt != what);
    }

    pub(super) fn doubt_count(&self) -> usize {
        self.doubts.len()
    }

    pub(super) fn retract_first(&mut self, count: usize) {
        self.doubts.drain(..count.min(self.doubts.len()));
    }

    /// The end of a sentence about a failure, if there is any doubt.
    pub(super) fn doubts(&self) -> Option<String> {
        let list = self.doubts.join(", ");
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
const MAX_DOUBTS: usize = 6;
