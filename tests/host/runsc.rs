//! What is particular to the `runsc` backend, on real gVisor. tests/backends/ has what all backends share.

use super::*;

pub fn opted_in(user: Option<u32>) -> Served {
    let mut host = Served::unstarted(user);
    host.start_with(host.serve().arg("--experimental"));
    host
}

pub fn in_gvisor(wire: &Wire) -> bool {
    wire.sh("dmesg 2>&1 || true").contains("Starting gVisor")
}

fn enter(host: &Served) -> Wire {
    host.workspace(Create { backend: "runsc".into(), ..create("w", &host.tree) })
}

/// Runs a test on the current user's host and, if that is root, again on a rootless one.
fn each_opted_in(test: impl Fn(&mut Served)) {
    skip_unless!(installed("runsc"));
    test(&mut opted_in(None));
    if is_root() {
        println!("on a rootless host:");
        test(&mut opted_in(Some(ALICE)));
    }
}

#[test]
fn hello_names_the_walls_and_the_resolver() {
    each_opted_in(|host| {
        let hello = enter(host).call(Hello {}).unwrap();
        assert!(hello.protections.contains(&"gvisor".into()), "{hello:?}");
        assert!(hello.notes.concat().contains("descriptor walk"), "{hello:?}");
    });
}

#[test]
fn the_journal_and_runscs_state_are_out_of_reach_and_execd_survives_a_kill() {
    each_opted_in(|host| {
        let wire = enter(host);
        wire.call(write("a", "1")).unwrap();
        let journal = "for f in /proc/1/fd/*; do [ -f $f ] || continue; echo found; \
                       { chmod 666 $f; head -c 13 $f; echo x >> $f && echo written; } 2>/dev/null; done; true";
        assert_eq!(wire.sh(journal), "found\n");
        let others =
            "[ -S /proc/1/fd/3 ] && LC_ALL=C head -qc1 /proc/1/fd/3 /proc/1/mem 2>&1 | grep -c 'cannot open'";
        assert_eq!(wire.sh(others), "2\n");
        assert_eq!(wire.sh("find /dev/shm -mindepth 1; kill -9 1 2>/dev/null || echo refused"), "refused\n");
    });
}

#[test]
fn a_terminal_is_let_go_though_gvisor_never_says_that_it_was_closed() {
    each_opted_in(|host| {
        let wire = enter(host);
        assert_eq!(host.ctl("-w w run --tty -- stty size").ok(), "24 80\r\n");
        eventually("the terminal is gone", || wire.sh("echo /dev/pts/*") == "/dev/pts/ptmx\n");
    });
}

#[test]
fn on_a_shared_host_gvisor_runs_as_the_owner_and_nothing_of_it_as_root() {
    skip_unless!(has_root() && installed("runsc"));
    let host = opted_in(None);
    let alice = Sandbox::new(Some(ALICE));
    host.ctl_as(&alice, &["--backend", "runsc", "workspace", "create", "w", "."]).ok();
    let wire = host.connect_as(ALICE).to("w");
    fs::write(alice.tree.path("roots"), "").unwrap();
    alice.tree.chmod("roots", 0o600);
    assert_eq!(
        wire.sh("id -u; touch made; cat roots 2>/dev/null || echo denied"),
        format!("{ALICE}\ndenied\n")
    );
    assert_eq!(std::os::unix::fs::MetadataExt::uid(&alice.tree.path("made").metadata().unwrap()), ALICE);

    let cgroups = |pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    for (wire, uid) in [(wire, ALICE), (enter(&host), 2_000_000_000)] {
        let first = wire.describe().pid;
        assert!(family(first).len() >= 3);
        for pid in family(first) {
            let Ok(status) = fs::read_to_string(format!("/proc/{pid}/status")) else { continue };
            assert_has(&status, &[&format!("Uid:\t{uid}\t{uid}\t{uid}\t{uid}\n")]);
            assert!(cgroups(first).starts_with(&cgroups(pid)));
        }
    }
}

#[test]
fn nothing_is_left_after_a_stop_or_the_hosts_death() {
    each_opted_in(|host| {
        let wire = enter(host);
        let processes = || {
            wire.sh("setsid sleep 600 >/dev/null 2>&1 &");
            family(wire.describe().pid)
        };
        let stopped = processes();
        wire.call(stop("w")).unwrap();
        assert!(stopped.len() >= 3 && !stopped.into_iter().any(is_alive));
        wire.call(start("w")).unwrap();
        let killed = processes();
        // Frozen, it cannot notice that its channel has closed.
        killed.iter().for_each(|pid| _ = try_signal(*pid, Signal::STOP));
        host.kill();
        eventually("gVisor is gone", || !killed.iter().copied().any(is_alive));
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(host.outside.root.to_str().unwrap()));
    });
}

#[test]
fn a_patch_that_is_cut_off_is_whole_though_inode_numbers_have_changed() {
    each_opted_in(|host| {
        let names: Vec<_> = (100..300).map(|n| format!("f{n}")).collect();
        names.iter().for_each(|name| host.tree.write(name, "old\n"));
        let diff = |name| format!("--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-old\n+new\n");
        let patch = patch(names.iter().map(diff).collect::<String>());
        let holding = |host: &Served, text| names.iter().filter(|name| host.tree.read(name) == text).count();

        let wire = enter(host);
        wire.send("it", patch.clone());
        eventually("the first file has changed", || host.tree.read("f100") == "new\n");
        host.kill();
        host.start_with(host.serve().arg("--experimental"));
        let wire = host.connect().to("w");
        wire.sh("true");
        let new = holding(host, "new\n");
        assert!([new, holding(host, "old\n")].contains(&names.len()), "{new} are new");
        assert_eq!(host.tree.snapshot().len(), names.len());
        assert_eq!(wire.call_as("it", patch).unwrap().replayed, new > 0);
        assert_eq!(holding(host, "new\n"), names.len());
    });
}

#[test]
fn gits_config_stays_sealed_after_it_is_replaced_from_outside() {
    each_opted_in(|host| {
        host.tree.commit_file("a", "1");
        let wire = enter(host);
        let attempt =
            "{ echo >> .git/config || touch .git/hooks/x || mv .git moved || echo sealed; } 2>/dev/null";
        assert_eq!(wire.sh(attempt), "sealed\n");
        host.tree.git(&["config", "some.key", "changed"]);
        // A query in between has gVisor look at the new file before it is sealed.
        wire.call(read(".git/config")).unwrap();
        assert_eq!(wire.sh(attempt), "sealed\n");
        let mode = host.tree.mode(".git/config");
        wire.sh("chmod 777 .git/config; truncate -cs0 .git/config; true");
        assert_eq!(host.tree.mode(".git/config"), mode);
        assert_eq!(wire.sh("git config some.key"), "changed\n");
        refused(wire.call(remove_all(".git")), Code::Denied);
    });
}
