//! Runs one tests file in a trial and in real Envoy, and compares the results.

use larder_preflight::{Limits, Plugin, Runner, Stage, Target, Verdict};
use larder_testkit::real::run_tests_in_envoy;

use super::*;

#[test]
#[ignore = "needs Envoy and the test plugin: run scripts/test"]
fn declared_tests_have_the_same_results_in_envoy() {
    let module = PathBuf::from(std::env::var_os("TEST_PLUGIN").expect("the built plugin's path"));
    let file = read("testkit/plugin/tests.yaml");
    let mut plugin = Plugin::default();
    (plugin.configuration, plugin.tests) =
        ("gateway".into(), serde_saphyr::from_str(&file).unwrap());
    let runner = Runner::new(env!("CARGO_BIN_EXE_larder"), Target::default(), Limits::default());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let report = runtime.block_on(runner.trial(&module, &plugin));
    assert_eq!((report.verdict, report.stage), (Verdict::Fail, Stage::Tests), "{report}");

    let in_envoy = run_tests_in_envoy(&module, "gateway", &yaml(&file));
    assert_eq!((report.tests.len(), in_envoy.len()), (plugin.tests.len(), plugin.tests.len()));
    let differences = report.tests.iter().zip(in_envoy).filter_map(|(test, mut theirs)| {
        let mut ours: Vec<_> = test.mismatches.iter().map(|it| it.what.clone()).collect();
        ours.sort();
        theirs.sort();
        (ours != theirs || ours.is_empty() == test.name.starts_with("fails"))
            .then(|| format!("{}: {:?}, and in Envoy {theirs:?}", test.name, test.mismatches))
    });
    assert_eq!(differences.collect::<Vec<_>>(), [""; 0]);
}
