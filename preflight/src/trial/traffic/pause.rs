//! Whether a plugin that pauses on headers gets the body, whether a pause can end, and the advice
//! to give if it cannot.

use super::Ending;
use crate::{
    trial::{
        abort::{Abort, Hang},
        vm::Vm,
    },
    types::{EnvoyVersion, Host, Plugin, Target},
};

/// Leaves a paused request without waiting for it. Fails if it would stay paused for ever.
pub(super) fn leave(vm: &mut Vm, callback: &'static str) -> Result<Ending, Abort> {
    let state = vm.state();
    if state.can_be_woken() || !is_measured(&state.host.target) {
        vm.note_hang_up();
        return Ok(Ending::Waiting(callback));
    }
    let advice = if callback.ends_with("_headers") {
        advice(&state.host.target, &state.host.plugin)
    } else {
        "It must continue at the end of the body".to_owned()
    };
    let hang = format!(
        "paused with no outbound call, timer or queue to wake it, so the request hangs. {advice}"
    );
    Err(vm.abort(callback, Hang(hang).into()))
}

/// Whether it is known what the proxy does after a pause. Other hosts, and patched builds of Envoy,
/// may always deliver the body.
pub(crate) fn is_measured(target: &Target) -> bool {
    target.host == Host::Envoy
}

pub(crate) fn delivers_body(target: &Target, plugin: &Plugin) -> bool {
    plugin.allow_on_headers_stop_iteration && supports_the_setting(target)
}

/// Advice for a plugin that may be waiting for a body which it did not get.
pub(crate) fn advice(target: &Target, plugin: &Plugin) -> String {
    if delivers_body(target, plugin) {
        "Even under allowOnHeadersStopIteration, it gets a body only after StopIteration, and only if there is one".into()
    } else if supports_the_setting(target) {
        "If it waits for the body, set allowOnHeadersStopIteration, or Envoy withholds that".into()
    } else {
        format!(
            "If it waits for the body, it needs allowOnHeadersStopIteration, which {target} lacks \
             and {FIRST_WITH_SETTING} has"
        )
    }
}

fn supports_the_setting(target: &Target) -> bool {
    !is_measured(target) || target.version() >= FIRST_WITH_SETTING
}

const FIRST_WITH_SETTING: EnvoyVersion = EnvoyVersion::new(1, 35);
