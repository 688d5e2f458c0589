//! Exporting modules to an OCI image layout, and importing them from one.

use std::{io::Read, path::Path};

use larder_fetcher::{Export, Exported, Layout, Outcome::*};
use larder_testkit::{
    archive::{gzip, tar},
    digest,
    registry::{TAR, WASM},
    server::{Response, Server},
    sha256,
    signing::{Key, SIGNATURE_FORMATS, SignatureFormat},
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::*;

impl TestEnv {
    async fn export(&self, urls: &[&str]) -> Result<(PathBuf, Vec<Exported>), Error> {
        let path = self.write("export.tar", "");
        let file = fs::File::create(&path).unwrap();
        let mut export = Export::new(self.fetcher.clone(), file, self.dir.path().into())?;
        let mut all = Vec::new();
        for url in urls {
            all.push(export.add(&Request::new(url.parse()?)).await?);
        }
        export.finish().await.map(|_| (path, all))
    }

    async fn import(&self, layout: &Path, name: Option<&str>) -> Result<Vec<Answer>, Error> {
        let mut answers = Vec::new();
        for image in Layout::open(layout)?.images(name)? {
            answers.push(self.fetcher.import(&image?, None).await?);
        }
        Ok(answers)
    }

    /// Deletes the cache and restarts offline, like a machine on the far side of an air gap.
    fn restart_empty_and_offline(&mut self) {
        fs::remove_dir_all(self.dir.path().join("cache")).unwrap();
        self.options.offline = true;
        self.restart();
    }

    /// Pushes an index of two images, of which the first has `module` in a gzipped tar. Returns the
    /// index's URL.
    fn push_in_index(&self, name: &str, module: &[u8]) -> String {
        let (registry, repository) = (&self.registry, name.split(':').next().unwrap());
        let images = [&tar(&[("plugin.wasm", module)]), &tar(&[("other", b"")])].map(|layer| {
            registry.push_image(&format!("{repository}:inner"), &[registry.blob(TAR, &gzip(layer))])
        });
        registry.push_index(name, &images);
        registry.oci(name)
    }
}

fn entries(archive: &Path) -> Vec<(String, Vec<u8>)> {
    let mut archive = tar::Archive::new(fs::File::open(archive).unwrap());
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut contents) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut contents).unwrap();
        (entry.path().unwrap().to_str().unwrap().to_owned(), contents)
    });
    entries.filter(|(name, _)| !name.ends_with('/')).collect()
}

fn tar_of(entries: &[(String, Vec<u8>)]) -> Vec<u8> {
    tar(&entries.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect::<Vec<_>>())
}

#[tokio::test]
async fn urls_digests_and_signatures_survive_export_and_import_and_are_hits_offline() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    let server =
        Server::start(|request| Response::new(200, gzip(&plugin(request.parameter("v").unwrap()))));
    let mut urls = ["a", "b"].map(|v| server.url(&format!("/p.wasm?v={v}&token=hunter2"))).to_vec();
    urls.push(urls[0].replace("http://", "http://user:hunter2@"));
    for format in SIGNATURE_FORMATS {
        let [raw, deep] =
            ["raw", "deep"].map(|shape| format!("team/{format:?}-{shape}:v1").to_lowercase());
        urls.extend([
            env.registry.push(&raw, &plugin(&raw)),
            env.push_in_index(&deep, &plugin(&deep)),
        ]);
        [raw, deep].iter().for_each(|name| key.sign(&env.registry, name, format));
    }
    urls.push(format!("{}@{}", urls[3], env.registry.digest_of("team/legacy-raw:v1")));
    let (archive, exported) =
        env.export(&urls.iter().map(String::as_str).collect::<Vec<_>>()).await.unwrap();
    assert!(exported.iter().all(|it| it.gaps.is_empty()));
    assert_eq!(
        exported.iter().map(|it| it.signatures).collect::<Vec<_>>(),
        [0, 0, 0, 1, 1, 1, 1, 1, 1, 1]
    );
    assert!(!String::from_utf8_lossy(&fs::read(&archive).unwrap()).contains("hunter2"));

    // The importing process need not know the rules.
    env.restart_empty_and_offline();
    env.take_request_count();
    assert_eq!(env.import(&archive, None).await.unwrap().len(), urls.len());
    env.trust(&[&key]);
    for (url, Exported { answer, signatures, .. }) in urls.iter().zip(&exported) {
        let pin = answer.index.or(answer.manifest).unwrap_or(answer.module.digest);
        for found in
            [env.fetch(url, defaults).await, env.fetch(url, pinned(pin, Policy::Always)).await]
        {
            let found = found.unwrap();
            assert_eq!((found.outcome, found.signature_check.signers.len()), (Hit, *signatures));
            assert_eq!(
                (&found.module, found.manifest, found.index),
                (&answer.module, answer.manifest, answer.index)
            );
        }
    }
    assert_eq!(env.take_request_count(), 0);
}

