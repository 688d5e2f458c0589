//! Tests the commands that work on the cache, and the command line's help.

use larder_testkit::{age, damage, server::Response, sha256, wasm::plugin};

use crate::*;

#[test]
fn a_session_of_commands_prints_the_expected_text() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (a, b) = (registry.push("a:v1", &plugin("a")), registry.push("b:v1", &plugin("b")));
    let (twin, gone) = (registry.push("a:twin", &plugin("a")), registry.oci("gone:v1"));
    let mut transcript = String::new();
    let mut type_in = |line: String| {
        let ran = home.run(&line);
        transcript += &format!("$ larder {line}\n{}{}[{}]\n", ran.stdout, ran.stderr, ran.status);
    };
    type_in(format!("warm --dry-run {a}"));
    type_in(format!("warm {a} {gone} {b}"));
    type_in(format!("warm --pin {twin}"));
    age(&home.cache(), &sha256(plugin("b")), 7200);
    type_in("list".into());
    type_in("prune --unused-for 1h".into());
    type_in(format!("remove {twin} {b}"));
    type_in("verify".into());

    let mut transcript = transcript
        .replace(&registry.host(), "HOST")
        .replace(home.cache().to_str().unwrap(), "CACHE");
    for (label, name) in [("a", "AAAAAAAAAAAA"), ("b", "BBBBBBBBBBBB")] {
        transcript = transcript
            .replace(&sha256(plugin(label)), name)
            .replace(&sha256(plugin(label))[..12], name);
    }
    let expected = "\
$ larder warm --dry-run oci://HOST/a:v1
would pull oci://HOST/a:v1
[0]
$ larder warm oci://HOST/a:v1 oci://HOST/gone:v1 oci://HOST/b:v1
pulled oci://HOST/a:v1 (254 B)
  CACHE/v1/modules/AAAAAAAAAAAA.wasm
pulled oci://HOST/b:v1 (254 B)
  CACHE/v1/modules/BBBBBBBBBBBB.wasm
error: oci://HOST/gone:v1: not_found: fetching the manifest: HOST answered 404 Not Found (manifest unknown); check the repository and the tag
[1]
$ larder warm --pin oci://HOST/a:twin
pulled oci://HOST/a:twin (254 B)
  CACHE/v1/modules/AAAAAAAAAAAA.wasm
[0]
$ larder list
SHA256              SIZE  LAST USED  PINNED  URL
AAAAAAAAAAAA       254 B  just now   yes     oci://HOST/a:twin
                                             oci://HOST/a:v1
BBBBBBBBBBBB       254 B  2h ago     no      oci://HOST/b:v1
2 modules, 508 B of 1.0 GiB
[0]
$ larder prune --unused-for 1h
removed sha256:BBBBBBBBBBBB (254 B)
removed 1 module (254 B), kept 1 module (254 B)
[0]
$ larder remove oci://HOST/a:twin oci://HOST/b:v1
forgot oci://HOST/a:twin
error: oci://HOST/b:v1: not_cached: it is not in the cache; `larder list` shows what is
[1]
$ larder verify
1 module intact, 0 damaged
[0]
";
    assert_eq!(transcript, expected, "\n{transcript}");
}

#[test]
fn warm_prints_one_object_for_each_url_in_order_and_goes_on_past_failures() {
    let (home, registry) = Home::with_registry(Auth::None);
    let urls = [
        registry.push("a:v1", &plugin("a")),
        "ftp://x".into(),
        registry.oci("gone:v1"),
        format!("file://{}", home.write("b.wasm", plugin("b")).display()),
    ];
    let ran = home.run(&format!("warm --json {}", urls.join(" "))).exits(1);
    assert_eq!(ran.column("url"), urls);
    let results: Vec<_> = ran
        .objects()
        .iter()
        .map(|line| line.get("outcome").unwrap_or(&line["code"]).clone())
        .collect();
    assert_eq!(results, ["pulled", "invalid_request", "not_found", "pulled"]);
    assert_eq!(ran.stderr, "");
}

#[test]
fn warm_pulls_in_parallel() {
    let home = Home::new("");
    let barrier = std::sync::Barrier::new(8);
    let server = larder_testkit::server::Server::start(move |request| {
        barrier.wait();
        Response::new(200, plugin(&request.path))
    });
    let urls: Vec<_> = (0..8).map(|index| server.url(&format!("/{index}"))).collect();
    home.run(&format!("warm {}", urls.join(" "))).exits(0);
    assert_eq!(server.count(""), 8);
}

