//! Keeps the source tree easy to enter: imports run one way, and no folder grows large.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Each crate's top-level modules, highest first, and then the basic items of its root that all may
/// use. A module may import only what comes after it.
const LAYERS: [(&str, &str); 8] = [
    ("src", "cli app http config error format logging VERSION"),
    ("controller/src", "controller admission reconcile tenant cluster resource options"),
    ("envoy/src", "router delivery reports relay xds setup filter proto"),
    ("plugins/src", "manager reconciler storage machine model options supervisor text"),
    (
        "fetcher/src",
        "image_layout control_plane fetcher sources pull verify net unpack request module_image blocking error",
    ),
    (
        "cache/src",
        "write gc store disk validate digest_prefix error digest DigestPrefix Error Digest Hasher",
    ),
    ("credentials/src", "secrets provider api_server docker tls program file task error Error"),
    ("preflight/src", "sandbox trial interface types"),
];
const MAX_FILES_IN_FOLDER: usize = 16;

#[test]
fn each_module_imports_only_those_below_it() {
    let mut faults = Vec::new();
    for (source_dir, layers) in LAYERS {
        let layers: Vec<_> = layers.split_whitespace().collect();
        let rank = |module: &str| layers.iter().position(|layer| *layer == module);
        for file in rust_files(Path::new(source_dir)) {
            let relative = file.strip_prefix(source_dir).unwrap().with_extension("");
            let path: Vec<_> = relative.iter().map(|it| it.to_str().unwrap()).collect();
            if path == ["lib"] || path == ["main"] {
                continue;
            }
            let own = rank(path[0]).unwrap_or_else(|| panic!("add {} to LAYERS", file.display()));
            let depth = path.iter().filter(|part| **part != "mod").count();
            for imported in imported_modules(&fs::read_to_string(&file).unwrap(), depth) {
                if rank(&imported).is_none_or(|other| other < own) {
                    faults.push(format!("{} imports crate::{imported}", file.display()));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn imports_are_found_in_groups_and_through_super_but_not_in_comments() {
    let source = "use crate::{a::{B, c}, d};\n// crate::e\nuse super::f;\nsuper::super::g::h();";
    assert_eq!(imported_modules(source, 2), ["a", "d", "g"]);
}

#[test]
fn no_folder_holds_many_source_files() {
    let roots = LAYERS.iter().map(|(source_dir, _)| *source_dir);
    let files: Vec<_> = roots.flat_map(|root| rust_files(Path::new(root))).collect();
    for folder in files.iter().map(|file| file.parent()) {
        let count = files.iter().filter(|file| file.parent() == folder).count();
        assert!(count <= MAX_FILES_IN_FOLDER, "{folder:?} has {count} files");
    }
}

/// The names that follow the crate's root in the paths of a module that is `depth` levels down.
fn imported_modules(source: &str, depth: usize) -> Vec<String> {
    // Unit tests at the end of a file may import anything.
    let source = source.split("#[cfg(test)]\nmod tests").next().unwrap();
    let code: String = source.lines().filter(|it| !it.trim_start().starts_with("//")).collect();
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let Some(group) = path.strip_prefix('{') else {
            names.push(first_word(path));
            continue;
        };
        names.push(first_word(group));
        let mut open = 1;
        for (index, character) in group.char_indices() {
            match character {
                '{' => open += 1,
                '}' if open == 1 => break,
                '}' => open -= 1,
                ',' if open == 1 => names.push(first_word(&group[index + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

fn first_word(text: &str) -> String {
    text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
}

fn rust_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|it| it == "rs")).collect()
}
