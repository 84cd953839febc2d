//! A command's result names the wall that it met. Every file, server and socket here is the test's own.

mod agent;
mod paths;
mod private;
mod services;
mod verbs;

use crate::harness::*;

/// The lines that execctl itself added, with `OUT` for the directory above the workspace.
fn said(sandbox: &Sandbox, ran: &Ran) -> String {
    let lines = ran.stderr.lines().filter_map(|line| line.strip_prefix("execctl: "));
    let lines: Vec<_> = lines.filter(|line| !line.contains("counts outside the sandbox")).collect();
    lines.join("\n").replace(&path_str(&sandbox.outside), "OUT")
}

/// Requires of each shell line that it gets one line, which ends so, or with an empty ending none.
#[track_caller]
fn each_says(sandbox: &Sandbox, words: &str, cases: &[(&str, &str)]) {
    each_says_with(sandbox, &[], words, cases);
}

/// The same, for a caller that has these variables.
#[track_caller]
fn each_says_with(sandbox: &Sandbox, env: &[(&str, &str)], words: &str, cases: &[(&str, &str)]) {
    let out = path_str(&sandbox.outside);
    let wrong = cases.iter().filter_map(|(line, ending)| {
        let mut execctl = sandbox.client();
        execctl.envs(env.iter().copied()).words(&words.replace("OUT", &out));
        let ran = execctl.args(["--", "sh", "-c", &line.replace("OUT", &out)]).run();
        let said = said(sandbox, &ran);
        let is_right = said.lines().count() == usize::from(!ending.is_empty()) && said.ends_with(ending);
        (!is_right).then(|| format!("{line}\nwanted: {ending}\n{}{}", ran.text(), ran.stderr))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// Failures that have nothing to do with the cell, though they look a little as if they had.
const ORDINARY_FAILURES: [&str; 14] = [
    "false",
    "cat missing.txt",
    "cat /usr/share/no-such-thing",
    "cd src && cat ../missing.txt",
    "cc -c src/a.c",
    "echo 'int main( {' >b.c; cc -I../data -c b.c",
    "echo 'int a = API_KEY;' >c.c; cc -c c.c",
    "node src/a.js",
    r#"python3 -c '{}["API_KEY"]'"#,
    "python3 -c 'API_KEY'",
    r#"python3 -c 'import tempfile; open(tempfile.mkdtemp() + "/a")'"#,
    "echo 'GET /api/users/1 404 Not Found'; echo 'route /var not found'; exit 1",
    "touch f; chmod 444 f; echo >f",
    "echo 'umount: /mnt: Device or resource busy'; exit 1",
];

fn has_tools() -> bool {
    ["bash", "cc", "curl", "make", "node", "python3"].into_iter().all(installed)
}

#[test]
fn an_ordinary_failure_names_no_wall() {
    skip_unless!(has_tools());
    each_user(|sandbox| {
        sandbox.outside.write("data/a.txt", "");
        sandbox.tree.write("src/a.c", "#include \"../data/a.txt\"\n");
        sandbox.tree.write("src/a.js", "require('../data')\n");
        let only_outside = ["cat ../data/typo", "cat ~/none", "no-such-program", "cat ../data/a.txt; true"];
        let cases: Vec<_> = ORDINARY_FAILURES.iter().chain(&only_outside).map(|line| (*line, "")).collect();
        each_says_with(sandbox, &[("API_KEY", SECRET)], "run", &cases);
        let mut model = Model::start(sandbox, &[]);
        for line in ORDINARY_FAILURES {
            let answer = model.run(line);
            assert!(
                answer.trim_end().ends_with("[Exit code 1.]")
                    || answer.trim_end().ends_with("[Exit code 2.]"),
                "{answer}"
            );
        }
    });
}