#[test]
fn warm_says_when_it_keeps_a_stale_copy() {
    let (home, registry) = Home::with_registry(Auth::None);
    let warm = format!("warm --json {}", registry.push("a:latest", &plugin("a")));
    home.run(&warm).exits(0);
    registry.tamper("", |_, _, _| Response::new(503, "").with("retry-after", "600"));
    assert_eq!(
        home.run(&warm).exits(0).stderr_contains(&["warning", "503"]).column("outcome"),
        ["stale"]
    );
    assert_eq!(
        home.run(&format!("{warm} --stale-if-error=false")).exits(1).column("code"),
        ["unavailable"]
    );
}

#[test]
fn read_only_commands_create_no_cache_and_send_no_request() {
    let (home, registry) = Home::with_registry(Auth::None);
    let plan = home
        .run(&format!("warm --dry-run --pin --json {}", registry.push("a:v1", &plugin("a"))))
        .exits(0);
    assert_eq!(plan.column("action"), ["pull"]);
    assert_eq!(home.run("list --json").exits(0).stdout, "");
    home.run("verify").exits(0);
    assert!(!home.cache().exists() && registry.count("") == 0);
}

#[test]
fn a_pinned_module_survives_pruning_until_it_is_unpinned() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("a:v1", &plugin("a"));
    home.run(&format!("warm --pin {url}")).exits(0);
    age(&home.cache(), &sha256(plugin("a")), 7200);
    assert_eq!(home.run("prune --json --all").exits(0).stdout, "");
    home.run(&format!("unpin {url}")).exits(0);
    assert_eq!(home.run("prune --json").exits(0).stdout, "");
    assert_eq!(
        home.run("prune --json --expiry 1h").exits(0).column("sha256"),
        [sha256(plugin("a"))]
    );
}

#[test]
fn unpin_fails_for_what_is_not_pinned() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (url, twin) = (registry.push("a:v1", &plugin("a")), registry.push("a:twin", &plugin("a")));
    home.run(&format!("warm {url} {twin}")).exits(0);
    assert_eq!(
        home.run(&format!("unpin {url}")).exits(1).stderr_contains(&["not pinned"]).stdout,
        ""
    );
    home.run(&format!("warm --pin {url} {twin}")).exits(0);
    let unpin = format!("unpin --json {url} {twin}");
    assert_eq!(home.run(&unpin).exits(0).column("status"), ["unpinned"]);
    assert_eq!(home.run(&unpin).exits(1).column("code"), ["invalid_request"; 2]);
}

#[test]
fn remove_reports_each_thing_once_and_finds_a_replaced_release() {
    let (home, registry) = Home::with_registry(Auth::None);
    let warm = |label| {
        let url = registry.push("a:latest", &plugin(label));
        home.run(&format!("warm --json {url}")).exits(0).objects().remove(0)
    };
    let (old, new) = (warm("old"), warm("new"));
    assert!(home.run("list").stdout.contains("(no URL leads to it any more)"));
    let short = &text(&old, "manifestDigest")[.."sha256:".len() + 12];
    let by_manifest = home.run(&format!("remove --json {}", registry.oci(&format!("a@{short}"))));
    assert_eq!(by_manifest.exits(0).column("sha256"), [sha256(plugin("old"))]);

    let (url, hex) = (text(&new, "url"), text(&new, "sha256"));
    home.run(&format!("remove {}", &hex[..11])).exits(1).stderr_contains(&["12 to 64 hex digits"]);
    let all_names = home.run(&format!("remove --json {url} {url} {hex} {hex}")).exits(0);
    assert_eq!(all_names.column("status"), ["forgotten", "removed"]);
}

#[test]
fn prune_says_what_it_had_to_keep() {
    let (home, registry) = Home::with_registry(Auth::None);
    home.run(&format!("warm --pin {}", registry.push("a:v1", &plugin("a")))).exits(0);
    let said = |flags: &str| home.run(&format!("prune {flags}")).exits(0).stdout;
    assert_eq!(said(""), "removed 0 modules (0 B), kept 1 module (254 B)\n");
    assert!(said("--all").contains("1 module could not be removed, since modules that are pinned"));
    assert!(said("--max-cache-size 100").contains("still over the limit of 100 B"));
}

#[test]
fn verify_counts_damaged_records_and_says_when_it_found_nothing() {
    let (home, registry) = Home::with_registry(Auth::None);
    assert!(home.run("verify").exits(0).stdout.contains("the cache is empty"));
    home.run(&format!("warm {}", registry.push("a:v1", &plugin("a")))).exits(0);
    let record = larder_testkit::files(&home.cache().join("v1/records")).remove(0);
    fs::rename(home.write("damaged", "{"), record).unwrap();
    assert!(home.run("verify").exits(1).stdout.contains("0 damaged, and 1 damaged record;"));
}