#[tokio::test]
async fn a_tag_exports_its_cached_version_and_an_outage_is_reported() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    let deep = env.push_in_index("team/deep:v1", &plugin("deep"));
    let raw = env.registry.push("team/raw:v1", &plugin("raw"));
    let free = env.registry.push("free/raw:v1", &plugin("free"));
    ["team/deep:v1", "team/raw:v1"]
        .iter()
        .for_each(|name| key.sign(&env.registry, name, SignatureFormat::BundleByTag));
    env.trust(&[&key]);
    let first = fs::read(env.export(&[&deep, &raw, &free]).await.unwrap().0).unwrap();
    env.push_in_index("team/deep:v1", &plugin("moved"));
    assert!(fs::read(env.export(&[&deep, &raw, &free]).await.unwrap().0).unwrap() == first);

    env.registry.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    let (_, exported) = env.export(&[&raw, &free]).await.unwrap();
    assert_eq!((exported[0].signatures, exported[0].gaps.len()), (1, 0));
    assert!(exported[1].gaps[0].to_string().contains("lacks any signatures"));
    assert_eq!(env.export(&[&deep]).await.unwrap_err().code(), Code::Unavailable);
    env.options.stale_if_error = false;
    env.restart();
    assert_eq!(env.export(&[&free]).await.unwrap_err().code(), Code::Unavailable);

    env.options.offline = true;
    env.restart();
    env.take_request_count();
    env.export(&[&raw, &free]).await.unwrap();
    assert_eq!(
        (env.export(&[&deep]).await.unwrap_err().code(), env.take_request_count()),
        (Code::NotCached, 0)
    );
}

#[tokio::test]
async fn an_import_passes_the_checks_of_a_pull_and_never_replaces_a_good_module() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    let url = env.registry.push("team/auth:v1", &plugin("unsigned"));
    let archive =
        env.write("unsigned.tar", fs::read(env.export(&[&url]).await.unwrap().0).unwrap());
    env.registry.push("team/auth:v1", &plugin("good"));
    key.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.trust(&[&key]);
    env.assert_outcome(&url, always, Pulled, &plugin("good")).await;

    let code = async |env: &TestEnv, name: Option<&str>| {
        env.import(&archive, name).await.unwrap_err().code()
    };
    assert_eq!(code(&env, None).await, Code::UntrustedModule);
    assert_eq!(code(&env, Some(&env.registry.url("/team/a.wasm"))).await, Code::UntrustedModule);
    let by_digest = format!("registry.example/auth@{}", digest("other"));
    assert_eq!(code(&env, Some(&by_digest)).await, Code::ChecksumMismatch);
    env.rules.clear();
    env.restart();
    env.fetcher.deny(&[digest(plugin("unsigned")).parse().unwrap()]);
    assert_eq!(code(&env, None).await, Code::UntrustedModule);
    env.options.admission =
        Some(std::sync::Arc::new(|path| Ok((fs::read(path)? != plugin("good")).then(String::new))));
    env.options.allow_sources = vec![format!("{}/*", env.registry.host()).parse().unwrap()];
    env.restart();
    assert_eq!(code(&env, None).await, Code::IncompatibleModule);
    assert_eq!(code(&env, Some("registry.example/auth")).await, Code::ForbiddenSource);
    env.assert_outcome(&url, defaults, Hit, &plugin("good")).await;
}

/// The files of an OCI image layout with one image for each label and its annotations. They are
/// written by hand, not exported, so that later releases must still read this format.
fn layout(images: &[(&str, Value)]) -> Vec<(String, Vec<u8>)> {
    let blob = |bytes: Vec<u8>| (format!("blobs/sha256/{}", sha256(&bytes)), bytes);
    let (mut files, mut listed) = (Vec::new(), Vec::new());
    for (label, annotations) in images {
        let layer = json!({"mediaType": WASM, "digest": digest(plugin(label)), "size": plugin(label).len()});
        let manifest = json!({"schemaVersion": 2, "layers": [layer]}).to_string();
        listed.push(json!({"digest": digest(&manifest), "annotations": annotations}));
        files.extend([blob(plugin(label)), blob(manifest.into())]);
    }
    files.push(("index.json".into(), json!({"manifests": listed}).to_string().into()));
    files
}

