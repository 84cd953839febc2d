//! Git beside what only a cell has: hidden files, no set-id modes, and for root a stand-in's ids.

use super::*;

#[test]
fn git_passes_over_a_hidden_tracked_file_and_the_owners_git_does_not() {
    for branch in [&[][..], &["--branch", "b"]] {
        each_user(|sandbox| {
            sandbox.tree.write_each(&[".env", "keys/one", "it's.pem", "a", "src/b"], "old\n");
            sandbox.tree.commit_all();
            sandbox.tree.write(".env", SECRET);
            let hide = ["--hide", ".env", "--hide", "keys", "--hide", "*.pem"];
            branch
                .first()
                .inspect(|_| drop(sandbox.execctl(&[&hide[..], &["branch", "create", "b"]].concat()).ok()));
            let run =
                |line: &str| sandbox.sh_with(&[&hide, branch].concat(), &format!("set -e; {line}")).ok();
            assert_eq!(
                run("git status -s; echo new > a; git diff --name-only; git stash -q; cat a"),
                "a\nold\n"
            );
            // The owner's git writes an index without the marks.
            sandbox.as_owner("git update-index --force-write-index");
            run("git stash pop -q; git commit -qam one; rm src/b; touch new; git add -A; git commit -qm two");
            assert_eq!(
                run("echo more >> a; git --literal-pathspecs status -s; git reset -q --hard"),
                " M a\n"
            );
            branch
                .first()
                .inspect(|_| drop(sandbox.execctl(&[&hide[..], &["branch", "commit", "b"]].concat()).ok()));
            let seen =
                sandbox.as_owner("git diff --name-only HEAD~2 HEAD; git status -s; git fsck --no-dangling");
            assert_eq!(seen, "a\nnew\nsrc/b\n M .env\n");
            assert_eq!(sandbox.tree.read(".env"), SECRET);
        });
    }
}

#[test]
fn a_set_gid_tree_can_be_copied_and_shared_and_no_file_gets_the_bit() {
    for flags in [&[][..], &["--backend", "landlock"], &["--branch", "b"]] {
        each_user(|sandbox| {
            sandbox.tree.commit_file("dir/sub/a", "");
            sandbox.as_owner("git config core.sharedRepository group; find . -type d -exec chmod g+s {} +");
            if flags.contains(&"b") {
                sandbox.ctl("branch create b").ok();
            }
            let line =
                "set -e; cp -a dir copy; python3 -c 'import shutil; shutil.copytree(\"dir\", \"tree\")'
                mkdir made; chmod 2750 made; stat -c %a made; seq 9 > new; git add -A; git commit -qm new";
            assert_eq!(sandbox.sh_with(flags, line).ok(), "2750\n");
            sandbox
                .all_fail(flags, &["chmod g+s new", "ln -s new link && chmod 2755 link", "chmod 4755 made"]);
            assert_eq!(sandbox.sh_with(flags, "find . -type f -perm /6000").ok(), "");
        });
    }
}

#[test]
fn a_status_reads_only_the_files_that_have_changed() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["a", "b", "c", "d"], "old\n");
        sandbox.tree.write(".gitattributes", "? filter=count\n");
        sandbox.tree.commit_all();
        let filter = "git config filter.count.clean 'echo %f >> $PWD/.git/read; cat'";
        sandbox.as_owner(&format!("touch -d 2001-01-01 a b c d .gitattributes; git status; {filter}"));
        sandbox.as_owner("echo new > b; echo new > e; touch -r b e; mv e c");
        let read = || sandbox.as_owner("sort -u .git/read | xargs; rm .git/read");
        assert_has(&sandbox.ctl("repo status").ok(), &[" M b\n M c\n"]);
        assert_eq!(read(), "b c\n");
        assert_eq!(sandbox.sh("git status -s; ls -A /dev/shm").ok(), " M b\n M c\n");
        assert_eq!(read(), "b c\n");
        assert_eq!(sandbox.as_owner("git fsck --no-dangling; git diff-files --name-only"), "b\nc\n");
    });
}
