//! Trials that loop for ever, beside healthy ones.

use larder_testkit::{
    cases::{complete, on},
    wasm::plugin,
};

use crate::{
    plugins::{await_state, declare},
    *,
};

/// There are more looping trials than can run at once on any machine, and none ends during the
/// test.
#[test]
fn spinning_trials_delay_only_themselves() {
    let home = Home::new("");
    let entry = |name: &str, module: &[u8]| {
        let path = home.write(&format!("{name}.wasm"), module);
        format!("name: {name}, url: 'file://{}'", path.display())
    };
    let spinning = complete(&on("configure", "(loop $again (br $again))"));
    let mut plugins: Vec<_> =
        (0..5).map(|index| entry(&format!("spin{index}"), &spinning)).collect();
    plugins.push(entry("early", &plugin("early")));
    const LIMITS: &str = "trialLimits: {timeout: 1h}";
    declare(&home, &plugins, LIMITS);
    let sidecar = home.serve("--config larder.yaml");
    await_state(&sidecar, "early", "ready", Some(&plugin("early")));

    plugins.push(entry("late", &plugin("late")));
    declare(&home, &plugins, LIMITS);
    let status = await_state(&sidecar, "late", "ready", Some(&plugin("late")));
    assert_eq!(status["verdict"], "pass");
}
