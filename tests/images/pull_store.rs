//! The store: sharing, interruptions, progress, and several users.

use super::rig::*;
use super::rig_registry::*;
use crate::harness::*;

fn base() -> Layer {
    Layer::new().file("large", noise(5 << 20))
}

fn on_base(word: &str) -> TestImage {
    TestImage::new([base(), Layer::new().file("word", word)], json!({}))
}

/// Waits until this many pulls have been handed their layers.
fn until_pulling(host: &impl Execctl, pulls: usize) {
    eventually("the pulls have stalled", || {
        let listed = host.ctl("--json image list").json()["list_images"]["pulls"].take();
        listed.as_array().is_some_and(|all| all.len() == pulls && all.iter().all(|it| it["layers"] == 1))
    });
}

fn image_process(host: u32) -> Option<u32> {
    let is_it =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "execd-image\n");
    children(host).into_iter().map(|it| it as u32).find(is_it)
}

#[test]
fn a_layer_is_fetched_and_stored_once_and_goes_with_its_last_image() {
    let (sandbox, (registry, release)) = (&Sandbox::new(None), Registry::stalling());
    let names = ["one", "two"].map(|tag| registry.push(tag, &on_base(tag)));
    let pulls = [0, 1, 0].map(|it| sandbox.spawn(&format!("image pull {}", names[it])));
    until_pulling(sandbox, 2);
    drop(release);
    pulls.into_iter().for_each(|it| drop(finish(it).ok()));
    assert_eq!(registry.take_for(&on_base("").layers[0]).len(), 1);
    let stored = Stored::of(sandbox);
    let inode = |tag| stored.tree(&on_base(tag).id()).path("large").metadata().unwrap().ino();
    assert_eq!((inode("one"), stored.counts()), (inode("two"), [2, 2, 3, 0]));

    registry.push("one", &on_base("moved"));
    assert_eq!(pulled(sandbox, &names[0]).read("word"), "moved");
    assert_eq!((registry.take_for(&on_base("").layers[0]).len(), stored.counts()), (0, [2, 2, 3, 0]));
    for (name, left) in names.iter().zip([[1, 1, 2, 0], [0; 4]]) {
        sandbox.execctl(&["image", "rm", name]).ok();
        assert_eq!(stored.counts(), left);
    }
}

#[test]
fn a_pull_that_is_cut_off_leaves_nothing_half_there() {
    each_host(|host| {
        let (registry, release) = Registry::stalling();
        let (pull, stored) =
            (format!("image pull {}", registry.push("1", &on_base("1"))), Stored::of(&host.sandbox));
        for victim in ["caller", "process", "host"] {
            let caller = host.spawn(&pull);
            until_pulling(host, 1);
            let process = image_process(host.pid()).unwrap();
            match victim {
                "caller" => signal(caller.id(), Signal::INT),
                "process" => signal(process, Signal::KILL),
                _ => {
                    freeze(caller.id());
                    host.kill_and_start();
                    signal(caller.id(), Signal::KILL);
                }
            }
            let ran = finish(caller);
            assert!(victim != "process" || ran.stderr.contains("killed by signal 9"), "{ran:?}");
            eventually("the process has ended", || !is_alive(process));
            assert_eq!(names(host), [""; 0]);
            // The small layer is whole, and is kept for the next attempt.
            eventually("the scraps are gone", || stored.counts() == [0, 0, 1, 0]);
            assert_has(&host.ctl("gc").ok(), &["the layer"]);
            assert_eq!(stored.0.sh("find . -mindepth 2"), "");
        }
        drop(release);
        host.ctl(&pull).ok();
        assert!(fs::read(stored.tree(&on_base("1").id()).path("large")).unwrap() == noise(5 << 20));
    });
}

