//! The `follow` action: an `update` that comes by itself, before each action on a branch.
//!
//! It takes only what needs no merge, and takes nothing if the branch's files and its git state would then disagree.

use execd_proto::{Call, Digest, Follow, FollowResult, Reply, Result, fresh_id};
use execd_tree::Receipt;
use execd_tree::snapshot::Origin;

use super::apply::{retry_races, some_of};
use super::base::Base;
use super::capture::workspace::ignored_in;
use super::merge::caches::last_built_ns;
use super::merge::{Fate, Item, Plan};
use super::repository::{Direction, Role, role};
use super::service::State;
use super::update::{
    MIDWAY, await_git, hide, land, outdate_builds, plan, see_live_layer, starts_operation, tidy, work,
};
use super::view::{now_ns, stable_ns};

const GIT_AT_WORK: &str = "git is at work in the workspace";

/// Where a branch stands since its last follow.
#[derive(Default)]
pub(super) struct Standing {
    /// Why it lacks some of the workspace's changes, or nothing.
    pub behind: String,
    /// The branch has changed since, so what was in the way may be gone.
    pub may_retry: bool,
    /// When the follow began that asked for the overlay's cache to be dropped.
    asked_ns: i64,
}

/// The answer to a follow, if that takes no work.
pub(super) fn follow_quietly(state: &State) -> Option<FollowResult> {
    let (State { base, follower, standing, .. }, since) = (state, stable_ns());
    let is_quiet = follower.is_quiet() && (follower.pending.is_empty() || !standing.may_retry);
    is_quiet.then(|| {
        base.advance(since.max(base.since()));
        FollowResult { stale: false, behind: standing.behind.clone() }
    })
}

pub(super) fn follow(state: &mut State, Follow { dropped }: Follow) -> Result<FollowResult> {
    let base = &*state.base.clone();
    if dropped {
        state.follower.is_stale = false;
        see_live_layer(state, state.standing.asked_ns, false)?;
    } else {
        let is_idle = state.follower.is_new || await_git(base);
        state.standing.asked_ns = now_ns();
        state.follower.poll(base);
        if state.follower.is_stale {
            return Ok(FollowResult { stale: true, behind: String::new() });
        } else if !is_idle && state.follower.is_dirty() {
            return Ok(FollowResult { stale: false, behind: GIT_AT_WORK.into() });
        }
    }
    if dropped && state.follower.is_dirty() && !state.follower.is_new && !await_git(base) {
        return Ok(FollowResult { stale: false, behind: GIT_AT_WORK.into() });
    }
    state.standing.may_retry = true;
    let taken = retry_races(|| take_what_is_clean(state));
    if dropped && !base.view.is_pinned {
        outdate_builds(state, || last_built_ns(&base.view.workspace));
    }
    tidy(state);
    state.follower.watch_live(base);
    state.follower.is_new = false;
    state.standing = Standing { behind: taken?, ..Standing::default() };
    Ok(FollowResult { stale: false, behind: state.standing.behind.clone() })
}

/// Returns why the branch is behind, or nothing.
fn take_what_is_clean(state: &mut State) -> Result<String> {
    let base = &*state.base.clone();
    let mut plan = plan(state, Direction::Follow)?;
    for item in plan.items.values_mut().filter(|it| matches!(it.fate, Fate::Combine { .. })) {
        item.conflict.get_or_insert_default();
    }
    let mut unmerged = plan.leave_out_conflicts(|_| true);
    let ignore = ignored_in(&base.view.workspace);
    unmerged.retain(|path| ignore.top(path, false).is_none());

    let both_changed = format!("both it and the workspace have changed {}", some_of(&unmerged));
    let stays = if !plan.git.conflicts.is_empty() {
        Some("both it and the workspace have changed git's state".into())
    } else if (plan.git.switched || starts_operation(base, &plan)) && !work(state)?.is_empty() {
        let is_midway = starts_operation(base, &plan);
        Some(if is_midway { MIDWAY } else { "the workspace has switched to another git branch" }.into())
    } else {
        // The branch's next `git commit -a` would revert what the owner has committed there.
        (plan.git.moved && !unmerged.is_empty()).then(|| both_changed.clone())
    };
    if let Some(why) = stays {
        hide_additions(base, &plan);
        return base.save().map(|()| why);
    }
    let id = fresh_id();
    let reply = Reply::new(id.clone(), "follow", Follow::wrap(FollowResult::default()));
    let receipt =
        Receipt { id: id.clone(), digest: Digest::of(&Follow::default().into()), reply: Some(reply) };
    if land(state, &plan, Vec::new(), |_| Ok(receipt))? {
        state.branch_journal.forget(&id);
    }
    let unshown = Vec::from_iter(&state.follower.unshown);
    Ok(match (unmerged.is_empty(), unshown.is_empty()) {
        (false, _) => both_changed,
        (_, false) => format!("it lacks what is too large to copy: {}", some_of(&unshown)),
        _ => String::new(),
    })
}

/// Takes the workspace's new entries out of a branch that stays behind, where they show through. The base lacks them too,
/// so this is no change of the branch's, and a later follow brings them.
fn hide_additions(base: &Base, plan: &Plan) {
    let is_added = |it: &&Item| {
        it.delta.base == Origin::Absent && !it.is_implied && role(&it.delta.path) != Role::Object
    };
    let shown = plan.items.values().filter(is_added).filter(|it| base.view.shows_through(&it.delta.path));
    for Item { delta, found, .. } in shown.collect::<Vec<_>>().into_iter().rev() {
        hide(base, &delta.path, found.is_some_and(|it| it.is_dir()));
    }
}
