//! libgit2 must give git's answer or none.

use super::*;

/// The status as `git status --porcelain -z` prints it.
fn porcelain(status: &RepoStatusResult) -> String {
    let entry = |entry: &RepoEntry| {
        let letters = [entry.staged, entry.unstaged].map(|change| char::from(b" AMDRT?"[change as usize]));
        let letters = if letters[1] == '?' { "??".into() } else { String::from_iter(letters) };
        let old = if entry.old_path.is_empty() { String::new() } else { format!("{}\0", entry.old_path) };
        format!("{letters} {}\0{old}", entry.path)
    };
    status.entries.iter().map(entry).collect()
}

#[tokio::test]
async fn unusual_repositories_get_gits_answer() {
    for (init, setup) in [
        ("", "true"),
        ("--object-format=sha256", "true"),
        ("--ref-format=reftable", "true"),
        ("", "git sparse-checkout set in"),
        ("", "git sparse-checkout set --sparse-index in"),
        ("", "git update-index --split-index"),
        ("", "git update-index --index-version 4"),
        ("", "git update-index --assume-unchanged out/b; echo more >>out/b"),
        ("", "touch later; git add -N later"),
        ("", r"git config core.autocrlf true; printf 'b\r\n' >out/b"),
        (
            "",
            "git config filter.low.clean 'tr A-Z a-z'; echo 'b filter=low' >out/.gitattributes; echo B >out/b",
        ),
        ("", "git config core.filemode false; chmod +x out/b"),
        ("", "echo '*.o' >.gitignore; echo '!keep.o' >in/.gitignore; touch in/keep.o in/drop.o"),
        ("", "git init inner; git -C inner commit --allow-empty -m x; git init empty"),
        ("", "git init sub; git -C sub commit --allow-empty -m x; git add sub; touch sub/dirt"),
        ("", "git mv out/b out/c"),
        ("", "git commit --allow-empty -m two; git replace --graft HEAD"),
        ("", "git clone --bare . ../bare; rm -rf .git in out; git -C ../bare worktree add \"$PWD\" main"),
        ("", "git checkout --detach"),
        ("", "mv out ../away; echo secret >../away/b; ln -s ../away out"),
        ("", "rm out/b; mkdir out/b; touch out/b/c; mkfifo pipe; mkdir -p hollow/too"),
        ("", "git rm --cached out/b"),
        ("", "git update-index --untracked-cache; git status"),
    ] {
        let daemon = Daemon::start();
        let tree = &daemon.tree;
        if !tree.succeeds(&format!("git init {init}")) {
            skip(&format!("this git has no {init}"));
            continue;
        }
        sh(tree, "git symbolic-ref HEAD refs/heads/main; mkdir in out; echo a >in/a; echo b >out/b");
        sh(
            tree,
            &format!(
                "git add .; git commit -m one; {setup}; echo 1 >>in/a; git add in/a; echo 2 >>in/a; touch new"
            ),
        );
        let status = daemon.all(RepoStatus::default()).await.unwrap();
        let unstaged = daemon.all(RepoDiff::default()).await.unwrap();
        let staged = daemon.all(RepoDiff { staged: true, ..RepoDiff::default() }).await.unwrap();
        let log = daemon.all(RepoLog::default()).await.unwrap();
        let ids: String = log.commits.iter().map(|commit| format!("{}\n", commit.id)).collect();
        let case = format!("{init}{setup}");
        assert_eq!(porcelain(&status), tree.git_text(&["status", "--porcelain", "-z", "-uall"]), "{case}");
        assert_eq!(status.head, tree.git_text(&["rev-parse", "HEAD"]).trim(), "{case}");
        assert_eq!(status.branch, tree.git_text(&["branch", "--show-current"]).trim(), "{case}");
        assert_eq!(patch(&unstaged), tree.git_text(&["diff", "--full-index"]), "{case}");
        assert_eq!(patch(&staged), tree.git_text(&["diff", "--full-index", "--cached"]), "{case}");
        for (staged, flags) in [(false, &["HEAD"][..]), (true, &["HEAD", "--cached"])] {
            let diff =
                daemon.all(RepoDiff { staged, from: "HEAD".into(), ..RepoDiff::default() }).await.unwrap();
            assert_eq!(patch(&diff), tree.git_text(&[&["diff", "--full-index"], flags].concat()), "{case}");
        }
        assert_eq!(ids, tree.git_text(&["rev-list", "HEAD"]), "{case}");
    }
}

