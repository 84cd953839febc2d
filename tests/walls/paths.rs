//! Paths that the cell does not show, or protects.

use super::*;

#[test]
fn a_path_that_exists_outside_is_named_however_a_program_complains() {
    skip_unless!(has_tools());
    each_user(|sandbox| {
        sandbox
            .outside
            .write_each(&["data/a.txt", "data/b c.txt", "lib/package.json", "lib/x.h", "lib/x.js"], "");
        sandbox.home.write("notes/a", "");
        sandbox.tree.write("save.py", "open('../data/new', 'w')\n");
        sandbox.tree.write("sub/Makefile", "include ../../data/a.txt\n");
        sandbox.tree.symlink("link", "../data/a.txt");
        let (file, lib) = ("pass --allow-read OUT/data/a.txt.", "pass --allow-read OUT/lib.");
        let spaced = "pass --allow-read 'OUT/data/b c.txt'.";
        let cases = [
            (
                "cat OUT/data/a.txt",
                "OUT/data/a.txt exists outside, and the cell does not show it; pass --allow-read OUT/data/a.txt.",
            ),
            ("cat ../data/a.txt", file),
            ("LANG=C.UTF-8 cp link copy; cat link", file),
            ("mkdir -p a/b; cd a/b; wc <../../../data/a.txt", file),
            ("test -e ../data/a.txt", file),
            ("cat ~/notes/a", "--allow-read OUT/home/notes/a."),
            ("cd ../lib", lib),
            ("cat '../data/b c.txt'", spaced),
            (r#"d=data; wc <"OUT/$d/b c.txt""#, spaced),
            (r#"python3 -c 'open("../" + "data/a.txt")'"#, file),
            ("python3 save.py", "pass --allow-write OUT/data."),
            ("echo >../data/new", "pass --allow-write OUT/data."),
            (r#"node -e 'require("fs").readFileSync("../" + "lib/package.json")'"#, lib),
            (r#"mkdir -p src; echo 'require("../" + "../lib/x")' >src/a.js; node src/a.js"#, lib),
            ("echo '#include <x.h>' >a.c; cc -fdiagnostics-color=always -I../lib -c a.c", lib),
            ("make -C ../lib", lib),
            ("d=sub; make -C $d", file),
            ("git clone ../lib copied", lib),
            (r"d=data; printf 'cannot open \033[1mOUT/%s/a.txt\033[m: No such file\r\n' $d; exit 1", file),
        ];
        each_says(sandbox, "run", &cases);
        each_says(sandbox, "--allow-read OUT/data/a.txt run", &[("cat ../data/a.txt; false", "")]);
        let cases =
            [("echo >../data/a.txt", "pass --allow-write OUT/data/a.txt."), ("cat ../data/b; false", "")];
        each_says(sandbox, "--allow-read OUT/data run", &cases);
        each_says(sandbox, "run", &[("cat ~/.local/state/execd/store.db", "")]);
    });
}

#[test]
fn a_program_or_interpreter_that_only_the_owner_has_is_named() {
    each_user(|sandbox| {
        // A running cell does not know of it.
        let held = sandbox.hold();
        sandbox.outside.executable("tools/mine", "#!/bin/sh\n");
        sandbox.tree.executable("script", format!("#!{}/tools/mine\n", path_str(&sandbox.outside)));
        let ending =
            "mine is on your PATH in OUT/tools, and the cell does not show it; pass --allow-read OUT/tools.";
        let cases = [
            ("mine", ending),
            ("env mine", ending),
            ("./script", "--allow-read OUT/tools/mine."),
            ("other", ""),
        ];
        let words = "run --env PATH=OUT/none:OUT/tools:/usr/bin:/bin";
        each_says(sandbox, words, &cases);
        let ran = sandbox.ctl(&format!("{} mine", words.replace("OUT", &path_str(&sandbox.outside))));
        assert_eq!((ran.code, &*said(sandbox, &ran)), (Some(127), ending));
        finish(held).ok();
    });
}

#[test]
fn a_hidden_or_read_only_path_is_named_in_place_and_on_a_branch() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&[".env", "ci/a", "keys/a", "src/a"], "");
        let cases = [
            ("cat .env", "the policy hides .env; leave out the --hide that matches it."),
            ("cd src; cat ../keys/a", "the policy hides keys; leave out the --hide that matches it."),
            ("echo >ci/new", "the policy makes ci read-only; leave out --read-only ci."),
            ("rm -r ci", "leave out --read-only ci."),
            ("cat ci/missing", ""),
            ("cat .env; true", ""),
        ];
        each_says(sandbox, "--hide .env --hide keys --read-only ci run", &cases);
        sandbox.ctl("--hide .env --hide keys --read-only ci branch create b").ok();
        each_says(sandbox, "--branch b run", &cases);
    });
}

