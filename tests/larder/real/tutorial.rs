//! Runs the commands of `docs/tutorial.md`, and compares their output with the page's.
//!
//! The commands run as they are written, with two exceptions. Free ports replace the page's ports.
//! The commands in [`BUILD_COMMANDS`] are skipped, because they need the network and a release
//! build. The `larder` of this test run and the module in `EXAMPLE_PLUGIN` take their place.

use std::{
    collections::BTreeSet,
    env,
    io::{BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, ChildStdout, Stdio},
    thread,
    time::{Duration, Instant},
};

use larder_testkit::real::free_port;

use super::*;

const BUILD_COMMANDS: [&str; 3] = ["cargo install ", "rustup target add ", "cargo build "];
const PORTS: [&str; 4] = ["5000", "7870", "7872", "10000"];

#[test]
#[ignore = "needs Distribution, Envoy, curl and the example plugin: run scripts/test"]
fn each_command_prints_what_the_page_shows() {
    let mut ports = BTreeSet::new();
    while ports.len() < PORTS.len() {
        ports.insert(free_port().to_string());
    }
    let with_free_ports = |path: &str| {
        let ports = PORTS.iter().zip(&ports);
        ports.fold(read(path), |text, (old, new)| {
            text.replace(&format!(":{old}"), &format!(":{new}"))
        })
    };

    // The home directory also serves as the checkout in which the tutorial starts.
    let home = Home::new("");
    let plugin = env::var_os("EXAMPLE_PLUGIN").expect("the path of the built plugin");
    home.write(
        "examples/plugin/target/wasm32-unknown-unknown/release/plugin.wasm",
        fs::read(plugin).unwrap(),
    );

    let steps = steps(&with_free_ports("docs/tutorial.md"));
    assert!(steps.iter().any(|step| step.command == "larder rollback hello"));
    let mut shell = Shell::start(&home);
    let (mut page_digests, mut real_digests) = (Vec::new(), Vec::new());
    for Step { command, output: shown } in steps {
        let expected = normalise(&shown, &mut page_digests);
        // Envoy applies a change a moment after it accepts it. So a command that only reads may be
        // repeated, as a reader of the page would repeat it.
        let only_reads = command.starts_with("curl ") || command == "larder status";
        let deadline = Instant::now() + Duration::from_secs(if only_reads { 30 } else { 0 });
        loop {
            let (succeeded, printed) = shell.run(&command);
            let mut digests = real_digests.clone();
            if succeeded && matches(&expected, &normalise(&printed, &mut digests)) {
                real_digests = digests;
                break;
            }
            assert!(
                Instant::now() < deadline,
                "$ {command}\nsucceeded: {succeeded}\nprinted:\n{printed}\nthe page shows:\n{shown}"
            );
            thread::sleep(Duration::from_millis(100));
        }
    }
}

#[test]
fn output_may_differ_in_times_and_digests_but_not_in_words_or_in_which_digest_is_meant() {
    let is_same = |page: &str, real: &str| {
        matches(&normalise(page, &mut Vec::new()), &normalise(real, &mut Vec::new()))
    };
    let page = "ready 1a1c31b6bd65 in 4m\n…\nruns 1a1c31b6bd65";
    assert!(is_same(page, "ready  8d3cd243501f  0s ago\nmore\nruns 8d3cd243501f"));
    assert!(!is_same(page, "failed 8d3cd243501f in 4m\nmore\nruns 8d3cd243501f"));
    assert!(!is_same(page, "ready 8d3cd243501f in 4m\nmore\nruns 00be32201488"));
    assert!(!is_same("", "an error"));
    assert!(!is_same("exit status 1", "exit status 2"));
}

struct Step {
    command: String,
    output: String,
}

/// An `sh` block is one step, which prints nothing. A `console` block has a step for each `$` line.
fn steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", script) => {
                let lines = (script.lines())
                    .filter(|line| !BUILD_COMMANDS.iter().any(|start| line.starts_with(start)));
                let command = lines.collect::<Vec<_>>().join("\n");
                if !command.is_empty() {
                    steps.push(Step { command, output: String::new() });
                }
            }
            ("console", session) => {
                for step in format!("\n{session}").split("\n$ ").skip(1) {
                    let (command, output) = step.split_once('\n').unwrap_or((step, ""));
                    steps.push(Step { command: command.into(), output: output.into() });
                }
            }
            (language, _) => panic!("this test cannot run a `{language}` block"),
        }
    }
    steps
}

/// Removes what differs between runs: spacing, times, sizes and version numbers.
///
/// Each digest becomes its position in `digests`, which lists them in the order in which they first
/// appeared. So a comparison still shows whether a later step names the right module. A `…` on the
/// page must therefore not hide the first appearance of a digest.
fn normalise(output: &str, digests: &mut Vec<String>) -> String {
    let is_number = |word: &str| word.parse::<u64>().is_ok();
    let mut words = Vec::new();
    for word in output.split_whitespace() {
        let hex = word.trim_start_matches("sha256:").trim_end_matches(';');
        let is_digest =
            matches!(hex.len(), 12 | 64) && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_time = matches!(word, "in" | "ago" | "-")
            || word.strip_suffix(['s', 'm']).is_some_and(is_number);
        let is_size_or_version = word.strip_prefix('(').is_some_and(is_number)
            || (word.contains('.') && word.split('.').all(is_number));
        if is_digest {
            let position =
                digests.iter().position(|seen| hex.starts_with(seen)).unwrap_or_else(|| {
                    digests.push(hex[..12].to_owned());
                    digests.len() - 1
                });
            words.push(format!("<digest {position}>"));
        } else if !is_time && !is_size_or_version {
            words.push(word.to_owned());
        }
    }
    words.join(" ")
}

/// Compares two outputs. Each `…` in `expected` stands for any text.
fn matches(expected: &str, printed: &str) -> bool {
    let Some((start, rest)) = expected.split_once('…') else { return expected == printed };
    printed.strip_prefix(start).is_some_and(|tail| {
        (0..=tail.len()).filter_map(|skipped| tail.get(skipped..)).any(|end| matches(rest, end))
    })
}

/// One bash for the whole tutorial, so that its directory, variables and jobs carry over.
struct Shell {
    bash: Child,
    statuses: BufReader<ChildStdout>,
    output: PathBuf,
}

impl Shell {
    fn start(home: &Home) -> Self {
        let programs = Path::new(env!("CARGO_BIN_EXE_larder")).parent().unwrap();
        let mut bash = (home.command("bash"))
            .env("PATH", format!("{}:{}", programs.display(), env::var("PATH").unwrap()))
            .env_remove("LARDER_PLAIN_HTTP")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let statuses = BufReader::new(bash.stdout.take().unwrap());
        Self { bash, statuses, output: home.path("output") }
    }

    /// Returns whether the command succeeded, and what it wrote to stdout and stderr.
    fn run(&mut self, command: &str) -> (bool, String) {
        let script = format!("{{ {command}\n}} </dev/null >~/output 2>&1; echo $?\n");
        self.bash.stdin.as_mut().unwrap().write_all(script.as_bytes()).unwrap();
        let mut status = String::new();
        self.statuses.read_line(&mut status).unwrap();
        (status == "0\n", fs::read_to_string(&self.output).unwrap())
    }
}

impl Drop for Shell {
    /// Kills bash's process group, which has only bash and the programs that the tutorial started.
    fn drop(&mut self) {
        let group = format!("-{}", self.bash.id());
        let _ = Command::new("bash").args(["-c", r#"kill -s KILL -- "$0""#, &group]).status();
        let _ = self.bash.wait();
    }
}
