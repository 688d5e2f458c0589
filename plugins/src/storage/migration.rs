//! Migrates a plugin's state from the format of 0.1.0.

use larder_cache::Digest;

use crate::model::{Failure, SavedState};

/// Fills in the module of each rejection that lacks one. State from 0.1.0 names a rejected module
/// only in the message of the rejection. State that is up to date stays as it is.
pub(super) fn migrate(saved_state: &mut SavedState) {
    let published = saved_state.versions.first().map(|version| version.module);
    for rejection in saved_state.rejections.iter_mut().filter(|it| it.module.is_none()) {
        let mut words = rejection.failure.detail.split_whitespace();
        let module =
            words.find_map(|word| word.trim_end_matches([',', ':']).parse::<Digest>().ok());
        rejection.module = module;
        if let Some(module) = module.filter(|_| rejection.is_rollback) {
            rejection.covers_module = Some(module) != published;
            let what =
                if rejection.covers_module { module.to_string() } else { "new settings".into() };
            let failure = Failure::rolled_back(&what);
            if saved_state.last_error.as_ref() == Some(&rejection.failure) {
                saved_state.last_error = Some(failure.clone());
            }
            rejection.failure = failure;
        }
    }
}