#[tokio::test]
async fn a_name_comes_from_the_layout_or_from_the_caller() {
    let env = TestEnv::new();
    let names = |images: &[(&str, Value)], name| {
        let images = Layout::open(&env.write("a.tar", tar_of(&layout(images))))?.images(name)?;
        images
            .into_iter()
            .map(|image| Ok(image?.source().to_string()))
            .collect::<Result<Vec<_>, Error>>()
    };
    let tagged = |tag: &str| json!({"org.opencontainers.image.ref.name": tag});
    let own = [
        ("a", tagged("r.example/a:v1")),
        (
            "b",
            json!({"io.containerd.image.name": "r.example/b:v1", "org.opencontainers.image.ref.name": "v1"}),
        ),
        ("c", json!({"wasm-larder.url": "https://r.example/c.wasm"})),
    ];
    assert_eq!(
        names(&own, None).unwrap(),
        ["oci://r.example/a:v1", "oci://r.example/b:v1", "https://r.example/c.wasm"]
    );
    assert_eq!(names(&own, Some("r.example/b:v1")).unwrap(), ["oci://r.example/b:v1"]);
    assert!(
        names(&own, Some("r.example/d:v1")).unwrap_err().to_string().contains("does not pick one")
    );

    let tags = [("a", tagged("v1")), ("b", tagged("v2"))];
    assert!(names(&tags, None).unwrap_err().to_string().contains("--name"));
    assert_eq!(
        names(&tags, Some("r.example:5000/a")).unwrap(),
        ["oci://r.example:5000/a:v1", "oci://r.example:5000/a:v2"]
    );
    assert_eq!(names(&tags[..1], Some("r.example/a:v9")).unwrap(), ["oci://r.example/a:v9"]);
    assert_eq!(
        names(&[("a", json!(null))], Some("r.example/a")).unwrap(),
        ["oci://r.example/a:latest"]
    );
    let archive = env.write("tags.tar", tar_of(&layout(&tags)));
    assert_eq!(
        env.import(&archive, Some("r.example/a:v2")).await.unwrap()[0].module.digest.hex(),
        sha256(plugin("b"))
    );
}

#[tokio::test]
async fn a_key_for_a_redacted_url_cannot_plant_a_module_under_another() {
    let env = TestEnv::new();
    for (url, is_hit) in [
        ("https://r.example/a?token", true),
        ("https://r.example/b?token", false),
        ("oci://r.example/a:v1", false),
    ] {
        let annotations = json!({"wasm-larder.url": "https://r.example/a?REDACTED", "wasm-larder.key": digest(url)});
        env.import(&env.write("a.tar", tar_of(&layout(&[("a", annotations)]))), None)
            .await
            .unwrap();
        assert_eq!(env.fetch(url, never).await.is_ok(), is_hit, "{url}");
    }
    let url = env.registry.push("auth:v1", &plugin("one"));
    env.assert_pulled(&url, &plugin("one")).await;
    let annotations =
        json!({"wasm-larder.url": "https://r.example/a?REDACTED", "wasm-larder.key": digest(&url)});
    env.import(&env.write("a.tar", tar_of(&layout(&[("a", annotations)]))), None)
        .await
        .unwrap_err();
    env.assert_outcome(&url, never, Hit, &plugin("one")).await;
}

#[tokio::test]
async fn a_layout_is_imported_from_a_directory_or_a_tar_and_no_entry_is_unpacked() {
    let mut env = TestEnv::new();
    let files = layout(&[("a", json!({"wasm-larder.url": "r.example/a:v1"}))]);
    let escape = env.dir.path().join("escaped");
    let mut hostile: Vec<_> = files
        .iter()
        .map(|(name, bytes)| (format!("./a-folder-with-quite-a-long-name/{name}"), bytes.clone()))
        .collect();
    for name in [
        "../../escaped",
        escape.to_str().unwrap(),
        "blobs -> /",
        "index.json -> /etc/passwd",
        "x => /etc/passwd",
    ] {
        hostile.push((name.into(), Vec::new()));
    }
    fs::create_dir_all(env.dir.path().join("layout/blobs/sha256")).unwrap();
    files.iter().for_each(|(name, bytes)| drop(env.write(&format!("layout/{name}"), bytes)));
    for path in [env.dir.path().join("layout"), env.write("hostile.tar", tar_of(&hostile))] {
        let before = larder_testkit::files(env.dir.path());
        env.import(&path, None).await.unwrap();
        env.assert_outcome("r.example/a:v1", never, Hit, &plugin("a")).await;
        env.restart_empty_and_offline();
        assert_eq!(larder_testkit::files(env.dir.path()), before);
    }
}