#[test]
fn remove_takes_every_name_that_larder_shows() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (url, hex) = (registry.push("a:v1", &plugin("a")), sha256(plugin("a")));
    let warm = || home.run(&format!("warm --json --pin {url}")).exits(0).objects().remove(0);
    let manifest = text(&warm(), "manifestDigest").to_owned();
    let by_digest = registry.oci(&format!("a@{manifest}"));
    for target in
        [&url["oci://".len()..], &hex, &hex[..12], &format!("SHA256:{hex}"), &manifest, &by_digest]
    {
        let path = PathBuf::from(text(&warm(), "path"));
        home.run(&format!("remove {target}")).exits(0);
        assert!(!path.exists(), "{target}");
        home.run(&format!("warm --offline --sha256 {hex} {url}"))
            .exits(1)
            .stderr_contains(&["not_cached"]);
    }
    registry.tamper("", |_, _, _| Response::new(200, plugin("a")));
    home.run(&format!("warm {}", registry.url("/a?sig=1"))).exits(0);
    home.run(&format!("remove {}", registry.url("/a?REDACTED"))).exits(0);
    assert_eq!(home.run("list --json").stdout, "");
}

#[test]
fn verify_fails_once_on_damage_and_the_next_warm_repairs_it() {
    let (home, registry) = Home::with_registry(Auth::None);
    let warm = format!("warm --json {}", registry.push("a:v1", &plugin("a")));
    damage(text(&home.run(&warm).objects()[0], "path"));
    assert_eq!(home.run("verify --json").exits(1).column("status"), ["damaged"]);
    assert_eq!(home.run(&warm).exits(0).column("outcome"), ["pulled"]);
    assert_eq!(home.run("verify --json").exits(0).column("status"), ["intact"]);
}

#[test]
fn wrong_usage_exits_2() {
    let home = Home::new("");
    let two_pinned = format!("warm --offline --sha256 {} a b", sha256(""));
    for line in [
        "",
        "wram",
        "warm",
        "warm --policy sometimes a",
        "warm --sha256 abc a",
        &two_pinned,
        "serve --listen 0.0.0.0:1",
    ] {
        assert_eq!(home.run(line).exits(2).stdout, "", "{line}");
    }
}

#[test]
fn every_command_has_examples_and_shell_completion() {
    let home = Home::new("");
    let completions = home.run("completions bash").exits(0).stdout;
    let overview = home.run("--help").exits(0).stdout;
    let listed = overview.split_once("Commands:\n").unwrap().1.lines();
    let commands = listed.map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|command| *command != "help").collect();
    assert!(commands.contains(&"serve") && commands.contains(&"completions"), "{commands:?}");
    assert!(overview.contains("--log-level <LEVEL>"), "{overview}");
    for command in commands {
        for line in
            [format!("{command} -h"), format!("{command} --help"), format!("help {command}")]
        {
            let help = home.run(&line).exits(0).stdout;
            let (options, examples) = help.split_once("Examples:").unwrap();
            assert!(options.contains("--config") && !options.contains("--log-level"), "{help}");
            assert!(examples.contains(&format!("larder {command}")), "{help}");
            assert!(examples.contains("`larder --help`"), "{help}");
            assert_eq!(examples.contains("--log-level"), !line.ends_with(" -h"), "{help}");
        }
        assert!(completions.contains(&format!("larder,{command})")));
    }
}

#[test]
fn a_new_release_may_evict_the_idle_one_that_it_replaces() {
    let (home, registry) = Home::with_registry(Auth::None);
    let warm =
        |label| format!("warm --max-cache-size 300 {}", registry.push("a:latest", &plugin(label)));
    home.run(&warm("v1")).exits(0);
    home.run(&warm("v2")).exits(1).stderr_contains(&["cache_full", "maxCacheSize"]);
    age(&home.cache(), &sha256(plugin("v1")), 100);
    home.run(&warm("v2")).exits(0);
}

#[test]
fn drain_fails_unless_envoys_admin_interface_answers() {
    let home = Home::new("");
    home.run("drain --admin unix:gone.sock")
        .exits(1)
        .stderr_contains(&["no Envoy answers", "--admin"]);
    let other = home.serve("");
    home.run(&format!("drain --admin {}", other.address)).exits(1).stderr_contains(&["404"]);
}
