//! Carrying a branch to another checkout, under another host.

mod git;
mod refusals;

use super::*;

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n";

/// Gives each user two clones of one repository, each with a home and a host of its own.
fn each_pair(test: impl Fn(&Sandbox, &Sandbox)) {
    each_user(|here| test(here, &clone_of(here)));
}

/// The same, for the current user only.
fn pair() -> (Sandbox, Sandbox) {
    let here = Sandbox::new(None);
    let there = clone_of(&here);
    (here, there)
}

fn clone_of(here: &Sandbox) -> Sandbox {
    fill(&here.tree, &["a", "gone", "dir/old"]);
    here.tree.write("lines", LINES);
    here.tree.commit_file(".gitignore", ".env\nbuild/\n");
    let there = Sandbox::new(here.tree.owner);
    there.tree.git(&["clone", "-q", &path_str(&here.tree), "."]);
    there
}

/// Exports the branch `b`, and gives the stream.
#[track_caller]
fn export(here: &Sandbox, flags: &str) -> Ran {
    let exported = here.ctl(format!("branch export b {flags}").trim());
    assert_eq!(exported.code, Some(0), "{}", exported.stderr);
    exported
}

fn import(there: &Sandbox, stream: &[u8]) -> Ran {
    there.execctl_with(stream, &["branch", "import", "b"])
}

#[track_caller]
fn carry(here: &Sandbox, there: &Sandbox) -> Ran {
    import(there, &export(here, "").stdout)
}

#[track_caller]
fn in_b(sandbox: &Sandbox, line: &str) -> String {
    sandbox.ctl_sh("--branch b run", line).ok()
}

fn has(stream: &[u8], text: &str) -> bool {
    stream.windows(text.len()).any(|it| it == text.as_bytes())
}

/// Requires that there is no branch, and no folder in the host's state but the workspace's own.
#[track_caller]
fn assert_nothing_is_left(there: &Sandbox) {
    assert_eq!(there.ctl("branch list --all").ok(), "");
    let folders = || there.state().join("workspaces").read_dir().unwrap().count();
    eventually("the branch's folder is gone", || folders() <= 1);
}

const WORK: &str = "echo new >>a; rm -r gone dir; echo file >dir; mkdir -p new/empty; mkfifo new/pipe; \
    ln -s ../a new/link; echo run >new/run; chmod 750 new/run; chmod +x lines; seq 100000 >new/long; \
    : >\"$(printf 'odd\\n\\377')\"; truncate -s 3G holes; echo end >>holes";

#[test]
fn every_kind_of_change_crosses_and_waits_there_for_review() {
    each_pair(|here, there| {
        here.stage(WORK);
        let (before, exported) = (there.tree.snapshot(), export(here, ""));
        assert_eq!(exported.stderr, "exported b: 13 paths\n");
        assert!(exported.stdout.len() < 1 << 20);
        assert_eq!(import(there, &exported.stdout).ok(), "imported b: 13 paths\n");
        assert_eq!((there.tree.snapshot(), there.changes()), (before, here.changes()));

        there.restart();
        for side in [here, there] {
            side.ctl("branch commit b").ok();
            assert!(fs::metadata(side.tree.path("holes")).unwrap().blocks() < 2048);
            assert_eq!(side.tree.sh("wc -c <holes; tail -c 4 holes; rm -r holes .git"), "3221225476\nend\n");
        }
        assert_eq!(there.tree.snapshot(), here.tree.snapshot());
    });
}

#[test]
fn it_is_merged_with_the_other_sides_edits_and_umask() {
    each_pair(|here, there| {
        here.stage("sed -i s/1/one/ lines; chmod +x a; rm gone; echo new >dir/new");
        // The branch follows this, which makes it no change of its own.
        here.tree.write("owners", "");
        in_b(here, "test -e owners");
        there.tree.sh("sed -i s/7/seven/ lines; chmod g+w a gone lines; rm -r dir");
        assert_has(&carry(here, there).stderr, &["merged: lines\n"]);
        assert_eq!(there.changes(), "M a\nA dir/\nA dir/new\nD gone\nM lines\n");
        assert_eq!(in_b(there, "xargs <lines; stat -c %a a lines"), "one 2 3 4 5 6 seven\n775\n664\n");
        there.ctl("branch abort b").ok();
        there.ctl("gc").ok();

        there.tree.sh("sed -i s/1/uno/ lines");
        assert_has(
            carry(here, there).refused("conflict"),
            &["lines", "uno", "one", "branch update --markers"],
        );
        assert_nothing_is_left(there);
    });
}

