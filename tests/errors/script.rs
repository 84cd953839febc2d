//! Runs the paragraphs of one topic.

use super::*;

pub fn follow(cases: &str) {
    let failed =
        cases.split("\n\n").filter(|case| std::panic::catch_unwind(|| paragraph(case)).is_err()).count();
    assert_eq!(failed, 0, "paragraphs failed");
}

fn paragraph(case: &str) {
    let as_root = case.lines().any(|line| line == "root");
    if as_root && !is_root() {
        return skip("a paragraph needs root");
    }
    let mut shell = Shell::start((is_root() && !as_root).then_some(ORDINARY), as_root);
    // The last failure, until it has been got past.
    let mut stuck: Option<(&str, Error)> = None;
    let mut said = String::new();
    for line in case.lines().filter(|line| !line.starts_with('#') && *line != "root") {
        match (line.split_once(' ').unwrap_or((line, "")), &stuck) {
            (("needs", program), _) => {
                if shell.run(&format!("command -v {program}")).code != Some(0) {
                    return skip(&format!("a paragraph needs {program}"));
                }
            }
            (("$", command), _) => {
                let ran = shell.run(command);
                assert_eq!(ran.code, Some(0), "{line}\n{}{}", ran.text(), ran.stderr);
                (stuck, said) = (None, ran.text() + &ran.stderr);
            }
            ((">", hint), None) => assert!(said.contains(&hint["hint: ".len()..]), "{line}\n{said}"),
            (("!", command), None) => stuck = Some((command, shell.refusal(command))),
            ((">", expected), Some((command, error))) => {
                let (code, words) = expected.split_once(": ").unwrap();
                assert!(error.code == code && error.next.contains(words), "! {command}\n{line}\n{error:?}");
            }
            (("~", _), Some((command, error))) => {
                assert_eq!(error.retry(), Retry::Never, "! {command}\n{error:?}");
                assert_eq!(shell.refusal(command).next, error.next, "! {command}");
                stuck = None;
            }
            _ => panic!("out of place: {line}"),
        }
    }
    assert_eq!(stuck, None, "no way past it is shown");
}

struct Shell {
    process: Child,

    sandbox: Sandbox,
}

impl Shell {
    fn start(user: Option<u32>, own_mounts: bool) -> Self {
        let sandbox = Sandbox::new(user);
        let mut command = sandbox.command(if own_mounts { "unshare" } else { "bash" });
        command.args(own_mounts.then_some(["--mount", "bash"]).into_iter().flatten());
        command.env("EXECCTL", sandbox.path_of("execctl")).env("O", &sandbox.outside.root);
        command.env("FAULT_C", include_str!("fault.c"));
        let mut shell = Self { process: command.converse(), sandbox };
        shell.run(include_str!("prelude.sh")).ok();
        shell
    }

    fn run(&mut self, command: &str) -> Ran {
        // New files each time, since what runs in the background keeps the old ones.
        self.process
            .tell(&format!("rm -f $O/.out $O/.err; {{ {command}\n}} >$O/.out 2>$O/.err </dev/null; echo $?"));
        let status = self.process.next_line();
        let said = |name| fs::read(self.sandbox.outside.path(name)).unwrap_or_default();
        let stderr = String::from_utf8_lossy(&said(".err")).into();
        Ran { code: status.and_then(|it| it.parse().ok()), stdout: said(".out"), stderr }
    }

    fn refusal(&mut self, command: &str) -> Error {
        let before = self.run("survey").stdout;
        let ran = self.run(command);
        let error = error_in(&ran).filter(|_| ran.code != Some(0));
        let error =
            error.unwrap_or_else(|| panic!("! {command}\nis not refused: {}{}", ran.text(), ran.stderr));
        if error.effect() == Effect::None {
            assert!(self.run("survey").stdout == before, "! {command}\nchanged the workspace: {error:?}");
        }
        error
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}

/// The first error among the replies, or else the one on stderr.
fn error_in(ran: &Ran) -> Option<Error> {
    let replied = |line: &str| serde_json::from_str::<Reply>(line).ok()?.error().cloned();
    ran.text().lines().find_map(replied).or_else(|| {
        let (code, rest) = ran.stderr.split_once("error[")?.1.split_once("]: ")?;
        let (message, next) = rest.split_once("\nnext: ")?;
        Some(Error { code: code.into(), message: message.into(), next: next.into(), ..Error::default() })
    })
}
