//! The owner saves, or runs git, at each system call of a change.

use super::crash::build_killer;
use super::*;

const OLD: &str = "old\n";
const SAVED: &str = "own\n";
const PATCH: &str = "\
--- a/a\n+++ b/a\n@@ -1 +1 @@\n-old\n+new\n\
--- a/dir/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n\
--- /dev/null\n+++ b/made\n@@ -0,0 +1 @@\n+new\n\
--- a/z\n+++ b/z\n@@ -1 +1 @@\n-old\n+new\n";

/// An execd that stops before each system call that changes a file.
struct Stepped {
    execd: Lone<Wire>,
    stopped: File,
    go: File,
}

impl Stepped {
    fn start(sandbox: &Sandbox) -> Option<Self> {
        build_killer(sandbox).then_some(())?;
        assert!(sandbox.outside.succeeds("mkfifo stopped go"));
        let open = |name| File::options().read(true).write(true).open(sandbox.outside.path(name)).unwrap();
        let it =
            Self { stopped: open("stopped"), go: open("go"), execd: under(sandbox, &["./kill_at", "-1"]) };
        it.run(Hello {}.into(), |_| {});
        Some(it)
    }

    /// Calls `at` with the number of each stop. Gives the error, and the number of stops.
    fn run(&self, action: Action, mut at: impl FnMut(usize)) -> (Option<Error>, usize) {
        std::thread::scope(|scope| {
            let reply = scope.spawn(|| self.execd.try_send(&fresh_id(), action).unwrap());
            let (mut stops, mut call) = (0, [0]);
            while call != *b"s" {
                (&self.stopped).read_exact(&mut call).unwrap();
                at(stops);
                (&self.go).write_all(&call).unwrap();
                stops += 1;
            }
            (reply.join().unwrap().error().cloned(), stops)
        })
    }
}

type Save = fn(&Tree, &str);

const SAVES: [(&str, Save); 3] = [
    ("by rename", |tree, path| {
        tree.write("../saving", SAVED);
        tree.mkdir(Path::new(path).parent().unwrap());
        fs::rename(tree.path("../saving"), tree.path(path)).unwrap();
    }),
    ("in place", |tree, path| {
        tree.mkdir(Path::new(path).parent().unwrap());
        fs::write(tree.path(path), SAVED).unwrap();
    }),
    ("by appending", |tree, path| {
        tree.mkdir(Path::new(path).parent().unwrap());
        let mut file = File::options().create(true).append(true).open(tree.path(path)).unwrap();
        file.write_all(SAVED.as_bytes()).unwrap();
    }),
];

/// Saves on another thread, and returns once that is done or waits for execd's lease.
fn begin_save(save: Save, tree: &Tree, path: &'static str) -> std::thread::JoinHandle<()> {
    let (inode, tree) = (tree.path(path).metadata().map_or(0, |it| it.ino()), tree.clone());
    let saving = std::thread::spawn(move || save(&tree, path));
    let is_waited_for = |lock: &str| lock.contains("BREAKING") && lock.contains(&format!(":{inode} "));
    eventually("the save is made", || {
        saving.is_finished() || fs::read_to_string("/proc/locks").unwrap().lines().any(is_waited_for)
    });
    saving
}