#[test]
fn a_hook_installer_is_told_of_the_flag_even_if_it_exits_with_0() {
    skip_unless!(installed("npm") && installed("python3"));
    each_user(|sandbox| {
        let scripts = json!({"prepare": "git config core.hooksPath .husky || true"});
        sandbox.tree.commit_file("package.json", json!({"name": "a", "scripts": scripts}).to_string());
        let install = "npm install --offline --no-audit --no-update-notifier --no-package-lock";
        let hook = r#"python3 -c 'import os; open(os.path.abspath(".git/hooks/pre-commit"), "w")'"#;
        let ending = "protected in the cell; pass --allow-git-config.";
        let cases = [
            (install, ending),
            (hook, ending),
            ("git config core.hooksPath x 2>/dev/null; true", ending),
            ("mkdir -p a; cd a; git config core.pager x", ending),
        ];
        each_says(sandbox, "run", &cases);
        sandbox.ctl("branch create b").ok();
        each_says(sandbox, "--branch b run", &cases[1..]);
        sandbox.ctl("branch abort b").ok();
        sandbox.sh_with(&["--allow-git-config"], install).ok();
        assert_eq!(sandbox.as_owner("git config core.hooksPath"), ".husky\n");
    });
}

#[test]
fn so_it_is_under_gvisor() {
    skip_unless!(installed("runsc"));
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_all();
    let cases = ["git config core.pager x", "touch .git/hooks/a"].map(|it| (it, "pass --allow-git-config."));
    each_says(&sandbox, "--experimental --backend runsc run", &cases);
}

#[test]
fn lines_are_few_and_safe_to_show() {
    let sandbox = Sandbox::new(None);
    sandbox.outside.write_each(&["1", "2", "3", "4", "5", "a\u{1b}[2J\u{202e}"], "");
    assert_eq!(
        said(&sandbox, &sandbox.sh("cat ../1 ../2 ../3 ../4 ../5")).lines().count(),
        sandbox.limit("walls")
    );
    let ran = sandbox.execctl(&["run", "test", "-e", "../a\u{1b}[2J\u{202e}"]);
    assert!(
        ran.stderr.contains("exists outside")
            && ran.stderr.trim_end().chars().all(|c| matches!(c, ' '..='~')),
        "{ran:?}"
    );
}

#[test]
fn a_device_is_named() {
    // Only its name is looked at.
    skip_unless!(Path::new("/dev/kmsg").exists() && is_root(), "it takes root and /dev/kmsg");
    each_says(&Sandbox::new(None), "run", &[("stat /dev/kmsg", "pass --allow-device /dev/kmsg.")]);
}

#[test]
fn landlocks_walls_are_named_with_and_without_a_host() {
    with_each_user(async |sandbox| {
        sandbox.outside.write("data/a.txt", "");
        let cases = [
            ("cat ../data/a.txt", "--allow-read OUT/data/a.txt."),
            ("touch ../data/new", "--allow-write OUT/data."),
            ("cat ../data/typo", ""),
        ];
        each_says(sandbox, "--backend landlock run", &cases);
        let lone = Lone::of(sandbox.execd("").words("--workspace ."));
        for (line, ending) in cases {
            let Ending { walls, suspects, .. } = lone.call(sh(line)).await.unwrap().ending.unwrap();
            let said: String =
                walls.iter().map(|it| it.message.replace(&path_str(&sandbox.outside), "OUT")).collect();
            assert!(
                said.ends_with(ending) && said.is_empty() == ending.is_empty() && suspects.is_empty(),
                "{said}"
            );
        }
    });
}
