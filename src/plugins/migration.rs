//! Brings a plugin's state from the first release up to date.

use larder_cache::Digest;

use super::{Declaration, FailStrategy, Failure, Settings, memory::Memory, version::Version};

/// Does nothing to a state that is up to date.
pub(super) fn migrate(memory: &mut Memory, declaration: Option<&Declaration>) {
    name_rejected_modules(memory);
    if let Some(declaration) = declaration.filter(|_| memory.declared.is_some()) {
        memory.declared = None;
        adopt_default_fail_strategy(memory, declaration);
    }
}

/// The first release named a rejected module only in its message.
fn name_rejected_modules(memory: &mut Memory) {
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

/// The default was `FAIL_CLOSE`, and a version's id covers its fail strategy. Under the new default,
/// a rejected version would have a new id, and would be published again.
fn adopt_default_fail_strategy(memory: &mut Memory, declaration: &Declaration) {
    if declaration.wanted.settings.slot.fail_strategy != FailStrategy::Reload {
        return;
    }
    for choice in [&declaration.wanted].into_iter().chain(&declaration.fallback) {
        let mut before: Settings = choice.settings.clone();
        before.slot.fail_strategy = FailStrategy::Close;
        for rejection in &mut memory.rejections {
            if let Some(module) = rejection.module
                && rejection.id == Version::id_of(module, &before)
            {
                rejection.id = Version::id_of(module, &choice.settings);
            }
        }
    }
    for version in &mut memory.versions {
        let before = version.id();
        if version.settings.slot.fail_strategy == FailStrategy::Close {
            version.settings.slot.fail_strategy = FailStrategy::Reload;
        }
        if let Some(accepted) = memory.accepted.as_mut().filter(|it| it.id == before) {
            accepted.id = version.id();
        }
    }
    // An edit of the fail strategy alone has left two versions that are now the same.
    let mut seen = std::collections::HashSet::new();
    memory.versions.retain(|version| seen.insert(version.id()));
}
