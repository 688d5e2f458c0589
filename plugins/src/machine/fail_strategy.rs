//! The declared fail strategy applies to every saved version. Otherwise a plugin whose new release is
//! refused, or that is rolled back, would still fail open after the operator has closed it.

use std::collections::{HashMap, HashSet};

use crate::model::{PluginSpec, SavedState, Version};

impl SavedState {
    /// A version's id depends on its fail strategy, so every saved id is updated too. Returns
    /// whether the strategy has changed.
    pub(super) fn apply_fail_strategy(&mut self, spec: &PluginSpec) -> bool {
        let strategy = spec.wanted.settings.slot.fail_strategy;
        let (before, mut new_ids) = (self.slot.fail_strategy, HashMap::new());
        // A relayed plugin's strategy is part of its template.
        if strategy == before || spec.wanted.settings.template.is_some() {
            return false;
        }
        // Only the module of a rejected version may still be known, so its id is computed with the
        // spec's settings.
        for module_spec in [&spec.wanted].into_iter().chain(&spec.fallback) {
            let earlier = module_spec.settings.with_fail_strategy(before);
            for module in self.rejections.iter().filter_map(|rejection| rejection.module) {
                new_ids.insert(
                    Version::id_of(module, &earlier),
                    Version::id_of(module, &module_spec.settings),
                );
            }
        }
        for version in self.versions.iter_mut().filter(|it| it.settings.template.is_none()) {
            let id = version.id();
            version.settings = version.settings.with_fail_strategy(strategy);
            new_ids.insert(id, version.id());
        }
        let ids = (self.rejections.iter_mut().map(|rejection| &mut rejection.id))
            .chain(self.refused.iter_mut().filter_map(|release| release.id.as_mut()))
            .chain(self.accepted.as_mut().map(|accepted| &mut accepted.id))
            .chain(self.rollout.iter_mut().flat_map(|it| [&mut it.version, &mut it.baseline]))
            .chain(&mut self.rollback_target);
        ids.for_each(|id| *id = new_ids.get(id).copied().unwrap_or(*id));

        // State from 0.1.0 has an edit of the fail strategy as a separate version, so two
        // saved versions may now have the same id.
        let mut seen = HashSet::new();
        self.versions.retain(|version| seen.insert(version.id()));
        let good = self.versions.iter().filter(|version| !version.record.is_rolled_back);
        let good: Vec<_> = good.map(Version::id).collect();
        self.rejections.retain(|rejection| !good.contains(&rejection.id));
        true
    }
}
