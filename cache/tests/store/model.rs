//! Random operations from two processes, checked against a plain model.

use std::collections::{BTreeMap, BTreeSet};

use larder_cache::{Digest, Error, Name};
use larder_testkit::{age, wasm::padded};

use crate::{Fixture, get, put};

const CAPACITY: usize = 3;

#[derive(Default)]
struct Model {
    names: BTreeMap<String, usize>,
    /// The indexes of the cached modules, least recently used first.
    cached: Vec<usize>,
    pinned: BTreeSet<usize>,
}

impl Model {
    fn touch(&mut self, module: usize) {
        self.cached.retain(|cached| *cached != module);
        self.cached.push(module);
    }

    fn remove(&mut self, module: usize) {
        self.cached.retain(|cached| *cached != module);
        self.names.retain(|_, named| *named != module);
        self.pinned.remove(&module);
    }

    fn put(&mut self, name: &str, module: usize) -> bool {
        if !self.cached.contains(&module) && self.cached.len() == CAPACITY {
            match self.cached.iter().find(|cached| !self.pinned.contains(cached)) {
                Some(&evicted) => self.remove(evicted),
                None => return false,
            }
        }
        self.touch(module);
        self.names.insert(name.to_owned(), module);
        true
    }
}

#[test]
fn the_store_follows_the_model() {
    let modules: Vec<_> = (0..6).map(|index| padded(&index.to_string(), 100)).collect();
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let fixture =
            Fixture::new(|limits| limits.max_cache_size = (CAPACITY * modules[0].len()) as u64);
        let mut model = Model::default();
        for step in 0..80 {
            let (store, name, index) =
                (fixture.reopen(), format!("n{}", rng.u8(..5)), rng.usize(..modules.len()));
            let digest = Digest::of(&modules[index]);
            let mut used = None;
            match rng.u8(..10) {
                0..=4 => match put(&store, &name, &modules[index]) {
                    Ok(_) => used = Some(index).inspect(|_| assert!(model.put(&name, index))),
                    Err(error) => {
                        assert!(matches!(error, Error::Full { .. }) && !model.put(&name, index))
                    }
                },
                5 | 6 => {
                    used = model.names.get(&name).copied().inspect(|module| model.touch(*module));
                    assert_eq!(get(&store, &name).as_ref(), used.map(|module| &modules[module]));
                }
                7 | 8 => {
                    if let Some(module) = store.inspect(&digest).unwrap() {
                        store.pin(&module).unwrap();
                        model.pinned.insert(index);
                    }
                }
                _ => {
                    store.remove(&digest).unwrap();
                    model.remove(index);
                }
            }
            if let Some(module) = used {
                age(fixture.dir.path(), &Digest::of(&modules[module]).hex(), 100_000 - 1000 * step);
            }

            let listed = fixture
                .store
                .list()
                .unwrap()
                .into_iter()
                .rev()
                .map(|listing| listing.module.digest);
            assert!(
                listed.eq(model.cached.iter().map(|cached| Digest::of(&modules[*cached]))),
                "seed {seed}, step {step}"
            );
            assert!(fixture.labels().iter().eq(model.names.keys()), "seed {seed}, step {step}");
            for (name, module) in &model.names {
                assert_eq!(
                    fixture.store.entry(&Name::new(name)).unwrap().module,
                    Digest::of(&modules[*module])
                );
            }
        }
    }
}
