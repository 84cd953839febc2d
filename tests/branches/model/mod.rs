//! An owner and two branches do random `work` between commits, updates, aborts and undos. After each step the side that
//! it changed is observed, and the `checker` says whether it should look so.
//!
//! Each round starts afresh, from a seed of its own. To run one again, give its seed and 100 steps.

mod checker;
mod work;

use self::checker::{Base, Merge, OBSERVE, State, Verdict, is_file};
use super::*;

const ROUND: u64 = 100;
const NAMES: [&str; 2] = ["x", "y"];
const INTERESTING: [&str; 9] =
    ["commit", "partial commit", "update", "undo", "followed", "merged", "replayed", "conflict", "pinned"];

type Counts = BTreeMap<&'static str, u64>;

/// What is known of a branch.
#[derive(Clone)]
struct Agent {
    state: State,
    base: Base,
    pinned: bool,
    open: bool,
    ran_git: bool,
    /// What can be undone, oldest first.
    decisions: Vec<Decision>,
}

/// A commit or an abort.
#[derive(Clone)]
struct Decision {
    base: Base,
    before: State,
    after: State,
}

struct World {
    wire: Wire,
    workspace: State,
    agents: BTreeMap<&'static str, Agent>,
    /// All that was done, as shell lines.
    steps: Vec<String>,
    counts: Counts,
    /// Runs in the workspace right after a commit.
    sabotage: &'static str,
    sandbox: Sandbox,
}

impl World {
    fn new(user: Option<u32>) -> Self {
        let sandbox = Sandbox::new(user);
        let workspace = State::parse(&sandbox.as_owner(&format!("{}; {OBSERVE}", work::START)));
        sandbox.ctl("workspace create w .").ok();
        let wire = Wire::connect(&sandbox.own_socket(), user, &[]).to("w");
        let (agents, counts) = Default::default();
        Self { wire, workspace, agents, steps: Vec::new(), counts, sabotage: "", sandbox }
    }

    fn count(&mut self, what: &'static str, more: u64) {
        *self.counts.entry(what).or_default() += more;
    }

    fn agent(&mut self, name: &str) -> &mut Agent {
        self.agents.get_mut(name).unwrap()
    }

    fn step(&mut self, random: &mut StdRng) -> Verdict {
        let (name, token) = (*NAMES.choose(random).unwrap(), format!("t{}", self.steps.len()));
        let (agent, roll) = (self.agents.get(name), random.random_range(0..100));
        let can_undo = agent.is_some_and(|it| !it.decisions.is_empty());
        match agent.filter(|it| it.open) {
            _ if roll < 30 => self.owner_does(&work::choose(random, &self.workspace, &token).0),
            None if can_undo && roll < 55 => self.undo(name),
            None => self.create(name, random.random_bool(0.3)),
            Some(agent) if roll < 76 => {
                let (line, runs_git) = work::choose(random, &agent.state, &token);
                self.agent(name).ran_git |= runs_git;
                self.agent_does(name, &line)
            }
            // Chance alone would seldom have both sides commit before they meet.
            Some(_) if roll < 81 => {
                self.agent(name).ran_git = true;
                self.agent_does(name, &work::commit_all(&format!("{token}a")))?;
                self.owner_does(&work::commit_all(&format!("{token}o")))?;
                if random.random() { self.commit(name, "") } else { self.update(name, random.random()) }
            }
            Some(_) if roll < 87 => self.commit(name, ""),
            Some(agent) if roll < 91 => {
                let work = agent.base.work(&agent.state, &self.workspace);
                let file = work.choose(random).map_or("", String::as_str);
                let dir = file.rsplit_once('/').filter(|_| random.random_bool(0.3));
                self.commit(name, dir.map_or(file, |(dir, _)| dir))
            }
            Some(_) if roll < 97 => self.update(name, random.random()),
            Some(_) if can_undo => self.undo(name),
            Some(_) => self.abort(name),
        }
    }

    fn owner_does(&mut self, line: &str) -> Verdict {
        self.steps.push(line.into());
        self.workspace = self.observe_workspace(&format!("({line}) >/dev/null 2>&1 || true"))?;
        Ok(())
    }

