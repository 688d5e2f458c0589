//! Gives the parsers of URLs, manifests and archives random and mutated input.

use std::collections::BTreeMap;

use larder_fetcher::{Pattern, Source};
use larder_testkit::{
    archive::{gzip, tar, zstd},
    digest,
    fuzz::{self, Case},
    registry::{TAR, WASM},
    server::Response,
    wasm::plugin,
};
use oci_client::Reference;

use crate::*;

#[test]
fn random_references_agree_with_oci_client_and_normalise_once() {
    let pieces = ["a", "b1", "c", "/", "/", ".", "-", "_", "__", ":", ":v1", "é", "@", "%2f"];
    let mut accepted = 0;
    for mut rng in fuzz::cases(5000) {
        let host = rng
            .choice(["r.example/", "localhost:5000/", "docker.io/", "index.docker.io/"])
            .unwrap();
        let text: String = [host]
            .into_iter()
            .chain((0..rng.usize(1..6)).map(|_| rng.choice(pieces).unwrap()))
            .collect();
        let theirs = text.parse::<Reference>().ok().filter(|_| text.is_ascii());
        let ours = text.parse::<Source>().ok();
        assert_eq!(
            ours.as_ref().map(Source::to_string),
            theirs.map(|reference| format!("oci://{}", reference.whole())),
            "{text}"
        );
        if let Some(ours) = ours {
            assert_eq!(ours.to_string().parse::<Source>().unwrap(), ours);
            accepted += 1;
        }
    }
    assert!(accepted > 200);
}

#[test]
fn a_url_that_parses_prints_as_itself_and_none_prints_its_secret() {
    let by_digest = format!("oci://[::1]:5000/a/b:v1@{}", digest(""));
    let samples = [
        "r.example:443/team/a:v1",
        "auth",
        &by_digest,
        "file:///a%20b/c.wasm",
        "HTTP://h:80/a/../b",
    ];
    let words = [
        "/",
        "//",
        "://",
        ":",
        "@",
        "?",
        "#",
        "%",
        "%2f",
        "..",
        "\\",
        " ",
        "*",
        "é",
        "İ",
        "[",
        "]",
        "0",
        "0x7f.1",
        "docker.io/",
        "localhost",
        ".wasm",
        "sha256:",
    ];
    let mut accepted = 0;
    for mut case in fuzz::cases(20_000) {
        let sample = case.pick(&samples);
        let text = case.mutate_text(sample, &words);
        drop(text.parse::<Pattern>());
        if let Some(source) = text.parse::<Source>().ok().filter(|it| !it.is_redacted()) {
            assert_eq!(source.to_string().parse::<Source>().ok(), Some(source), "{text:?}");
            accepted += 1;
        }

        // People paste passwords and tokens without encoding them.
        let secret = case.mutate_text("abc", &words) + "hunter2" + &case.mutate_text("abc", &words);
        let scheme = case.pick(&["https://", "oci://", ""]);
        // After `ci:80` or `ci:a@b`, a slash starts the path of a URL that is sound as it stands.
        let is_other_url = secret.split_once(['/', '\\']).is_some_and(|(start, _)| {
            scheme == "https://" && (start.contains('@') || start.parse::<u16>().is_ok())
        });
        let as_password = (!is_other_url).then(|| format!("{scheme}ci:{secret}@r.example/a"));
        for text in as_password.into_iter().chain([format!("{scheme}r.example/a?{secret}")]) {
            let shown = format!("{:?}", text.parse::<Source>());
            assert!(!shown.contains("hunter2"), "{text:?} prints as {shown}");
        }
    }
    assert!(accepted > 2000);
}

/// An unpacked image. Each path maps to its file's contents, or to `None` for a directory.
type Tree = BTreeMap<String, Option<Vec<u8>>>;

