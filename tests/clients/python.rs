use super::scenario::{Scripted, play};
use super::*;

/// Runs a test as each user, with a way to start a Python that has the package as pip installs it.
fn with_package(test: impl Fn(&Sandbox, &dyn Fn() -> Command)) {
    let Some((python, built)) = python_client() else { return };
    each_user(|sandbox| {
        skip_unless!(
            program(sandbox, &python).args(["-c", "import blake3"]).works(),
            &format!("an ordinary user cannot run {}", python.display())
        );
        let installed = bring(sandbox, built, "installed");
        test(sandbox, &|| {
            let mut command = program(sandbox, &python);
            command.env("PYTHONPATH", &installed);
            command
        })
    })
}

#[test]
fn the_package_passes_its_own_tests() {
    with_package(|sandbox, python| {
        let tests = bring(sandbox, &source("clients/python/tests"), "tests");
        let toolchains = bring(sandbox, &source("policy/src/toolchains.rs"), "toolchains.rs");
        let pytest = [
            "-m",
            "pytest",
            "-qrfEs",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "-o",
            "faulthandler_timeout=120",
        ];
        passed(python().env("TOOLCHAINS_RS", toolchains).args(pytest).arg(tests).run());
    })
}

#[test]
fn its_tables_are_those_of_the_protocol() {
    let actions = |holds: fn(&Action) -> bool| {
        let action =
            |name: &str| serde_json::from_value::<Request>(json!({ name: {} })).unwrap().action.unwrap();
        Action::ALL.iter().map(|(name, _)| *name).filter(|name| holds(&action(name))).collect()
    };
    let tables: [(_, Vec<_>); _] = [
        ("_caller.FOR_WORKSPACE.split()", env::FOR_WORKSPACE.0.into()),
        ("_caller.FOR_COMMAND.split()", [env::FOR_COMMAND.0, env::LOCALE.0, env::GIT_IDENTITY.0].concat()),
        ("_caller.CERTIFICATES.split()", env::CERTIFICATES.0.into()),
        ("_caller.REGISTRIES.split()", env::REGISTRIES.0.into()),
        ("_caller.JAVA_OPTIONS.split()", env::JAVA_OPTIONS.0.into()),
        ("_caller._RLIMITS.split()", ProcessLimits::RESOURCES.map(|(name, _)| name).into()),
        ("_caller._MAKE_FILES", actions(Action::makes_files)),
        ("_ids._RECORDED | {'request_grant'}", actions(Action::is_recorded)),
    ];
    let checks =
        tables.map(|(table, names)| format!("assert not (odd := set({table}) ^ set({names:?})), odd\n"));
    let script = format!("from execd import _caller, _ids\n{}", checks.concat());
    with_package(|_, python| drop(python().args(["-c", &script]).run().ok()))
}

#[test]
fn it_cuts_logins_as_the_protocol_does() {
    let checks = crate::cell::registries::LOGINS.iter().map(|(name, given, wanted)| {
        format!("assert (got := without_logins({name:?}, {given:?})) == {wanted:?}, got\n")
    });
    let script = format!("from execd._caller import without_logins\n{}", String::from_iter(checks));
    with_package(|_, python| drop(python().args(["-c", &script]).run().ok()))
}

#[test]
fn python_goes_through_the_scenario() {
    with_package(|sandbox, python| {
        let driver = bring(sandbox, &source("tests/clients/driver.py"), "driver.py");
        play(sandbox, || {
            let mut program = python();
            program.arg(&driver);
            Scripted::new(program)
        });
    })
}

#[test]
fn python_ends_a_run_when_its_whole_connection_is_cancelled_and_passes_on_what_it_inherited() {
    let script = r#"
import anyio, execd, execd.aio, os, subprocess

subprocess.run("nice -n 19 prlimit --nofile=64 execctl run -- true", shell=True, check=True)
os.umask(0o077)
with execd.open() as workspace:
    line = "nice; ulimit -n; umask"
    assert workspace.run(line).stdout == subprocess.check_output(line, shell=True)

async def cancel_once_up(scope):
    while not os.path.exists("up"):
        await anyio.sleep(0.01)
    scope.cancel()

async def main():
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_once_up, tasks.cancel_scope)
        async with await execd.aio.open() as workspace:
            await workspace.run("touch up; exec sleep 600")