    fn observe_workspace(&self, first: &str) -> std::result::Result<State, String> {
        let ran = self.sandbox.command("sh").args(["-ec", &format!("{first}\n{OBSERVE}")]).run();
        let is_sound = ran.code == Some(0) && ran.stderr.is_empty();
        is_sound.then(|| State::parse(&ran.text())).ok_or(format!("in the workspace: {}", ran.stderr))
    }

    /// Runs `script` in a branch. Gives the states that it prints, and why the branch is behind.
    fn run(&self, name: &str, script: &str) -> std::result::Result<(Vec<State>, String), String> {
        let request = self.wire.request(&fresh_id(), sh(&format!("set -e; {script}")));
        let reply = self.wire.exchange(&Request { branch: name.into(), ..request });
        let behind = reply.behind.clone();
        let result = Answer::of::<Exec>(reply).map_err(|error| format!("in {name}: {error:?}"))?.result;
        let is_sound = how(&result) == How::ExitCode(0) && text(&result, true).is_empty();
        let states = || (text(&result, false).split("\n\n").map(State::parse).collect(), behind);
        is_sound.then(states).ok_or(format!("in {name}: {}", text(&result, true)))
    }

    /// Checks what the branch has followed, and then does `line` there.
    fn agent_does(&mut self, name: &str, line: &str) -> Verdict {
        self.steps.push(format!("execctl --branch {name} run -- sh -c '{line}'"));
        let then = if line == "true" {
            String::new()
        } else {
            format!("echo; ({line}) >/dev/null 2>&1 || true; {OBSERVE}")
        };
        let (mut states, behind) = self.run(name, &format!("{OBSERVE}\n{then}"))?;
        let agent = self.agents.get_mut(name).unwrap();
        if agent.pinned {
            states[0].still(&agent.state).map_err(|why| format!("in pinned {name}, {why}"))?;
        } else if !behind.is_empty() && !agent.ran_git && agent.base.changes(&agent.state).is_empty() {
            return Err(format!("{name} holds no work, and is behind: {behind}"));
        }
        let current = !agent.pinned && behind.is_empty();
        let followed = agent.base.follow([&agent.state, &states[0]], &self.workspace, current);
        let followed = followed.map_err(|why| format!("as {name} followed, {why}"))?;
        agent.state = states.pop().unwrap();
        self.count("followed", followed);
        self.count("behind", u64::from(!behind.is_empty()));
        Ok(())
    }

    /// Runs a verb of `execctl branch`, and gives its result. `None` is a conflict.
    fn ask(&mut self, words: &str) -> std::result::Result<Option<Value>, String> {
        self.steps.push(format!("execctl branch {words}"));
        let ran = self.sandbox.ctl(&format!("--json branch {words}"));
        if ran.stderr.starts_with("error[conflict]") {
            self.steps.push(format!("# {}", ran.stderr.lines().next().unwrap()));
            self.count("conflict", 1);
            return Ok(None);
        } else if ran.code != Some(0) {
            return Err(ran.stderr);
        }
        let result = ran.json().as_object().unwrap().values().find(|it| it.is_object()).unwrap().clone();
        self.count("merged", number(&result["merged"]["count"]));
        self.count("replayed", number(&result["merged"]["replayed"]));
        Ok(Some(result))
    }

    fn create(&mut self, name: &'static str, pinned: bool) -> Verdict {
        self.ask(&format!("create {name}{}", if pinned { " --pinned" } else { "" }))?;
        let (state, base) = (self.workspace.clone(), Base::of(&self.workspace));
        self.agents
            .insert(name, Agent { state, base, pinned, open: true, ran_git: false, decisions: Vec::new() });
        self.count(if pinned { "pinned" } else { "following" }, 1);
        Ok(())
    }

