//! No write in a cell reaches an installer's cache through a hard link.

use super::*;

fn link(sandbox: &Sandbox, path: &str) {
    sandbox.as_owner(&format!("mkdir -p $(dirname {path}); ln ../cache {path}"));
}

#[test]
fn a_linked_file_in_any_installed_tree_gets_its_own_inode_with_its_mode_and_time() {
    each_user(|sandbox| {
        sandbox.outside.write("cache", "cached\n");
        sandbox.as_owner("chmod 751 ../cache; touch -d @1000000000.5 ../cache");
        sandbox.tree.write("env/pyvenv.cfg", "");
        sandbox.tree.mkdir("conda/conda-meta");
        sandbox.tree.mkdir("target/p-1.dist-info");
        sandbox.ctl("workspace create w .").ok();
        // The first is there when the cell starts, and the others are installed while it runs.
        for path in [
            ".venv/x.py",
            ".venv/y.py",
            "a/b/node_modules/.pnpm/p/i.js",
            "env/lib/x",
            "conda/bin/x",
            "target/p/x",
        ] {
            link(sandbox, path);
            assert_eq!(
                sandbox.sh(&format!("stat -c '%h %a %.1Y' {path}; echo x >>{path}")).ok(),
                "1 751 1000000000.5\n"
            );
            assert_eq!([sandbox.tree.read(path), sandbox.outside.read("cache")], ["cached\nx\n", "cached\n"]);
            let owner =
                |tree: &Tree, path| tree.path(path).metadata().map(|it| (it.uid(), it.gid())).unwrap();
            assert_eq!(owner(&sandbox.tree, path), owner(&sandbox.outside, "cache"));
        }
        // A command could undo these modes.
        link(sandbox, ".venv/shut/x.py");
        sandbox.as_owner("chmod 444 ../cache; chmod 555 .venv/shut");
        assert_eq!(
            sandbox.sh("cd .venv/shut; stat -c %a . x.py; chmod +w x.py; echo x >>x.py").ok(),
            "555\n444\n"
        );
        assert_eq!(
            (sandbox.outside.read("cache"), sandbox.outside.mode("cache")),
            ("cached\n".into(), 0o444)
        );
        assert_eq!(sandbox.as_owner("find . -name '.execd*'"), "");
    });
}

#[test]
fn no_file_action_reaches_the_cache_either() {
    each_user(|sandbox| {
        sandbox.outside.write("cache", "cached\n");
        sandbox.outside.chmod("cache", 0o644);
        [".venv/a", ".venv/b", ".venv/c", ".venv/d/e"].iter().for_each(|path| link(sandbox, path));
        sandbox.execctl_with("new", &["write", ".venv/a"]).ok();
        sandbox.ctl("edit .venv/b --old cached --new new").ok();
        sandbox
            .execctl_with("diff --git a/.venv/c b/.venv/c\nold mode 100644\nnew mode 100755\n", &["patch"])
            .ok();
        assert_eq!((sandbox.tree.read(".venv/c"), sandbox.tree.mode(".venv/c")), ("cached\n".into(), 0o755));
        sandbox.ctl("mv .venv/d d").ok();
        sandbox.sh("echo x >>d/e").ok();
        assert_eq!(
            (sandbox.outside.read("cache"), sandbox.outside.mode("cache")),
            ("cached\n".into(), 0o644)
        );
    });
}

#[test]
fn names_within_the_workspace_stay_linked_and_nothing_is_copied_twice() {
    each_user(|sandbox| {
        sandbox.outside.write("cache", "cached\n");
        sandbox.tree.write("src/own", "");
        ["node_modules/a", "node_modules/b", "c"].iter().for_each(|path| link(sandbox, path));
        sandbox.as_owner("ln src/own node_modules/own");
        let own = sandbox.as_owner("stat -c %i src/own node_modules/own");
        sandbox.sh("echo x >>c").ok();
        assert_eq!(sandbox.as_owner("cat node_modules/[ab] ../cache"), "cached\nx\ncached\nx\ncached\n");
        let inodes = sandbox.as_owner("stat -c %i c src/own node_modules/own");
        assert!(inodes.ends_with(&own));
        sandbox.restart();
        assert_eq!(sandbox.sh("stat -c %i c src/own node_modules/own").ok(), inodes);
    });
}

#[test]
fn what_uv_installs_while_a_cell_runs_is_parted_from_its_cache() {
    let uv = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/venv/bin/uv");
    skip_unless!(uv.exists(), "it needs uv in target/venv, as .ci/run installs it");
    let sandbox = Sandbox::new(None);
    sandbox.outside.write("wheel/p.py", "cached\n");
    let info = sandbox.outside.mkdir("wheel/p-1.dist-info");
    info.write("METADATA", "Metadata-Version: 2.1\nName: p\nVersion: 1\n");
    info.write("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    info.write("RECORD", "p.py,,\np-1.dist-info/METADATA,,\np-1.dist-info/WHEEL,,\np-1.dist-info/RECORD,,\n");
    sandbox.ctl("workspace create w .").ok();
    sandbox.sh("true").ok();
    sandbox.as_owner("cd ../wheel; python3 -m zipfile -c ../p-1-py3-none-any.whl *");
    let uv = format!("{} --offline -q", path_str(uv));
    sandbox.as_owner(&format!("{uv} venv; {uv} pip install --link-mode hardlink ../p-1-py3-none-any.whl"));
    let file = ".venv/lib/*/site-packages/p.py";
    assert_eq!(sandbox.as_owner(&format!("stat -c %h {file}")), "2\n");
    sandbox.sh(&format!("echo x | tee -a {file}")).ok();
    assert_eq!(
        sandbox.as_owner(&format!("cat {file} $(find ~/.cache/uv -name p.py)")),
        "cached\nx\ncached\n"
    );
}

#[test]
fn no_write_reaches_the_source_of_a_local_clone() {
    each_user(|sandbox| {
        let commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m";
        sandbox.as_owner(&format!(
            "git init -q ../source; cd ../source; {commit} packed; git gc -q; {commit} loose"
        ));
        sandbox.as_owner("git clone -q ../source .");
        sandbox
            .sh("for it in .git/objects/??/* .git/objects/pack/*; do chmod u+w $it; echo x > $it; done")
            .ok();
        sandbox.as_owner("git -C ../source fsck; ! git fsck");
    });
}

#[test]
fn a_submodule_that_shares_its_objects_with_the_workspace_and_a_clone_gets_its_own() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "a\n");
        sandbox.as_owner(
            "git clone -q . ../clone; git -c protocol.file.allow=always submodule -q add ../clone sub",
        );
        assert_eq!(sandbox.sh("find .git -type f -links +1; git -C sub fsck").ok(), "");
    });
}
