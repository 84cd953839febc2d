//! Rebuild and repair, with kill -9 at every step of the journal.

use super::*;

/// The workspace `w` with an id on record and a file in its private home, and a rebuild that shows it more.
struct Scene {
    host: Served,
    data: Tree,
    rebuild: Rebuild,
}

impl Scene {
    fn new(user: Option<u32>) -> Self {
        let host = Served::by(user);
        let data = host.outside.mkdir("data");
        data.write("shown", "");
        host.with_workspace().call_as("before", Self::command()).unwrap();
        let rebuild = Rebuild { policy: Some(reading(&data)), fresh_home: true, ..rebuild("w") };
        Self { host, data, rebuild }
    }

    fn command() -> Exec {
        sh("echo >> runs; touch ~/old")
    }

    fn wire(&self) -> Wire {
        self.host.connect().to("w")
    }

    /// Has the host die at a step of the rebuild.
    fn cut_off(&mut self, step: &str) {
        println!("dying at {step}");
        self.host.kill();
        self.host.start_doomed(step);
        self.wire().send("it", self.rebuild.clone());
        assert_eq!(self.host.ended().code(), None);
    }

    /// Whether the replacement is in place. It must be wholly that or the source, with files and ids kept.
    #[track_caller]
    fn is_replaced(&self) -> bool {
        let wire = self.wire();
        let seen = wire.sh(&format!("ls ~/old {}/shown 2>&- | sed 's,.*/,,'", path_str(&self.data)));
        let replaced = wire.describe().policy_revision == 2;
        assert_eq!(seen, if replaced { "shown\n" } else { "old\n" });
        assert!(wire.call_as("before", Self::command()).unwrap().replayed);
        assert_eq!(self.host.tree.read("runs"), "\n");
        replaced
    }

    fn journal(&self) -> PathBuf {
        self.host.folders().iter().map(|folder| folder.join("rebuild.json")).find(|it| it.exists()).unwrap()
    }

    #[track_caller]
    fn assert_tidy(&self) {
        let folder = fs::read_dir(&self.host.folders()[0]).unwrap();
        let names: Vec<_> = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        let count = |start| names.iter().filter(|name| name.starts_with(start)).count();
        assert_eq!((count("home"), count("rebuild"), count("scratch")), (1, 0, 0), "{names:?}");
    }

    /// Puts a copy in the place of the workspace's directory.
    fn replace_directory(&self) {
        fs::rename(&self.host.tree.root, self.host.outside.path("original")).unwrap();
        self.host.outside.write("work/runs", "\n");
    }
}

#[test]
fn rebuild_changes_the_policy_and_keeps_files_ids_and_home() {
    each_host(|host| {
        let (wire, data) = (host.with_workspace(), host.outside.mkdir("data"));
        data.write("file", "data ");
        host.outside.symlink("link", "data");
        let link = host.outside.path("link").into_os_string().into_string().unwrap();
        wire.sh("echo home > ~/file");
        let before = wire.describe();
        start_counted(&wire, &host.tree);
        let rebuild = |flags: &[&str]| host.execctl(&[&["workspace", "rebuild", "w"], flags].concat()).ok();
        let seen = || wire.sh(&format!("cat {link}/file ~/file; true"));

        rebuild(&["--allow-read", &link]);
        assert!(wire.answer::<Exec>("it").unwrap().result.ending.unwrap().killed && !is_alive(before.pid));
        assert_eq!(seen(), "data home\n");
        rebuild(&["--fresh-home"]);
        assert_eq!(seen(), "data ");
        rebuild(&["--default-policy"]);
        assert_eq!(seen(), "");
        let after = wire.describe();
        assert_eq!((after.incarnation, after.policy_revision), (before.incarnation, 3));
        assert!(wire.call_as("it", counted()).unwrap().replayed);
    });
}

#[test]
fn a_replacement_that_does_not_work_leaves_the_source_running() {
    let scene = Scene::new(None);
    let wire = scene.wire();
    let before = wire.describe();
    refused(wire.call(Rebuild { backend: "unheard-of".into(), ..rebuild("w") }), Code::Unsupported);
    // The request is sound, and only building the cell fails.
    let folder = Tree { root: scene.host.folders().remove(0), owner: None };
    folder.write("scratch/journal", "in the way");
    refused(wire.call_as("it", scene.rebuild.clone()), Code::Io);
    assert_eq!(wire.describe(), before);
    assert!(!scene.is_replaced());
    scene.assert_tidy();
    assert!(!wire.call_as("it", scene.rebuild.clone()).unwrap().replayed);
    assert!(scene.is_replaced());
}

/// Only a debug build dies at a named step.
#[cfg(debug_assertions)]
mod killed {
    use super::*;

    fn repair(keep: Keep) -> Repair {
        Repair { name: "w".into(), keep: keep.into() }
    }

