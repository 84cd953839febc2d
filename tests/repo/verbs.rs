use super::*;

#[test]
fn the_verbs_print_what_git_would_with_control_characters_escaped() {
    each_user(|sandbox| {
        let tree = &sandbox.tree;
        sandbox.ctl("repo status").refused("not_found");
        sh(
            tree,
            "git init; echo a >a; seq 9 >old; git add .; git commit -m one --date='2024-02-29T23:30:00-0100'",
        );
        sh(
            tree,
            r#"git commit --allow-empty -m "$(printf 'two\033[2J')"; git mv old new; echo b >>a; touch u"#,
        );
        assert_eq!(sandbox.ctl("repo status").ok(), tree.git_text(&["status", "--porcelain", "-b"]));
        assert_eq!(sandbox.ctl("repo diff").ok(), tree.git_text(&["diff", "--full-index"]));
        assert_eq!(sandbox.ctl("repo diff --from HEAD --stat").ok(), "M a +1 -0\nR old -> new +0 -0\n");
        assert!(sandbox.ctl("repo diff HEAD").stderr.contains("no path HEAD"));
        assert_eq!(sandbox.ctl("repo diff new").stderr, "");
        let newest = sandbox.ctl("repo log -n1");
        assert!(
            newest.ok().ends_with(" T: two\\u{1b}[2J\n") && newest.stderr.contains("--skip 1"),
            "{newest:?}"
        );
        let oldest = tree.git_text(&["log", "--abbrev=12", "--format=%h %as %an: %s", "HEAD~1"]);
        assert_eq!(sandbox.ctl("repo log -- a").ok(), oldest);
        let json = sandbox.ctl("repo status --json u").json();
        assert_eq!(json["repo_status"]["entries"][0]["unstaged"], "REPO_CHANGE_UNTRACKED");
        tree.write("a", "\x1b[2J\n");
        assert!(sandbox.ctl("repo diff").ok().ends_with("+\\u{1b}[2J\n"));
    });
}
