//! Finds the commit that is being built, for `larder --version`.

use std::{env, fs, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=LARDER_COMMIT");
    let given = env::var("LARDER_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(commit_of_package).or_else(commit_of_checkout).unwrap_or_default();
    let commit: String = commit.chars().take_while(char::is_ascii_hexdigit).take(12).collect();
    let suffix = if commit.is_empty() { String::new() } else { format!(" ({commit})") };
    println!("cargo::rustc-env=BUILD_COMMIT={commit}");
    println!("cargo::rustc-env=BUILD_VERSION={}{suffix}", env!("CARGO_PKG_VERSION"));
}

/// `cargo package` records the commit in `.cargo_vcs_info.json`.
fn commit_of_package() -> Option<String> {
    let vcs_info = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(vcs_info.split('"').skip_while(|word| *word != "sha1").nth(2)?.to_owned())
}

fn commit_of_checkout() -> Option<String> {
    let git = |arguments: &[&str]| {
        // `--git-dir` keeps git from finding the repository of a project that vendors this one.
        let output = Command::new("git").arg("--git-dir=.git").args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    // `logs/HEAD` changes with each commit, even if the branch has no ref file of its own.
    for name in ["HEAD", "logs/HEAD"] {
        let path = git(&["rev-parse", "--git-path", name])?;
        if Path::new(&path).exists() {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "HEAD"])
}
