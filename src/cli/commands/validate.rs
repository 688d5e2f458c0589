//! `larder validate` finds the mistakes in a configuration file and its tests files. It makes no
//! request, reads no Secret and writes nothing.

use std::{path::PathBuf, process::ExitCode};

use serde::Serialize;

use crate::{cli::output::Output, config::Config, error::UsageError, format::count};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[arg(from_global)]
    config: Option<PathBuf>,

    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Line {
    file: String,
    valid: bool,
    #[serde(flatten)]
    details: Details,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Details {
    Counts { plugins: usize, tests: usize },
    Mistake { detail: String },
}

/// `loaded` is the result of reading the file, which is where most mistakes are found.
pub(in crate::cli) fn run(args: &Args, loaded: anyhow::Result<Config>) -> anyhow::Result<ExitCode> {
    let path = args.config.as_ref().ok_or(UsageError("name the file with --config".into()))?;
    let file = path.display().to_string();
    match loaded.and_then(|config| Ok(config.check_for_serving().map(|()| config)?)) {
        Ok(Config { dynamic, .. }) => {
            let plugins = dynamic.plugins.len();
            let tests = dynamic.plugins.iter().map(|plugin| plugin.tests.len()).sum();
            let text =
                format!("{file} is valid: {}, {}", count(plugins, "plugin"), count(tests, "test"));
            let line = Line { file, valid: true, details: Details::Counts { plugins, tests } };
            args.output.print_result(&line, text)?;
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => {
            if args.output.json {
                let details = Details::Mistake { detail: error.to_string() };
                args.output.print_result(&Line { file, valid: false, details }, "")?;
            }
            Err(error)
        }
    }
}
