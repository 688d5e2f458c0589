//! Reads the files that `-f` names: lists of URLs, and YAML or JSON documents. All of this blocks.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use larder_fetcher::Code;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::{Requests, document::Document, parse_url, resources};
use crate::{config::YamlLimits, error::UsageError, http::api_types::Problem};

/// A path that does not exist is a usage error. A file with bad contents is only one problem among
/// the results.
pub(in crate::cli) fn read_files(paths: &[PathBuf]) -> Result<Requests, UsageError> {
    let mut found = Requests::new();
    for path in paths {
        found.extend(read(path)?);
    }
    if found.is_empty() && !paths.is_empty() {
        let names = paths.iter().map(|path| display_name(path)).collect::<Vec<_>>();
        let detail = "no module is named there: no URL, and no WasmPlugin, TrafficExtension or \
            EnvoyExtensionPolicy that has one";
        found.push(Err(Problem::new(Code::NoModule, detail).with_url(names.join(", "))));
    }
    Ok(found)
}

fn read(path: &Path) -> Result<Requests, UsageError> {
    let invalid = |error: io::Error| UsageError(format!("{}: {error}", display_name(path)));
    if path == Path::new("-") {
        return Ok(requests_in(path, Ok(io::stdin())));
    }
    if !fs::metadata(path).map_err(invalid)?.is_dir() {
        return Ok(requests_in(path, File::open(path)));
    }
    let mut paths = Vec::new();
    find_manifests(path, &mut paths).map_err(invalid)?;
    paths.sort();
    Ok(paths.iter().flat_map(|path| requests_in(path, File::open(path))).collect())
}

fn display_name(path: &Path) -> String {
    if path == Path::new("-") {
        "stdin".into()
    } else {
        path.to_string_lossy().escape_debug().to_string()
    }
}

/// Hidden entries are skipped, such as `.git` and the internal directories of a mounted ConfigMap.
fn find_manifests(dir: &Path, paths: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().to_lowercase());
        if name.starts_with('.') {
            continue;
        }
        if entry.file_type()?.is_dir() {
            find_manifests(&path, paths)?;
        } else if [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end)) && path.is_file()
        {
            paths.push(path);
        }
    }
    Ok(())
}

fn requests_in(path: &Path, file: io::Result<impl Read>) -> Requests {
    let mut requests = Requests::new();
    let text = file.and_then(|file| io::read_to_string(file.take(MAX_FILE_SIZE + 1)));
    let outcome = match &text {
        Ok(text) if text.len() as u64 > MAX_FILE_SIZE => {
            Err("it is larger than the limit of 64 MiB".into())
        }
        Ok(text) => {
            add_requests(text.trim_start_matches('\u{feff}'), &display_name(path), &mut requests)
        }
        Err(error) => Err(error.to_string()),
    };
    let problem = |detail| Problem::new(Code::InvalidRequest, detail).with_url(display_name(path));
    requests.extend(outcome.err().map(|detail| Err(problem(detail))));
    requests
}

fn add_requests(text: &str, file: &str, requests: &mut Requests) -> Result<(), String> {
    let uncommented = text.split(['\n', '\r']).map(|line| {
        line.split([' ', '\t'])
            .take_while(|word| !word.starts_with('#'))
            .collect::<Vec<_>>()
            .join(" ")
    });
    let lines = uncommented
        .map(|line| line.trim().to_owned())
        .filter(|line| !["", "---"].contains(&line.as_str()));
    let is_markup = |line: String| {
        line.starts_with(['{', '[', '-']) || line.ends_with(':') || line.contains(": ")
    };
    if !lines.clone().any(is_markup) {
        requests.extend(lines.map(|line| parse_url(line.trim_matches(['"', '\'']))));
        return Ok(());
    }
    // `jq` prints JSON documents with nothing between them, which is not YAML.
    if let Ok(documents) =
        serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Document>, _>>()
    {
        documents
            .iter()
            .for_each(|Document(document)| resources::add_requests(document, file, requests));
        return Ok(());
    }
    let mut options = LIMITS.options();
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    // Some Helm charts repeat keys, and kubectl lets the last one win.
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // kubectl reads YAML 1.1, in which `yes` is a boolean and `010` is octal.
    (options.strict_booleans, options.legacy_octal_numbers) = (false, true);
    let mut bytes = text.as_bytes();
    for document in serde_saphyr::read_with_options::<_, Document>(&mut bytes, options) {
        // The error quotes no lines, since those around a mistake may belong to a Secret.
        let Document(document) = document.map_err(|error| {
            let hint =
                if text.contains("{{") { "; if it is a template, render it first" } else { "" };
            LIMITS.explain(&error) + hint
        })?;
        resources::add_requests(&document, file, requests);
    }
    Ok(())
}

const MAX_FILE_SIZE: u64 = 64 << 20;
/// A whole cluster's resources may come as one list.
const LIMITS: YamlLimits = YamlLimits { values: 4_000_000, depth: 128, text_mib: 64 };
