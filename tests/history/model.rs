//! Random steps, rewinds and forks, against what each point was seen to hold.

use super::place::*;
use crate::branches::random::script;
use crate::harness::*;

const GIT: [&str; 6] = [
    "git add -A; git commit -qm step",
    "git add a",
    "git stash -qu",
    "git reset -q --hard",
    "git switch -qC topic",
    "git gc -q",
];
const SETUP: &str =
    "rm a; mkdir -p a/a b/c mine; echo 1 | tee a/a/a a/a/b a/b b/a b/c/c c mine/0; echo b/c >>.gitignore";

/// Rewinds to random points, or for `forks` goes on in a fork of one. The owner's files are in `mine`.
fn explore(place: &Place, seed: u64, forks: bool) {
    let (random, sandbox) = (&mut StdRng::seed_from_u64(seed), place.sandbox);
    let (mut flags, mut points) =
        (if place.is_branch { "--branch b" } else { "--history" }.to_owned(), Vec::new());
    // The agent's git would take the owner's files along, and a fork does not get them.
    let has_owner = seed % 2 == 1;
    let look = |flags: &str| {
        let seen = sandbox.ctl_sh(&format!("{flags} run"), LOOK).ok();
        Vec::from_iter(seen.lines().filter(|it| forks || !it.contains("mine/")).map(String::from))
    };
    let mut owners = 0;
    for n in 0..12 {
        let id = format!("step-{n}");
        match random.random_range(0..10) {
            0 => sandbox.restart(),
            1 if has_owner => {
                owners += 1;
                sandbox.tree.write(format!("mine/{owners}"), "owner\n");
                sandbox.tree.write("mine/0", format!("{owners}\n"));
            }
            2..=4 if !points.is_empty() => {
                let (point, wanted): &(String, Vec<String>) = &points.choose(random).cloned().unwrap();
                if forks {
                    sandbox
                        .ctl(&format!("branch create f{n} --from {}@{point}", &flags["--branch ".len()..]))
                        .ok();
                    (flags, points) = (format!("--branch f{n}"), Vec::new());
                } else {
                    sandbox.ctl(&format!("{flags} --id {id} rewind {point}")).ok();
                    points.push((id, wanted.clone()));
                }
                assert_eq!(look(&flags), *wanted, "seed {seed}, step {n}, at {point}");
            }
            _ => {
                let git = GIT.choose(random).filter(|_| !has_owner && random.random_bool(0.5));
                let line = format!("{}; {}; true", script(random, 4), git.unwrap_or(&"true"));
                sandbox.ctl_sh(&format!("{flags} --id {id} run"), &line).ok();
                points.push((id, look(&flags)));
            }
        }
    }
    if let Some(name) = flags.strip_prefix("--branch ") {
        let of_agent =
            |lines: Vec<String>| Vec::from_iter(lines.into_iter().filter(|it| !it.contains("mine/")));
        let wanted = of_agent(look(&flags));
        sandbox.ctl(&format!("branch commit {name}")).ok();
        assert_eq!(
            of_agent(sandbox.tree.sh(LOOK).lines().map(String::from).collect()),
            wanted,
            "seed {seed}"
        );
    }
    let kept = sandbox.tree.sh("ls mine | wc -l; cat mine/0");
    assert_eq!(kept, format!("{}\n{}\n", owners + 1, owners.max(1)), "seed {seed}");
}

fn each_seed(is_branch: bool, forks: bool) {
    for seed in 0..setting("EXECD_TEST_SEEDS", 3) {
        each_user(|sandbox| explore(&Place::new(sandbox, SETUP, is_branch), seed, forks));
    }
}

#[test]
fn a_rewind_in_place_gives_what_its_point_held() {
    each_seed(false, false);
}

#[test]
fn a_rewind_on_a_branch_gives_what_its_point_held_and_that_is_committed() {
    each_seed(true, false);
}

#[test]
fn a_fork_at_any_depth_holds_what_its_point_held_and_that_is_committed() {
    each_seed(true, true);
}