fn reset(tree: &Tree) {
    for path in tree.root.read_dir().unwrap().map(|it| it.unwrap().path()) {
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
    let root = execd_tree::Root::open(&tree.root).unwrap();
    for path in ["a", "dir/gone", "z"] {
        tree.write(path, OLD);
        // A save must differ from this in its time, however coarse the clock.
        File::open(tree.path(path)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        // A child that another test is starting holds our descriptors until its exec, and would pass for a writer.
        eventually("the file is closed", || !root.is_being_written(path.as_ref()));
    }
    give_another_group(tree, "a");
}

fn patch() -> Action {
    crate::harness::patch(PATCH).into()
}

#[test]
fn a_save_at_any_moment_of_a_change_survives_it() {
    each_user(|sandbox| {
        let (Some(execd), tree) = (Stepped::start(sandbox), &sandbox.tree) else { return };
        for (action, path) in [
            (patch(), "z"),
            (patch(), "dir/gone"),
            (patch(), "made"),
            (edit("z", "old", "new").into(), "z"),
            (edit("a", "old", "new").into(), "a"),
            (Write { only_if: holding(OLD), ..write("z", "new\n") }.into(), "z"),
            (write("z", "new\n").into(), "z"),
            (overwrite("a", "z").into(), "z"),
            (remove("z").into(), "z"),
            (remove_all("dir").into(), "dir/gone"),
            (remove_all("dir").into(), "dir/added"),
        ] {
            let without_it = || {
                let mut all = tree.snapshot();
                all.retain(|other, _| !Path::new(path).starts_with(other));
                all
            };
            reset(tree);
            let old = without_it();
            let (error, stops) = execd.run(action.clone(), |_| {});
            assert_eq!(error, None);
            let new = without_it();
            for (how, save) in SAVES {
                let mut refused = 0;
                for stop in 0..stops {
                    reset(tree);
                    let mut saving = None;
                    let (error, _) = execd.run(action.clone(), |at| {
                        saving = saving.take().or_else(|| (at == stop).then(|| begin_save(save, tree, path)))
                    });
                    saving.unwrap().join().unwrap();
                    let case = format!("{} and {path} saved {how} at {stop}: {error:?}", action.name());
                    assert!(
                        fs::read_to_string(tree.path(path)).is_ok_and(|it| it.ends_with(SAVED)),
                        "{case}"
                    );
                    assert_eq!(&without_it(), if error.is_some() { &old } else { &new }, "{case}");
                    assert!(
                        error.iter().all(|it| it.is(Code::Conflict) && it.effect() == Effect::None),
                        "{case}"
                    );
                    refused += error.iter().count();
                }
                assert!((1..stops).contains(&refused));
            }
        }
    });
}

#[test]
fn a_save_while_a_change_is_taken_back_survives_too() {
    let sandbox = &Sandbox::new(None);
    let (Some(execd), tree) = (Stepped::start(sandbox), &sandbox.tree) else { return };
    for (how, save) in SAVES {
        for path in ["a", "made", "dir/gone"] {
            for delay in 0.. {
                reset(tree);
                let (mut since, mut saving) = (None, None);
                let (error, _) = execd.run(patch(), |at| {
                    if since.is_none() && tree.has("made") {
                        since = Some(at);
                        SAVES[0].1(tree, "z");
                    }
                    if since.is_some_and(|since| at == since + delay) {
                        saving = Some(begin_save(save, tree, path));
                    }
                });
                let Some(saving) = saving else { break };
                saving.join().unwrap();
                let case = format!("{path} saved {how} {delay} calls later: {error:?}");
                assert!(
                    error.is_some() && tree.read("z") == SAVED && tree.read(path).ends_with(SAVED),
                    "{case}"
                );
                assert!(!tree.snapshot().keys().any(|it| it.to_str().unwrap().contains(".execd-")), "{case}");
            }
        }
    }
}

#[test]
fn git_sees_no_working_file_at_any_moment_of_a_change() {
    each_user(|sandbox| {
        let (Some(execd), tree) = (Stepped::start(sandbox), &sandbox.tree) else { return };
        reset(tree);
        tree.commit_all();
        let (error, _) = execd.run(patch(), |at| {
            tree.git(&["add", "-A"]);
            let seen = tree.git_text(&["status", "--short", "--untracked-files=all"]);
            assert!(!seen.contains("execd"), "at {at}: {seen}");
        });
        assert_eq!((error, tree.git(&["ls-files"])), (None, b"a\nmade\nz\n".into()));
    });
}

#[test]
fn a_file_that_is_kept_open_for_writing_is_waited_for_and_not_replaced() {
    each_user(|sandbox| {
        sandbox.tree.write("log", OLD);
        let mut log = File::options().append(true).open(sandbox.tree.path("log")).unwrap();
        let edit = ["edit", "log", "--old", "old", "--new", "new"];
        assert_has(sandbox.execctl(&edit).refused("busy"), &["open for writing"]);
        sandbox.ctl("run --defer b -- rm log").ok();
        assert_has(sandbox.ctl("branch commit b").refused("busy"), &["open for writing"]);
        log.write_all(SAVED.as_bytes()).unwrap();
        assert_eq!(sandbox.tree.read("log"), [OLD, SAVED].concat());
        // This asks for no more than rm(1) does.
        sandbox.ctl("rm log").ok();
    });
}
