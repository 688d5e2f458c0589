//! Names the commit, for `larder --version`.

use std::{env, fs, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=LARDER_COMMIT");
    let given = env::var("LARDER_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(of_package).or_else(of_checkout).unwrap_or_default();
    let commit: String = commit.chars().take_while(char::is_ascii_hexdigit).take(12).collect();
    let suffix = if commit.is_empty() { String::new() } else { format!(" ({commit})") };
    println!("cargo::rustc-env=BUILD_COMMIT={commit}");
    println!("cargo::rustc-env=BUILD_VERSION={}{suffix}", env!("CARGO_PKG_VERSION"));
}

/// `cargo package` leaves this note.
fn of_package() -> Option<String> {
    let note = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(note.split('"').skip_while(|word| *word != "sha1").nth(2)?.to_owned())
}

fn of_checkout() -> Option<String> {
    let git = |arguments: &[&str]| {
        // Not the repository of a project that holds a copy of this one.
        let output = Command::new("git").arg("--git-dir=.git").args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    // The log grows with each commit, also where the branch has no file of its own.
    for name in ["HEAD", "logs/HEAD"] {
        let path = git(&["rev-parse", "--git-path", name])?;
        if Path::new(&path).exists() {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "HEAD"])
}