anyio.run(main)
"#;
    with_package(|sandbox, python| {
        let ran = python().args(["-c", script]).run();
        assert_eq!(ran.ok() + &ran.stderr, "");
        eventually("the command is ended", || !sandbox.ctl("ps").ok().contains("sleep 600"));
    })
}

#[test]
fn the_readme_and_the_examples_run() {
    with_package(|sandbox, python| {
        let readme = fs::read_to_string(source("clients/python/README.md")).unwrap();
        let blocks = readme.split("```python\n").skip(1).map(|block| block.split_once("```").unwrap().0);
        let said: String = blocks.map(|block| python().args(["-c", block]).run().ok()).collect();
        assert_has(&said, &["+echo goodbye", "['Linux\\n'"]);
        assert_eq!(sandbox.sh("sh hello.sh").ok(), "goodbye\n");

        bring(sandbox, &source("examples"), "examples");
        raw_client(sandbox, python());
        approval_proxy(sandbox, python());
    })
}

#[test]
fn the_best_of_several_forks_is_committed() {
    with_package(|sandbox, python| {
        let example = bring(sandbox, &source("examples/best_of_n.py"), "best_of_n.py");
        let attempts = ["echo 2 >> n; touch low", "echo 7 >> n", "echo 9 >> n; false", "echo no number >> n"];
        let mut search = python();
        search.arg(example).args([".", "echo 1 > n", "touch scored; tail -n 1 n"]).args(attempts);
        assert_eq!(search.run().ok(), "committed 'echo 7 >> n', which scored 7\n");
        assert_eq!(sandbox.tree.sh("ls; cat n"), "n\n1\n7\n");
        assert_eq!(sandbox.ctl("branch list").ok(), "");
    })
}

fn raw_client(sandbox: &Sandbox, mut python: Command) {
    let schema = sandbox.outside.mkdir("schema").root;
    bring(sandbox, &source("proto/execd"), "schema/execd");
    let said =
        python.env_remove("PYTHONPATH").arg("../examples/raw_client.py").arg(schema).arg(".").run().ok();
    let runs = "exit 0, output b'hello\\n', replayed False\nexit 0, output b'hello\\n', replayed True\n";
    assert!(said.starts_with(&format!("wrote 28 bytes\n{runs}error[outside_workspace]: ")), "{said}");
    assert_eq!(sandbox.sh("cat greeted").ok(), "hello\n");
}

fn approval_proxy(sandbox: &Sandbox, mut python: Command) {
    let calls = [
        (json!({"tool": "write", "path": "docs/a", "text": "yes"}), json!([["docs", "docs/a"], true, null])),
        (json!({"tool": "run", "command": "echo no | tee docs/a b"}), json!([["b", "docs/a"], false, null])),
        (
            json!({"tool": "run", "command": "touch docs/.envrc"}),
            json!([["docs/.envrc"], false, "sensitive"]),
        ),
        (json!({"tool": "read", "path": "b"}), json!([[], false, "not_found"])),
    ];
    sandbox.outside.write("calls", calls.iter().map(|(call, _)| format!("{call}\n")).collect::<String>());
    python.words("../examples/approval_proxy.py . docs/*");
    let said = python.stdin(File::open(sandbox.outside.path("calls")).unwrap()).run().ok();
    let answers = said.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let answers: Vec<_> = answers.map(|it| json!([it["changed"], it["applied"], it["error"]])).collect();
    assert_eq!(answers, calls.map(|(_, answer)| answer));
    assert_eq!(sandbox.sh("ls -A docs; cat docs/a; test ! -e b").ok(), "a\nyes");
    assert_eq!(sandbox.ctl("branch list").ok(), "");
}
