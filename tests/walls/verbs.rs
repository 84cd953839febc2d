//! Each way to see a command's ending has its walls.

use super::*;

#[test]
fn every_verb_that_ends_with_a_command_names_its_wall() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        sandbox.outside.write("data", "");
        sandbox.ctl("--id it run --detach cat ../data").ok();
        for words in [
            "wait it",
            "attach it",
            "git -- apply ../data",
            "run --atomic cat ../data",
            "run --dry-run cat ../data",
        ] {
            let said = said(sandbox, &sandbox.ctl(words));
            assert_eq!(said.matches("pass --allow-read OUT/data.").count(), 1, "{words}: {said}");
        }
        let mut person = Person::runs(sandbox, "run --tty", &["cat", "../data"]);
        assert_eq!(person.waits(), Some(1));
        assert_has(&person.seen, &["data exists outside"]);

        let (ending, path) = (
            &sandbox.ctl("--json run cat ../data").json()["exec"]["ending"],
            path_str(sandbox.outside.path("data")),
        );
        let wall = &ending["walls"][0];
        assert_eq!(
            [&wall["kind"], &wall["subject"], &wall["grant"]],
            [&json!("WALL_KIND_UNSHOWN"), &json!(path), &json!({"allow_read": [path]})]
        );
        assert!(ending["suspects"].is_null() && !sandbox.ctl("--json ps --all").ok().contains("suspects"));
    });
}

#[test]
fn a_named_workspace_is_given_a_request_that_works() {
    each_user(|sandbox| {
        sandbox.outside.write("data", "there");
        sandbox.tree.commit_all();
        sandbox.ctl("workspace create api .").ok();
        sandbox.ctl("-w api branch create b").ok();
        let cases = [
            ("cat ../data", "ask with `execctl -w api grant request --allow-read OUT/data --why TEXT`."),
            (
                "git config core.pager x",
                "add --allow-git-config to the policy with `execctl workspace rebuild api`.",
            ),
            ("test $API_KEY", r#"run it with --env API_KEY="$API_KEY"."#),
        ];
        for words in ["-w api run", "-w api --branch b run"] {
            each_says_with(sandbox, &[("API_KEY", SECRET)], words, &cases);
        }
        let path = path_str(sandbox.outside.path("data"));
        sandbox.ctl(&format!("-w api --id ask grant request --allow-read {path} --why TEXT --detach")).ok();
        sandbox.ctl("grant allow ask").ok();
        assert_eq!(sandbox.ctl("-w api run cat ../data").ok(), "there");
    });
}

#[test]
fn a_suspect_reaches_the_disk_only_under_a_chosen_id() {
    let sandbox = Sandbox::new(None);
    sandbox.outside.write("made-up-7c1e", "");
    sandbox.tree.write("script", "cat ../made-up-7c1e");
    let is_stored = || Command::new("grep").words("-rqs -D skip made-up-7c1e").arg(sandbox.state()).works();
    for words in ["run sh script", "run --dry-run sh script", "run test -e ../made-up-7c1e"] {
        assert_has(&sandbox.ctl(words).stderr, &["exists outside"]);
    }
    sandbox.restart();
    assert!(!is_stored());
    sandbox.ctl("--id kept run sh script");
    sandbox.restart();
    assert!(is_stored());
    assert_has(&sandbox.ctl("--id kept run sh script").stderr, &["exists outside"]);
}