/// A layer's entries, with no path twice and no file that is a directory too.
fn random_layer(case: &mut Case) -> Vec<(String, Vec<u8>)> {
    let mut entries: Vec<(String, Vec<u8>)> = Vec::new();
    for _ in 0..case.usize(1..4) {
        let dir = case.pick(&["", "", "a/", "a/", "a/b/", "x.wasm/", "plugin.wasm/"]);
        let name = case.pick(&["plugin.wasm", "plugin.wasm", "x.wasm", "x.wasm", "a", "b"]);
        let path = match case.u8(..8) {
            0 => format!("{dir}.wh.{name}"),
            1 => format!("{dir}.wh..wh..opq"),
            2 => format!("{dir}{name}/"),
            _ => format!("{dir}{name}"),
        };
        let clashes = |a: &str, b: &str| a == b || b.starts_with(&format!("{a}/"));
        if !entries.iter().any(|(other, _)| clashes(other, &path) || clashes(&path, other)) {
            let is_file = !path.ends_with('/') && !path.contains(".wh.");
            entries.push((path, if is_file { plugin(&case.u8(..32).to_string()) } else { vec![] }));
        }
    }
    entries
}

/// Applies a layer and its whiteouts to `tree`, as the OCI image specification says.
fn apply_layer(tree: &mut Tree, layer: &[(String, Vec<u8>)]) {
    let remove = |tree: &mut Tree, path: &str| {
        tree.retain(|it, _| it != path && !it.starts_with(&format!("{path}/")));
    };
    for (dir, name) in layer.iter().filter_map(|(path, _)| path.split_once(".wh.")) {
        match name {
            ".wh..opq" => tree.retain(|it, _| !it.starts_with(dir)),
            _ => remove(tree, &format!("{dir}{name}")),
        }
    }
    for (path, contents) in layer {
        tree.extend(path.match_indices('/').map(|(at, _)| (path[..at].to_owned(), None)));
        if !contents.is_empty() {
            remove(tree, path);
            tree.insert(path.clone(), Some(contents.clone()));
        }
    }
}

/// The module that the fetcher should choose: `/plugin.wasm`, else a `plugin.wasm` in any folder,
/// else any `.wasm` file. Returns `None` unless there is exactly one best match.
fn expected_module(tree: &Tree) -> Option<Vec<u8>> {
    let ranks: [fn(&str) -> bool; 3] =
        [|it| it == "plugin.wasm", |it| it.ends_with("/plugin.wasm"), |it| it.ends_with(".wasm")];
    let of_rank = |is: fn(&str) -> bool| {
        tree.iter().filter(|(path, _)| is(path)).filter_map(|it| it.1.clone()).collect::<Vec<_>>()
    };
    let mut best = ranks.into_iter().map(of_rank).find(|files| !files.is_empty())?;
    best.pop().filter(|_| best.is_empty())
}

#[tokio::test]
async fn the_module_chosen_is_the_one_in_the_unpacked_image() {
    let (env, mut outcomes) = (TestEnv::new(), [0, 0]);
    for mut case in fuzz::cases(400) {
        let layers: Vec<_> = (0..case.usize(1..4)).map(|_| random_layer(&mut case)).collect();
        let mut tree = Tree::new();
        layers.iter().for_each(|layer| apply_layer(&mut tree, layer));
        let blobs = layers.iter().map(|layer| {
            let prefix = case.pick(&["", "./", "/"]);
            let paths: Vec<_> = layer.iter().map(|(path, _)| format!("{prefix}{path}")).collect();
            let entries: Vec<_> = paths.iter().zip(layer).map(|(a, b)| (&**a, &*b.1)).collect();
            env.registry.blob(TAR, &gzip(&tar(&entries)))
        });
        let found = match env.fetch(&env.image(&blobs.collect::<Vec<_>>()), defaults).await {
            Ok(answer) => Ok(fs::read(answer.module.path).unwrap()),
            Err(error) => Err(error.code()),
        };
        let names = layers.iter().map(|layer| layer.iter().map(|it| &it.0).collect::<Vec<_>>());
        let names: Vec<_> = names.collect();
        assert!(
            found == expected_module(&tree).ok_or(Code::NoModule),
            "{names:?}: {:?}",
            found.err()
        );
        outcomes[usize::from(found.is_ok())] += 1;
        env.take_request_count();
    }
    assert!(outcomes.iter().all(|count| *count > 50), "{outcomes:?}");
}