#[test]
fn ignored_files_and_the_home_go_on_request_and_are_named() {
    each_pair(|here, there| {
        fill(&here.tree, &[".env", "build/old"]);
        fill(&here.home, &[".cargo/bin/rg"]);
        here.stage(&format!(
            "echo \"{SECRET}\" | tee -a .env build/new ~/note ~/.cargo/bin/own; rm build/old; echo a >>.gitignore; \
             echo x >>a; echo token >~/.git-credentials"
        ));
        let plain = export(here, "");
        assert!(!has(&plain.stdout, SECRET));
        let named = ["left out: M .env: ignored", "left out: D build/old: ignored", "/note: in the home"];
        assert_has(&plain.stderr, &named);
        assert_has(&import(there, &plain.stdout).stderr, &named);
        assert_eq!(there.changes(), "M .gitignore\nM a\n");
        there.ctl("branch abort b").ok();

        let all = export(here, "--ignored --home");
        assert!(!has(&all.stdout, "token"));
        let imported = import(there, &all.stdout);
        for (said, side) in [(&all.stderr, here), (&imported.stderr, there)] {
            let note = format!("included: A {}: in the home", side.home.path("note").display());
            assert_has(said, &["included: M .env: ignored", &note, ".git-credentials: in the home"]);
        }
        let look = "cat .env build/* ~/note ~/.cargo/bin/own";
        assert_eq!(in_b(there, look), format!(".env\n{}", format!("{SECRET}\n").repeat(4)));
        assert!(!there.tree.has(".env") && there.sh("test -e ~/note").code == Some(1));
    });
}

#[test]
fn a_live_file_is_held_against_what_the_other_side_has() {
    let (here, there) = pair();
    for side in [&here, &there] {
        fill(&side.tree, &["build/edited", "build/gone"]);
    }
    here.stage("echo more >>build/edited; rm build/gone");
    let stream = export(&here, "--ignored").stdout;
    there.tree.write("build/edited", "the other side's\n");
    assert_has(import(&there, &stream).refused("conflict"), &["build/edited"]);
    fill(&there.tree, &["build/edited"]);
    import(&there, &stream).ok();
    there.ctl("branch commit b").ok();
    assert_eq!(there.tree.sh("cat build/*"), "build/edited\nmore\n");
}

#[test]
fn hidden_paths_never_go_and_sensitive_changes_are_marked() {
    let (here, there) = pair();
    here.stage(&format!("echo \"{SECRET}\" >key.pem; echo code >.envrc"));
    let exported = here.ctl("--hide *.pem branch export b --ignored --home");
    assert_has(&exported.stderr, &["left out: 1 path: hidden by the policy"]);
    assert!(!has(&exported.stdout, SECRET) && !has(&exported.stdout, "key.pem"));
    import(&there, &exported.stdout).ok();
    assert_has(there.ctl("branch commit b").refused("sensitive"), &[".envrc"]);
}

#[test]
fn conflict_markers_still_stop_a_commit_on_the_other_side() {
    let (here, there) = pair();
    here.stage("echo branch >a");
    here.tree.write("a", "owner\n");
    there.tree.write("a", "owner\n");
    here.ctl("branch update b --markers").ok();
    carry(&here, &there).ok();
    assert_has(there.ctl("branch commit b").refused("conflict"), &["conflict markers"]);
}

#[test]
fn a_file_that_keeps_changing_fails_the_export_unless_it_stays_behind() {
    let (here, _) = pair();
    here.stage("seq 300000 >long; mkdir build");
    let busy = |file| format!("exec 3>>{file}; echo up; while echo >&3; do :; done & read line; kill $!");
    let writer = here.begin("--branch b run", &busy("build/log"));
    export(&here, "");
    finish(writer);
    let writer = here.begin("--branch b run", &busy("log"));
    // On a loaded machine the writer may be off the CPU for a whole export, which is then of one moment.
    eventually("an export is refused", || here.ctl("branch export b").stderr.contains("log keeps changing"));
    finish(writer);
}