#[tokio::test]
async fn a_file_that_became_a_fifo_is_modified_and_not_deleted() {
    let daemon = repository("echo a >a; git add .; git commit -m one; rm a; mkfifo a");
    assert_eq!(porcelain(&daemon.all(RepoStatus::default()).await.unwrap()), " M a\0");
}

#[tokio::test]
async fn a_users_settings_do_not_change_the_form_of_an_answer() {
    let daemon = repository(r"printf 'a\n\nb\n' >é; git add .; git commit -m one; echo c >>é; touch new");
    let views = async || {
        let (status, diff) = (daemon.all(RepoStatus::default()), daemon.all(RepoDiff::default()));
        (status.await.unwrap(), diff.await.unwrap(), daemon.all(RepoLog::default()).await.unwrap())
    };
    let before = views().await;
    let settings = "color.ui=always diff.noprefix=true diff.mnemonicPrefix=true diff.context=0 diff.external=false \
        diff.suppressBlankEmpty=true core.quotePath=false core.abbrev=5 status.showUntrackedFiles=no log.date=human \
        format.pretty=oneline i18n.logOutputEncoding=UTF-16 log.decorate=full";
    for (name, value) in settings.split_whitespace().filter_map(|setting| setting.split_once('=')) {
        daemon.tree.git(&["config", name, value]);
    }
    assert_eq!(views().await, before);
}

struct Engines {
    libgit2: Client,
    git: Client,
}

impl Engines {
    fn new(tree: &Tree) -> Self {
        Self { libgit2: serve(tree, true, false), git: serve(tree, false, true) }
    }

    /// Requires that the two agree if libgit2 answers at all, and says whether it did.
    async fn agree<C: Paged<Result: PartialEq + Debug>>(&self, action: C) -> bool {
        let Ok(ours) = self.libgit2.all(action.clone()).await else { return false };
        assert_eq!(ours, self.git.all(action).await.unwrap());
        true
    }
}

#[tokio::test]
async fn libgit2_walks_merges_and_counts_commits_as_git_does() {
    let daemon = Daemon::start();
    let script = r#"git init
        export GIT_AUTHOR_DATE='@1000000000 -0330' GIT_COMMITTER_DATE='@1000000000 +0100'
        commit() { git commit --allow-empty --author='Zoë Q. Jr. <z@example.com>' -m "$1" -m body; }
        commit root; git branch side; git branch third; commit a; commit b
        git checkout third; GIT_COMMITTER_DATE='@999999999 +0000' commit older
        git checkout side; commit c; commit d; git checkout main; git merge side third -m merge; git tag -am v v1
        git checkout side; commit e; git checkout main
        git remote add origin .; git fetch origin; git branch -u origin/side"#;
    sh(&daemon.tree, script);
    let engines = Engines::new(&daemon.tree);
    for (revision, skip, limit) in [("", 0, 0), ("v1", 2, 3), ("main~1", 0, 3), ("side", 9, 1)] {
        assert!(
            engines.agree(RepoLog { revision: revision.into(), skip, limit, ..RepoLog::default() }).await
        );
    }
    sh(&daemon.tree, "git checkout third");
    for message in ["", "\n\nlate start \n\n\n", "no\r\nend"] {
        daemon.tree.write(".git/message", message);
        sh(&daemon.tree, "git reset $(git commit-tree -p HEAD HEAD: <.git/message)");
    }
    assert!(engines.agree(RepoLog::default()).await);
    sh(&daemon.tree, "git checkout main");
    assert!(engines.agree(RepoStatus::default()).await);
    let status = daemon.all(RepoStatus::default()).await.unwrap();
    assert_eq!((&*status.upstream, status.ahead, status.behind), ("origin/side", 4, 1));
    let log = daemon.all(RepoLog { revision: "main..side".into(), ..RepoLog::default() }).await.unwrap();
    let author = RepoSignature {
        name: "Zoë Q. Jr.".into(),
        email: "z@example.com".into(),
        time: 1_000_000_000,
        offset_minutes: -210,
    };
    assert!(
        matches!(&log.commits[..], [only] if only.author == Some(author) && only.message == "e\n\nbody\n")
    );
}