    /// Looks at the workspace after `theirs` was to be merged into it, and gives what it was before.
    fn check_landing(
        &mut self,
        base: &Base,
        theirs: &State,
        only: &str,
        landed: bool,
    ) -> std::result::Result<State, String> {
        let now = self.observe_workspace(&format!("{}\n{FSCK}", self.sabotage))?;
        let merge = Merge {
            base,
            ours: &self.workspace,
            theirs,
            only,
            is_update: false,
            scratch: &self.sandbox.outside,
        };
        let checked =
            if landed { merge.gave(&now, &[], |_| false) } else { was_rightly_refused(&merge, &now) };
        checked.map_err(|why| format!("in the workspace, {why}"))?;
        Ok(std::mem::replace(&mut self.workspace, now))
    }

    fn commit(&mut self, name: &str, only: &str) -> Verdict {
        let result = self.ask(&format!("commit {name} {only}"))?;
        let Agent { base, state, .. } = self.agent(name).clone();
        let before = self.check_landing(&base, &state, only, result.is_some())?;
        if let Some(result) = result {
            self.count(if only.is_empty() { "commit" } else { "partial commit" }, 1);
            let after = self.workspace.clone();
            let agent = self.agent(name);
            agent.decisions.push(Decision { base, before, after });
            agent.open = number(&result["remaining"]) > 0;
            agent.base.committed(&state, only);
            if !agent.open {
                let (base, all) = (agent.base.clone(), self.workspace.clone());
                let rest = Merge {
                    base: &base,
                    ours: &all,
                    theirs: &state,
                    only: "",
                    is_update: false,
                    scratch: &self.sandbox.outside,
                };
                return rest
                    .gave(&all, &[], |key| !is_file(key))
                    .map_err(|why| format!("{name} is closed, but {why}"));
            }
        }
        self.agent_does(name, "true")
    }

    fn abort(&mut self, name: &str) -> Verdict {
        self.ask(&format!("abort {name}"))?;
        self.observe_workspace("")?.still(&self.workspace)?;
        let (before, after) = (self.workspace.clone(), self.workspace.clone());
        let agent = self.agent(name);
        agent.decisions.push(Decision { base: agent.base.clone(), before, after });
        agent.open = false;
        self.count("abort", 1);
        Ok(())
    }

    fn undo(&mut self, name: &str) -> Verdict {
        let undone = self.ask(&format!("undo {name}"))?.is_some();
        let Decision { base, before, after } = self.agent(name).decisions.last().unwrap().clone();
        self.check_landing(&Base::of(&after), &before, "", undone)?;
        let agent = self.agents.get_mut(name).unwrap();
        if undone {
            agent.decisions.pop();
            if agent.open {
                agent.base.undone(&base, [&before, &after, &self.workspace]);
            } else {
                (agent.base, agent.open) = (base, true);
            }
            self.count("undo", 1);
        }
        if self.agent(name).open { self.agent_does(name, "true") } else { Ok(()) }
    }