#[test]
fn a_pull_goes_on_while_any_caller_waits_and_nothing_is_deleted_under_it() {
    let (sandbox, (registry, release)) = (&Sandbox::new(None), Registry::stalling());
    let (name, local) = (registry.push("1", &on_base("1")), TestImage::of(Layer::new().file("word", "1")));
    pulled(sandbox, &local.layout(&sandbox.tree, "local"));
    let mut callers = [(); 2].map(|()| sandbox.spawn(&format!("image pull --if-missing {name}")));
    for caller in &mut callers {
        let line = BufReader::new(caller.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert_has(&line, &[&format!("execctl: pulling {name}: "), " of 5.", "1 of 2 layers"]);
    }
    let [first, second] = callers;
    signal(first.id(), Signal::INT);
    finish(first);
    sandbox.ctl("image rm oci:local").ok();
    assert_eq!(Stored::of(sandbox).counts()[..3], [0, 1, 1]);
    drop(release);
    finish(second).ok();
    assert_eq!(registry.take_for(&on_base("").layers[0]).len(), 1);
    assert_eq!(Stored::of(sandbox).counts(), [1, 1, 2, 0]);
}

#[test]
fn a_terminal_shows_progress_on_one_line_and_erases_it() {
    let (sandbox, (registry, release)) = (&Sandbox::new(None), Registry::stalling());
    let mut person = Person::runs(sandbox, "image pull", &[&registry.push("1", &on_base("1"))]);
    person.sees("1 of 2 layers\x1b[K\rpulling ");
    drop(release);
    assert_eq!(person.waits(), Some(0));
    assert_has(&person.seen, &[&format!("\r\x1b[K{}", registry.name("1"))]);
}

#[test]
fn the_process_has_only_its_owners_rights() {
    skip_unless!(has_root());
    let (host, (registry, _release)) = (Served::new(), Registry::stalling());
    let name = registry.push("1", &on_base("1"));
    for (user, uid) in [(Sandbox::new(Some(ALICE)), ALICE), (Sandbox::new(None), 2_000_000_000)] {
        let mut caller =
            user.client().env("EXECD_SOCKET", &host.socket).args(["image", "pull", &name]).spawn().unwrap();
        BufReader::new(caller.stderr.as_mut().unwrap()).lines().next();
        let process = image_process(host.pid()).unwrap();
        for thread in fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten() {
            let Ok(status) = fs::read_to_string(thread.path().join("status")) else { continue };
            let ids = format!("Uid:\t{uid}\t{uid}\t{uid}\t{uid}");
            assert_has(&status, &[&ids, "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]);
        }
        caller.kill().and_then(|()| caller.wait()).unwrap();
        eventually("the process has ended", || !is_alive(process));
    }
}

#[test]
fn one_users_images_are_not_anothers() {
    skip_unless!(has_root());
    let (host, [alice, bob]) = (Served::new(), [ALICE, BOB].map(|it| Sandbox::new(Some(it))));
    let name = TestImage::of(Layer::new().file("word", SECRET)).layout(&alice.home, "private");
    alice.home.chmod("private", 0o700);
    host.ctl_as(&alice, &["image", "pull", &name]).ok();
    host.ctl_as(&bob, &["image", "pull", "--if-missing", &name]).refused("denied");
    host.ctl_as(&bob, &["image", "rm", &name]).refused("not_found");
    assert_eq!((host.ctl_as(&bob, &["image", "list"]).ok(), names(&host)), (String::new(), Vec::new()));
    host.ctl(&format!("image pull {name}")).ok();
    host.ctl(&format!("image rm {name}")).ok();
    let hers = Stored::of_user(&host.sandbox, ALICE);
    assert_eq!(hers.counts(), [1, 1, 1, 0]);
    // Even where the state directory itself is open to all.
    host.sandbox.home.sh("chmod a+rx . .local .local/state .local/state/execd");
    assert!(!bob.tree.succeeds(&format!("ls {}", hers.0.root.display())));
}

#[test]
fn an_agent_cannot_pull_list_or_remove() {
    let (host, agent) = Served::ready();
    agent.call(Narrow { name: "w".into() }).unwrap();
    let name = TestImage::of(Layer::new()).layout(&host.sandbox.outside, "image");
    refused(agent.call(PullImage { name: name.clone(), ..PullImage::default() }), Code::Denied);
    refused(agent.call(ListImages::default()), Code::Denied);
    refused(agent.call(RemoveImage { name }), Code::Denied);
}

#[test]
fn an_image_that_a_crash_of_the_machine_cut_short_is_forgotten() {
    let sandbox = &Sandbox::new(None);
    let linked = |word| Layer::new().file("word", word).hard_link("same", "word").symlink("link", "word");
    let [whole, cut] = ["whole", "cut"]
        .map(|it| TestImage::new([linked("hidden"), linked(it)], json!({})).layout(&sandbox.tree, it));
    pulled(sandbox, &whole);
    pulled(sandbox, &cut).write("word", "");
    sandbox.restart();
    Stored::of(sandbox).0.sh("echo earlier >boot; touch -d '1 hour ago' boot");
    assert_eq!(names(sandbox), [whole]);
    assert_eq!(pulled(sandbox, &cut).read("word"), "cut");
}

#[test]
fn a_run_a_create_and_a_rebuild_show_their_pull_and_end_it_when_interrupted() {
    let Some(busybox) = busybox() else { return };
    let (host, (registry, release)) = (Served::new(), Registry::stalling());
    let name = registry.push("1", &TestImage::new([base(), busybox], json!({})));
    host.sandbox.tree.mkdir("other");
    host.ctl("workspace create old other").ok();
    for verb in ["run -- true", "workspace create new", "workspace rebuild old"] {
        let mut caller = host.spawn(&format!("--image {name} {verb}"));
        let line = BufReader::new(caller.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert_has(&line, &[&format!("execctl: pulling {name}: ")]);
        let process = image_process(host.pid()).unwrap();
        signal(caller.id(), Signal::INT);
        finish(caller);
        eventually("the pull has ended", || !is_alive(process));
    }
    drop(release);
    assert_eq!(names(&host), [""; 0]);
    assert_eq!(host.sh_with(&["--image", &name], "wc -c </large").ok(), format!("{}\n", 5 << 20));
}

#[test]
fn a_workspace_keeps_the_files_of_an_image_that_it_runs_in_or_has_changed() {
    let Some(busybox) = busybox() else { return };
    each_user(|sandbox| {
        let [old, new] = ["old", "new"].map(|it| TestImage::of(busybox.clone().file("word", it)));
        let (name, stored) = (old.layout(&sandbox.outside, "image"), Stored::of(sandbox));
        sandbox.ctl(&format!("workspace create w . --image {name}")).ok();
        assert_has(&sandbox.ctl("image list").ok(), &["used by w\n"]);
        assert_has(&sandbox.ctl(&format!("image rm {name}")).ok(), &["its files stay for w\n"]);
        sandbox.ctl("gc").ok();
        sandbox.restart();
        assert_eq!(sandbox.ctl_sh("-w w run", "echo changed >/mine; cat /word").ok(), "old");
        assert_eq!(stored.counts(), [0, 1, 0, 0]);

        new.layout(&sandbox.outside, "image");
        sandbox.ctl(&format!("workspace rebuild w --image {name}")).ok();
        sandbox.ctl("gc").ok();
        assert_eq!(stored.counts(), [1, 2, 1, 0]);
        sandbox.ctl("workspace destroy w").ok();
        assert_has(&sandbox.ctl("gc --dry-run").ok(), &[&format!("the image {}", &old.id()[..12])]);
        assert_eq!(stored.counts(), [1, 2, 1, 0]);
        sandbox.ctl("gc").ok();
        assert_eq!(stored.counts(), [1, 1, 1, 0]);
    });
}