#[tokio::test]
async fn a_mutated_archive_gives_the_right_module_or_a_clean_refusal() {
    let (env, module) = (TestEnv::new(), plugin("v1"));
    let long = format!("{}v1.wasm", "d/".repeat(60));
    let archive = tar(&[("dir/", b""), ("README", b"hello"), ("a -> b", b""), (&long, &module)]);
    for mut case in fuzz::cases(600) {
        // Only under gzip does a checksum guard the module's own bytes.
        let (bytes, is_guarded) = match case.u8(..4) {
            0 => (case.mutate(&gzip(&archive), &[]), true),
            1 => (case.mutate(&zstd(&archive), &[]), false),
            _ => (with_mutated_header(&mut case, &archive), false),
        };
        match env
            .fetch(&format!("file://{}", env.write("mutant", &bytes).display()), defaults)
            .await
        {
            Ok(answer) => assert!(!is_guarded || fs::read(answer.module.path).unwrap() == module),
            Err(error) => {
                let is_clean = [Code::InvalidModule, Code::TooLarge, Code::NoModule];
                assert!(is_clean.contains(&error.code()), "{error}");
                assert!(!error.to_string().contains(char::is_control), "{error:?}");
            }
        }
    }
    assert!(files(&env.dir.path().join("cache/v1/tmp")).is_empty());
}

/// Mutates one tar header, and corrects its checksum so that the tar reader accepts it.
fn with_mutated_header(case: &mut Case, archive: &[u8]) -> Vec<u8> {
    let (mut archive, start) = (archive.to_vec(), 512 * case.pick(&[0, 1, 3, 4, 6]));
    let block = &mut archive[start..start + 512];
    let (name, size, kind) = (0..100, 124..136, 156..157);
    for field in
        [name, size, kind, 157..500].into_iter().filter(|_| case.bool()).collect::<Vec<_>>()
    {
        let words = ["0", "1", "2", "7", "x", "g", "L", "K", "S", "77777777", "../", ".wh.", "\n"];
        let changed = case.mutate(&block[field.clone()], &words);
        block[field].iter_mut().zip(changed).for_each(|(byte, new)| *byte = new);
    }
    let mut header = tar::Header::from_byte_slice(block).clone();
    header.set_cksum();
    block.copy_from_slice(header.as_bytes());
    archive
}

#[tokio::test]
async fn a_mutated_manifest_gives_the_right_module_or_a_clean_refusal() {
    let (env, module, mut outcomes) = (TestEnv::new(), plugin("v1"), [0, 0]);
    let image = env.registry.push_image("a:image", &[env.registry.blob(WASM, &module)]);
    env.registry.push_index("a:index", &[image]);
    let words = ["null", "-1", "1e99", "[]", "{}", "\"", "\\n", "\\u0000", "../", "\"layers\":[],"];
    for mut case in fuzz::cases(400) {
        let sample = format!("a/manifests/{}", case.pick(&["image", "index"]));
        let sample = env.registry.document(&sample).unwrap().to_string();
        let mutant = case.mutate(sample.as_bytes(), &words);
        env.registry.tamper("/mutant", move |_, _, _| Response::new(200, mutant.clone()));
        let result =
            env.fetch(&env.registry.oci(&format!("a:mutant{}", case.u64(..))), defaults).await;
        match &result {
            Ok(answer) => assert_eq!(fs::read(&answer.module.path).unwrap(), module),
            Err(error) => assert!(!format!("{error}").contains(char::is_control), "{error:?}"),
        }
        let message = result.as_ref().err().map(Error::to_string).unwrap_or_default();
        assert!(!message.contains("cut short") && !message.contains("panic"), "{message}");
        outcomes[usize::from(result.is_ok())] += 1;
        env.take_request_count();
    }
    assert!(outcomes.iter().all(|count| *count > 20), "{outcomes:?}");
}