    fn update(&mut self, name: &str, markers: bool) -> Verdict {
        let result = self.ask(&format!("update {name}{}", if markers { " --markers" } else { "" }))?;
        self.observe_workspace("")?
            .still(&self.workspace)
            .map_err(|why| format!("in the workspace, {why}"))?;
        let Agent { base, state, .. } = self.agent(name).clone();
        let (workspace, scratch) = (self.workspace.clone(), self.sandbox.outside.clone());
        let merge = Merge {
            base: &base,
            ours: &state,
            theirs: &workspace,
            only: "",
            is_update: true,
            scratch: &scratch,
        };
        let Some(result) = result else {
            return was_rightly_refused(&merge, &state).and_then(|()| self.agent_does(name, "true"));
        };
        let list =
            |field: &str| serde_json::from_value::<Vec<String>>(result[field].clone()).unwrap_or_default();
        let (marked, unresolved, set_aside) =
            (list("marked"), list("unresolved"), result["set_aside"].is_string());
        self.steps.push(format!("# {result}"));
        let is_clean = !set_aside && marked.is_empty() && unresolved.is_empty();
        if !(is_clean || (markers && merge.is_at_stake())) {
            return Err("it left conflicts, with nothing at stake or unasked".into());
        }
        let now = self.run(name, &format!("{FSCK}; {OBSERVE}"))?.0.remove(0);
        // A directory that the workspace has deleted stays whole around an unresolved path.
        let is_unresolved = |key: &str| {
            unresolved.iter().map(|path| Path::new(".").join(path)).any(|path| {
                let is_deleted = |dir: &&Path| state.has_dir(dir) && !workspace.has_dir(dir);
                Path::new(key).starts_with(path.ancestors().filter(is_deleted).last().unwrap_or(&path))
            })
        };
        let checked = match set_aside {
            // Git's state is then the workspace's, and only the files are merged.
            true => Merge { ours: &state.with_git_of(&now), ..merge }
                .gave(&now, &marked, |key| is_unresolved(key) || !key.starts_with("./")),
            false => {
                Merge { ours: &base.carry(&state, &workspace), ..merge }.gave(&now, &marked, is_unresolved)
            }
        };
        checked.map_err(|why| format!("in {name}, {why}"))?;
        let agent = self.agent(name);
        agent.base.advance(&workspace, |key| !is_unresolved(key));
        agent.state = now;
        self.count("update", 1);
        self.count("marked", marked.len() as u64);
        self.count("set aside", set_aside.into());
        match marked.is_empty() {
            true => Ok(()),
            false => self.agent_does(name, &format!(r#"sed -i "/^[<=>|]/d" {}"#, marked.join(" "))),
        }
    }
}

const FSCK: &str = "git fsck --no-dangling --no-progress >&2";

fn was_rightly_refused(merge: &Merge, now: &State) -> Verdict {
    now.still(merge.ours).map_err(|why| format!("after a refusal, {why}"))?;
    merge.is_at_stake().then_some(()).ok_or("there was a conflict with nothing at stake".into())
}

/// JSON has a large number as a string, and leaves out 0.
fn number(value: &Value) -> u64 {
    value.as_str().map_or(0, |digits| digits.parse().unwrap())
}

#[test]
fn no_edit_is_lost_or_brought_back() {
    let (first, steps) = (setting("EXECD_BRANCH_SEED", 0), setting("EXECD_BRANCH_STEPS", 4 * ROUND));
    let (mut counts, mut failures) = (Counts::new(), Vec::new());
    for seed in first..first + steps.div_ceil(ROUND) {
        let mut world = World::new((is_root() && seed % 2 == 1).then_some(ORDINARY));
        let random = &mut StdRng::seed_from_u64(seed);
        if let Err(why) = (0..ROUND).try_for_each(|_| world.step(random).map(|()| world.count("steps", 1))) {
            println!("seed {seed}:\n{}\nFAILED seed {seed}: {why}\n", world.steps.join("\n"));
            failures.push(seed);
        }
        world.counts.into_iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    println!("{counts:?}");
    assert!(failures.is_empty(), "these seeds failed: {failures:?}");
    let happened = |what| counts.get(what).is_some_and(|count| *count > 0);
    assert!(steps <= ROUND || INTERESTING.iter().all(happened), "too little happened");
}

#[test]
fn the_checker_catches_an_edit_that_is_lost_or_brought_back() {
    for (sabotage, caught) in [
        ("", None),
        ("sed -i /agents/d a/f", Some(r#"./a/f lost ["agents"]"#)),
        ("sed -i /owners/d a/f", Some(r#"./a/f lost ["owners"]"#)),
        ("sed -i '7a a/f.8' a/f", Some(r#"./a/f brought back ["a/f.8"]"#)),
        ("mkdir -p c; git show HEAD~1:c/f > c/f", Some("./c/f brought back")),
        ("git update-ref HEAD HEAD~1", Some(r#"log/main lost "gone c/f""#)),
    ] {
        let mut world = World::new(None);
        world.create("x", false).unwrap();
        world.agent_does("x", r#"sed -i "8d; 1a agents" a/f; rm c/f; git commit -m "gone c/f" c/f"#).unwrap();
        world.owner_does("echo owners >> a/f").unwrap();
        world.sabotage = sabotage;
        match (world.commit("x", ""), caught) {
            (Err(why), Some(caught)) => assert_has(&why, &[caught]),
            (verdict, caught) => assert_eq!(verdict.err().as_deref(), caught, "{sabotage}"),
        }
    }
}