#[test]
fn a_stream_goes_through_files_and_via_and_never_to_a_terminal() {
    let (here, there) = pair();
    here.ctl("branch create b --pinned").ok();
    in_b(&here, "seq 100000 >>a");
    let file = here.outside.path("b.branch");
    let to_file = |name| here.execctl(&["--json", "branch", "export", name, &path_str(&file)]);
    to_file("missing").refused("not_found");
    assert!(!file.exists());
    assert_eq!(to_file("b").json()["export_branch"]["manifest"]["paths"], "1");
    assert_eq!(here.outside.mode("b.branch"), 0o600);
    there.execctl(&["branch", "import", "b", &path_str(&file), "--pinned"]).ok();
    assert_has(&there.ctl("branch list").ok(), &["pinned"]);

    let programs = there.path_of("execctl").parent().unwrap().to_owned();
    let via = format!("env HOME={} PATH={}:/usr/bin:/bin", there.home.root.display(), programs.display());
    let (via, top) = (format!("--via '{via}'"), there.tree.root.display());
    here.as_owner(&format!("$0 branch export b | $0 {via} -C {top} branch import c"));
    here.as_owner(&format!("$0 {via} -C {top} branch export c | $0 branch import back"));
    assert_eq!(here.ctl("branch diff back").ok(), here.ctl("branch diff b").ok());

    for words in ["branch export b", "branch export b /dev/stdout", "branch import new"] {
        let mut person = Person::runs(&here, words, &[]);
        person.sees("not for a terminal");
        assert_eq!(person.waits(), Some(1));
    }
}

#[test]
fn an_id_imports_once_and_one_stream() {
    let (here, there) = pair();
    here.stage("echo x >>a");
    let first = export(&here, "").stdout;
    in_b(&here, "echo y >>a");
    let again = |stream: &[u8]| there.execctl_with(stream, &["--json", "--id", "x", "branch", "import", "b"]);
    let made = again(&first).json();
    there.ctl("branch commit b").ok();
    let replayed = again(&first).json();
    assert_eq!((&replayed["replayed"], &replayed["import_branch"]), (&json!(true), &made["import_branch"]));
    again(&export(&here, "").stdout).refused("id_conflict");
    assert_eq!((there.undecided(), there.tree.read("a")), (vec![], "a\nx\n".into()));
    there.ctl("branch create b").ok();
    import(&there, &first).refused("exists");
}

#[test]
fn only_the_newest_unread_exports_are_kept() {
    let (host, wire) = Served::ready();
    wire.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).unwrap();
    host.ctl_sh("-w w --branch b run", "seq 50000 >long").ok();
    let page = |cursor: &str| {
        wire.call(ExportBranch { name: "b".into(), cursor: cursor.into(), ..ExportBranch::default() })
    };
    let cursors: Vec<_> = (0..=wire.limit("branch_exports")).map(|_| page("").unwrap().cursor).collect();
    refused(page(&cursors[0]), Code::Conflict);
    assert_eq!(page(&cursors[1]).unwrap().data, page(&cursors[1]).unwrap().data);
    refused(page(&format!("{}0000000000000", cursors[1])), Code::Conflict);
}

#[test]
fn the_manifest_fits_its_room_and_counts_the_rest() {
    let (here, there) = pair();
    here.tree.commit_file(".gitignore", "*.o\n");
    here.stage("for n in $(seq 300); do : >$(printf %0200d.o $n); done");
    let stream = export(&here, "").stdout;
    let imported = there.execctl_with(stream, &["--json", "branch", "import", "b"]).json();
    let manifest = &imported["import_branch"]["manifest"];
    let named = manifest["left_out"].as_array().unwrap().len();
    assert!(named * 200 < here.limit("branch_manifest_bytes") && named > 100);
    assert_eq!(manifest["unnamed"], (300 - named).to_string());
}

#[test]
fn a_fork_exports_its_parents_work_too_and_an_import_starts_its_history() {
    each_pair(|here, there| {
        here.ctl("branch create parent").ok();
        here.ctl_sh("--branch parent run", "echo parent >>a; git commit -qam parent").ok();
        here.ctl("branch create b --from parent").ok();
        in_b(here, "echo fork >>a");
        assert_eq!(carry(here, there).ok(), "imported b: 1 path and 1 git commit\n");
        there.ctl_sh("--id wreck --branch b run", "rm a").ok();
        there.ctl("--branch b rewind --before wreck").ok();
        assert_eq!(in_b(there, "cat a; git log -1 --format=%s"), "a\nparent\nfork\nparent\n");
    });
}