#[tokio::test]
async fn libgit2_agrees_with_git_through_random_changes() {
    let daemon = Daemon::start();
    let (tree, engines) = (&daemon.tree, Engines::new(&daemon.tree));
    tree.commit_all();
    let random = &mut StdRng::seed_from_u64(1);
    let names = ["a", "a.o", "ab", "d/a", "d/e/f", "d.x", "d/e/g.o", "build/x", "e", "e/a", "d/a b"];
    let heading = format!("fn {}", "word ".repeat(22));
    let lines = ["fn one() {", "}", "", "    x();", "    y();", "\tz", "cr\r", &heading, &heading[3..]];
    let rules = ["*.o\n", "build/\n", "/a\ne\n", "d/*\n", "**/e/**\n", "*\n", "a?\n[de]\n", ""];
    let mut answered = [0; 4];
    const ROUNDS: usize = 100;
    for _ in 0..ROUNDS {
        let name = names.choose(random).unwrap();
        let _ = fs::remove_file(tree.path("e")).or_else(|_| match *name {
            "e" => fs::remove_dir_all(tree.path("e")),
            _ => Ok(()),
        });
        let old = fs::read_to_string(tree.path(name)).unwrap_or_default();
        let _ = fs::remove_file(tree.path(name));
        match random.random_range(0..12) {
            0 => {}
            1 => tree.symlink(name, "nowhere"),
            2 => tree
                .write([".gitignore", "d/.gitignore"].choose(random).unwrap(), rules.choose(random).unwrap()),
            _ => {
                let mut text: Vec<_> = old.split('\n').collect();
                for _ in 0..if old.is_empty() { 40 } else { 3 } {
                    let at = random.random_range(0..text.len());
                    text.splice(
                        at..at + usize::from(random.random_bool(0.4)),
                        [*lines.choose(random).unwrap()],
                    );
                }
                tree.write(name, text.join("\n"));
            }
        }
        match random.random_range(0..6) {
            0 => drop(tree.git(&["add", "-Af"])),
            1 | 2 => tree.commit_all(),
            _ => {}
        }
        let paths =
            *[&[][..], &[], &["d"], &["a", "d/e"], &["e/"], &["d/e/f", "build"]].choose(random).unwrap();
        let paths: Vec<_> = strings(paths);
        let diff = RepoDiff {
            paths: paths.clone(),
            context: Some(random.random_range(1..4)),
            ..RepoDiff::default()
        };
        let agreed = [
            engines.agree(RepoStatus { paths, ..RepoStatus::default() }).await,
            engines.agree(diff.clone()).await,
            engines.agree(RepoDiff { staged: true, ..diff.clone() }).await,
            engines.agree(RepoDiff { from: "HEAD~1".into(), to: "HEAD".into(), ..diff }).await,
        ];
        answered.iter_mut().zip(agreed).for_each(|(count, agreed)| *count += usize::from(agreed));
    }
    assert!(answered.iter().all(|count| *count > ROUNDS / 2), "libgit2 answered only {answered:?}");
}
