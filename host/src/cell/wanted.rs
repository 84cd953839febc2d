//! The paths that later callers' PATH and CA variables name. They differ between terminals, as fnm's directory does, so
//! a live cell takes them in and need not restart.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use execd_policy::toolchains::named_paths;
use execd_sandbox::order::Spec;

use crate::lock;

/// Their room in an order to a launcher. Past it the oldest are forgotten, and stay in the cells that have them.
const MAX_BYTES: usize = 8 << 10;

/// For all the cells of one workspace: each path after its variable's name, oldest first.
#[derive(Default)]
pub(super) struct Wanted(Mutex<VecDeque<(String, String)>>);

impl Wanted {
    pub fn add(&self, env: &BTreeMap<String, String>) {
        let mut all = lock(&self.0);
        for (name, path) in named_paths(env) {
            let known = all.iter().position(|it| it.1 == path && it.0 == name).and_then(|at| all.remove(at));
            let is_new = known.is_none();
            all.push_back(known.unwrap_or_else(|| (name.into(), path.into())));
            while is_new && all.iter().map(|it| it.0.len() + it.1.len() + 8).sum::<usize>() > MAX_BYTES {
                all.pop_front();
            }
        }
    }

    /// Gives a cell those that its own variables lack, and says whether any is new to it.
    pub fn add_to(&self, spec: &mut Spec) -> bool {
        let (all, own) = (lock(&self.0), Vec::from_iter(named_paths(&spec.policy.env)));
        let others = || all.iter().filter(|(name, path)| !own.contains(&(name, path)));
        let any_new = others().any(|it| !spec.wanted.contains(it));
        if any_new {
            spec.wanted = others().cloned().collect();
        }
        any_new
    }
}
