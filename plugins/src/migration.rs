//! Brings a plugin's state from the first release up to date.

use larder_cache::Digest;

use super::{Failure, memory::Memory};

/// The first release named a rejected module only in its message. A state that is up to date stays as it is.
pub(super) fn migrate(memory: &mut Memory) {
    let published = memory.versions.first().map(|version| version.module);
    for rejection in memory.rejections.iter_mut().filter(|it| it.module.is_none()) {
        let mut words = rejection.failure.detail.split_whitespace();
        let module =
            words.find_map(|word| word.trim_end_matches([',', ':']).parse::<Digest>().ok());
        rejection.module = module;
        if let Some(module) = module.filter(|_| rejection.is_rollback) {
            rejection.covers_module = Some(module) != published;
            let what =
                if rejection.covers_module { module.to_string() } else { "new settings".into() };
            let failure = Failure::rolled_back(&what);
            if memory.trouble.as_ref() == Some(&rejection.failure) {
                memory.trouble = Some(failure.clone());
            }
            rejection.failure = failure;
        }
    }
}