#[tokio::test]
async fn each_kind_of_damaged_archive_has_its_error_and_leaves_the_cache_empty() {
    let env = TestEnv::new();
    let files = layout(&[("a", json!({"wasm-larder.url": "r.example/a:v1"}))]);
    let with = |place: usize, bytes: &[u8]| {
        let mut files = files.clone();
        files[place].1 = bytes.into();
        tar_of(&files)
    };
    for (archive, code, words) in [
        (with(0, &plugin("b")), Code::ChecksumMismatch, "is damaged"),
        (with(0, b"junk"), Code::ChecksumMismatch, "is damaged"),
        (with(1, b"{}"), Code::ChecksumMismatch, "is damaged"),
        (with(2, b"{"), Code::InvalidModule, "index.json is damaged"),
        (with(2, b"{}"), Code::NoModule, "lists no image"),
        (with(2, &vec![b' '; 5 << 20]), Code::TooLarge, "index.json"),
        (
            with(2, br#"{"manifests": [{"digest": "sha256:../../x"}]}"#),
            Code::NoModule,
            "no SHA-256 digest",
        ),
        (tar_of(&files[1..]), Code::NotFound, "lacks the blob"),
        (tar_of(&files[..2]), Code::NoModule, "no index.json"),
        (tar_of(&files)[..600].to_vec(), Code::InvalidModule, "ends in the middle"),
        (tar(&[(&"long/".repeat(20_000), b"")]), Code::InvalidModule, "64 KiB of headers"),
        (gzip(&tar_of(&files)), Code::NoModule, "decompress it"),
        (plugin("a"), Code::NoModule, "it is a Wasm module"),
        (LOGIN_PAGE.repeat(20).into(), Code::InvalidModule, "no tar archive"),
    ] {
        let error = env.import(&env.write("bad.tar", archive), None).await.unwrap_err();
        assert!(error.code() == code && error.to_string().contains(words), "{words}: {error}");
        assert_eq!(env.cache_contents(), []);
    }
}

#[tokio::test]
async fn fuzz_whatever_is_changed_in_an_export_only_the_signed_module_comes_out() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    let url = env.push_in_index("team/auth:v1", &plugin("one"));
    SIGNATURE_FORMATS[..2]
        .iter()
        .for_each(|format| key.sign(&env.registry, "team/auth:v1", *format));
    let files = entries(&env.export(&[&url]).await.unwrap().0);
    env.trust(&[&key]);
    env.rules[0].pattern = "*".parse().unwrap();
    let mut outcomes = [0, 0];
    for mut random in larder_testkit::fuzz::cases(150) {
        let mut files = files.clone();
        let (place, other) = (random.usize(..files.len()), random.usize(..files.len()));
        let at = random.usize(..files[place].1.len());
        match random.u8(..4) {
            0 => drop(files.remove(place)),
            1 => files[place].1 = files[other].1.clone(),
            2 => files[place].1.truncate(at),
            _ => files[place].1[at] ^= 1 << random.u8(..8),
        }
        let mut archive = tar_of(&files);
        let at = random.usize(..archive.len() * 4);
        archive.get_mut(at).into_iter().for_each(|byte| *byte = random.u8(..));
        fs::create_dir_all(env.dir.path().join("cache")).unwrap();
        env.restart_empty_and_offline();
        outcomes
            [usize::from(env.import(&env.write("changed.tar", archive), None).await.is_ok())] += 1;
        for listing in env.fetcher.store().list().unwrap() {
            assert!(
                listing.module.digest.hex() == sha256(plugin("one")) && !listing.entries.is_empty()
            );
        }
    }
    assert!(outcomes.iter().all(|count| *count > 20), "{outcomes:?}");
}

#[tokio::test]
async fn a_damaged_signature_fails_an_import_that_has_no_rule() {
    let env = TestEnv::new();
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    Key::ecdsa().sign(&env.registry, "team/auth:v1", SignatureFormat::BundleByTag);
    let files = entries(&env.export(&[&url]).await.unwrap().0);
    for part in ["dsseEnvelope", "subject"] {
        let mut files = files.clone();
        let holds = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(part);
        files.iter_mut().find(|(_, bytes)| holds(bytes)).unwrap().1.push(b' ');
        let error = env.import(&env.write("bad.tar", tar_of(&files)), None).await.unwrap_err();
        assert_eq!(error.code(), Code::ChecksumMismatch, "{error}");
    }
}
