//! /tmp outlasts a cell that stops for being idle, and nothing else.

use super::*;

const DESCRIBE: &str = "cd /tmp/d; find . ! -type s -printf '%p %y %m %T@ %l\\n' | sort; cat a /var/tmp/b";

fn saved(sandbox: &Sandbox) -> Vec<PathBuf> {
    let folders = sandbox.state().join("workspaces").read_dir().unwrap();
    folders.map(|it| it.unwrap().path().join("journal/tmp")).filter(|it| it.exists()).collect()
}

/// A call with another policy ends an idle cell at once.
fn make_way(sandbox: &Sandbox, size: &str, line: &str) -> String {
    sandbox.sh_with(&["--tmp-size", size], line).ok()
}

#[test]
fn tmp_outlasts_an_idle_cell_and_its_host() {
    let users = [None, Some(ORDINARY)].into_iter().take(1 + usize::from(is_root()));
    let sandboxes = Vec::from_iter(users.map(|user| {
        let sandbox = Sandbox::new(user);
        let fill =
            "mkdir -p /tmp/d/e; cd /tmp/d; echo a >a; echo b >/var/tmp/b; ln -s a l; mkfifo p; chmod 500 e";
        let before = sandbox.sh(&format!("{fill}; {DESCRIBE}")).ok();
        for name in ["kept", "aborted", "stopped", "forgotten"] {
            sandbox.ctl(&format!("branch create {name}")).ok();
            sandbox.sh_with(&["--branch", name], &format!("echo {name} >/tmp/{name}")).ok();
        }
        (sandbox, before)
    }));
    for (sandbox, before) in &sandboxes {
        eventually("the host has gone", || !sandbox.own_socket().exists());
        assert_eq!(saved(sandbox).len(), 5);
        assert_eq!(sandbox.sh(DESCRIBE).ok(), *before);
        assert_eq!(sandbox.ctl("--branch kept --cell read /tmp/kept").ok(), "kept\n");
        sandbox.ctl("--branch kept --cell stat /tmp/d").refused("not_found");
        sandbox.ctl("branch abort aborted").ok();

        let forgotten = saved(sandbox).into_iter().find(|it| it.join("tmp/forgotten").exists()).unwrap();
        File::open(&forgotten).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_has(&sandbox.ctl("gc").ok(), &["temporary files"]);
        assert!(matches!(&saved(sandbox)[..], [only] if only.join("tmp/stopped").exists()));

        let listed = sandbox.execctl_with(r#"{"list_workspaces": {}}"#, &["call"]).json();
        let name = listed["list_workspaces"]["workspaces"][0]["name"].as_str().unwrap();
        sandbox.execctl(&["workspace", "stop", name]).ok();
        assert_eq!(saved(sandbox), [] as [PathBuf; 0]);
        sandbox.sh("test ! -e /tmp/d").ok();
    }
}

#[test]
fn what_comes_back_stays_within_the_size_and_holds_nothing_of_the_machines() {
    each_user(|sandbox| {
        make_way(sandbox, "8M", "head -c 3M /dev/urandom >/tmp/large; echo small >/tmp/small");
        assert_eq!(
            make_way(sandbox, "4M", "wc -c </tmp/large; ! head -c 2M /dev/zero >/tmp/more"),
            "3145728\n"
        );
        assert_eq!(make_way(sandbox, "1M", "test ! -e /tmp/large && cat /tmp/small"), "small\n");

        let shown = Sandbox::new(sandbox.tree.owner);
        shown.tree.write("secret", SECRET);
        let flags = ["--allow-read", shown.tree.root.to_str().unwrap()];
        sandbox.sh_with(&flags, &format!("test -e {}/secret", flags[1])).ok();
        assert_eq!(sandbox.sh("cat /tmp/small; find /tmp -name secret").ok(), "small\n");
    });
}