    #[test]
    fn at_any_step_it_leaves_the_source_or_the_replacement() {
        let steps = ["planned", "tried", "proved", "stopped", "launched", "recorded", "cleared"];
        let users = [None, is_root().then_some(ALICE)];
        for ((place, step), user) in steps.into_iter().enumerate().zip(users.into_iter().cycle()) {
            let (mut scene, proved) = (Scene::new(user), place >= 2);
            scene.cut_off(&format!("rebuild:{step}"));
            scene.host.start();
            assert_eq!(scene.is_replaced(), proved);
            scene.assert_tidy();
            assert_eq!(scene.wire().call_as("it", scene.rebuild.clone()).unwrap().replayed, proved);
            assert!(scene.is_replaced());
        }
    }

    #[test]
    fn recovery_can_be_killed_at_every_step_too() {
        let mut scene = Scene::new(None);
        scene.cut_off("rebuild:proved");
        for step in ["stopped", "launched", "recorded", "cleared"] {
            let mut command = scene.host.serve();
            assert_eq!(to_end(command.env("EXECD_CRASH_AT", format!("rebuild:{step}"))).code, None);
        }
        scene.host.start();
        assert!(scene.is_replaced());
        scene.assert_tidy();
        assert_eq!(scene.wire().log().iter().filter(|entry| entry.action == "rebuild").count(), 1);
    }

    #[test]
    fn a_replacement_that_failed_in_place_gives_way_to_the_source() {
        let mut scene = Scene::new(None);
        let obstacle = scene.host.folders()[0].join("home-2");
        fs::write(&obstacle, "in the way").unwrap();
        scene.cut_off("rebuild:failed");
        // It would work now, and must not be tried unasked.
        fs::remove_file(obstacle).unwrap();
        scene.host.start();
        assert!(!scene.is_replaced());
        scene.assert_tidy();
    }

    #[test]
    fn on_another_directory_it_waits_for_repair_to_choose() {
        for (keep, replaced) in [("current", false), ("replacement", true)] {
            let mut scene = Scene::new(None);
            scene.cut_off("rebuild:stopped");
            scene.replace_directory();
            scene.host.start();
            let (host, wire) = (&scene.host, scene.wire());
            assert!(refused(wire.call(read("runs")), Code::WrongPhase).next.contains("workspace repair w"));
            refused(wire.call(start("w")), Code::WrongPhase);
            refused(wire.call(rebuild("w")), Code::WrongPhase);
            let shown = host.ctl("workspace repair w").ok();
            assert_has(&shown, &["inode", &format!("w --keep {keep}")]);
            assert_eq!(wire.describe().phase(), Phase::NeedsRepair);

            assert!(
                host.execctl(&["workspace", "repair", "w", "--keep", keep]).ok().ends_with("w is running\n")
            );
            assert_eq!(scene.is_replaced(), replaced);
            scene.assert_tidy();
            assert!(host.ctl("workspace repair w").ok().contains("nothing to repair"));
        }
    }

    #[test]
    fn putting_the_directory_back_lifts_the_refusal_even_after_a_stop() {
        let mut scene = Scene::new(None);
        scene.cut_off("rebuild:proved");
        scene.replace_directory();
        scene.host.start();
        let wire = scene.wire();
        wire.await_phase(Phase::NeedsRepair);
        wire.call(stop("w")).unwrap();
        fs::remove_dir_all(&scene.host.tree.root).unwrap();
        fs::rename(scene.host.outside.path("original"), &scene.host.tree.root).unwrap();
        wire.call(start("w")).unwrap();
        assert!(scene.is_replaced());
    }

    #[test]
    fn a_journal_that_does_not_fit_is_refused_until_repair() {
        type Spoil = fn(&mut Value);
        let spoilers: [(&str, Spoil); 3] = [
            ("cannot be read", |journal| *journal = "nonsense".into()),
            ("newer", |journal| journal["source"]["version"] = 999.into()),
            ("neither", |journal| journal["source"]["hash"] = "another's".into()),
        ];
        let mut scene = Scene::new(None);
        for (why, spoil) in spoilers {
            scene.cut_off("rebuild:proved");
            let mut journal = serde_json::from_slice(&fs::read(scene.journal()).unwrap()).unwrap();
            spoil(&mut journal);
            fs::write(scene.journal(), journal.to_string()).unwrap();
            scene.host.start();
            let wire = scene.wire();
            assert!(wire.call(repair(Keep::Unspecified)).unwrap().evidence[0].contains(why));
            wire.call(repair(Keep::Current)).unwrap();
            assert!(!scene.is_replaced());
        }
    }

    #[test]
    fn one_workspaces_journal_is_nothing_to_another() {
        let mut scene = Scene::new(None);
        scene.cut_off("rebuild:proved");
        scene.replace_directory();
        let (path, journal) = (scene.journal(), fs::read(scene.journal()).unwrap());
        scene.host.start_doomed("rebuild:stopped");
        scene.host.neighbour("other").send("other", rebuild("other"));
        scene.host.ended();
        scene.host.start();
        let wire = scene.wire();
        assert!(wire.call_as("other", rebuild("other")).unwrap().replayed);
        wire.call(destroy("other")).unwrap();
        wire.call(Gc::default()).unwrap();
        assert_eq!(fs::read(path).unwrap(), journal);
        // Destroy is a way out as well.
        wire.call(destroy("w")).unwrap();
        assert_eq!(scene.host.folders().len(), 0);
    }
}
