//! `execctl run` and the verbs around it.

use super::*;

/// Starts `execctl run`, and waits for the command's first line.
pub fn started(sandbox: &Sandbox, flags: &[&str], line: &str) -> Child {
    first_line(sandbox.client().arg("run").args(flags).args(["sh", "-c", line])).0
}

pub fn signalled(child: Child, with: Signal) -> Ran {
    signal(child.id(), with);
    finish(child)
}

#[test]
fn run_passes_every_byte_through() {
    each_user(|sandbox| {
        let data: Vec<u8> = (0..3_000_000u32).map(|at| (at % 251) as u8).collect();
        let ran = sandbox.execctl_with(&data, &["run", "--", "sh", "-c", "cat; printf 'e\\033r' >&2"]);
        assert!(ran.stdout == data);
        assert_eq!((ran.code, &*ran.stderr), (Some(0), "e\x1br"));
        assert_eq!(sandbox.execctl_with(&data, &["run", "--", "true"]).ok(), "");
        let odd = [
            OsStr::new("run"),
            "printf".as_ref(),
            "%s%s".as_ref(),
            OsStr::from_bytes(b"\xff"),
            "\"".as_ref(),
        ];
        assert_eq!(sandbox.client().args(odd).run().stdout, b"\xff\"");
    });
}

#[test]
fn run_exits_as_the_command_did() {
    each_user(|sandbox| {
        sandbox.tree.write("data", "");
        for (args, code) in [
            (&["sh", "-c", "exit 42"][..], 42),
            (&["sh", "-c", "kill -9 $$"], 137),
            (&["--timeout", "0.05", "sleep", "300"], 124),
            (&["--cwd", "missing", "true"], 125),
            (&["./data"], 126),
            (&["no-such-tool"], 127),
            (&["--detach", "no-such-tool"], 127),
        ] {
            assert_eq!(sandbox.execctl(&[&["run"], args].concat()).code, Some(code), "{args:?}");
        }
        assert!(sandbox.ctl("run no-such-tool").stderr.starts_with("error[not_found]: no-such-tool"));
    });
}

#[test]
fn run_declares_the_environment_and_the_directory() {
    let sandbox = Sandbox::new(None);
    let sub = sandbox.tree.mkdir("sub").root.display().to_string();
    let mut run = sandbox.client();
    run.env("SECRET", "s").env("LC_TIME", "C").args(["run", "--env", "A=b=c", "--cwd", &sub]);
    let ran = run.args(["sh", "-c", "echo $SECRET,$LC_TIME,$A; pwd"]).run();
    assert_eq!(ran.ok(), format!(",C,b=c\n{sub}\n"));
}

#[test]
fn run_with_json_prints_only_the_reply() {
    let ran =
        Sandbox::new(None).execctl_with("hi", &["run", "--json", "--id", "it", "sh", "-c", "cat; exit 3"]);
    let reply = ran.json();
    assert_eq!(
        (ran.code, &reply["id"], &reply["exec"]["ending"]["exit_code"]),
        (Some(3), &"it".into(), &3.into())
    );
    assert_eq!(reply["exec"]["output"][0]["data"], "aGk=");
}

#[test]
fn both_streams_sent_to_one_place_keep_their_order() {
    let sandbox = Sandbox::new(None);
    let file = File::create(sandbox.outside.path("log")).unwrap();
    let mut run = sandbox.client();
    run.args(["run", "sh", "-c", "for n in $(seq 100); do echo $n >&$((n % 2 + 1)); done"]);
    run.stdout(file.try_clone().unwrap()).stderr(file).status().unwrap();
    assert_eq!(sandbox.outside.read("log").as_bytes(), seq(100));
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let sandbox = Sandbox::new(None);
    let mut child = started(&sandbox, &[], "yes");
    child.stdout = None;
    let ran = finish(child);
    assert_eq!((ran.code, &*ran.stderr), (Some(141), ""));
}

#[test]
fn ctrl_c_reaches_the_command_and_sigterm_takes_it_down() {
    each_user(|sandbox| {
        let line = "trap 'echo interrupted; exit 9' INT; trap 'touch ended; exit' TERM; echo up; while :; do sleep 0.01; done";
        let ran = signalled(started(sandbox, &[], line), Signal::INT);
        assert_eq!((ran.code, &*ran.text()), (Some(9), "interrupted\n"));
        assert_eq!(signalled(started(sandbox, &[], line), Signal::TERM).code, Some(143));
        assert!(sandbox.tree.has("ended"));
    });
}

#[test]
fn run_can_be_ended_while_nothing_reads_its_output() {
    let sandbox = Sandbox::new(None);
    let mut child = started(&sandbox, &[], "echo up; head -c 500000 /dev/zero; touch wrote; sleep 300");
    eventually("the pipe is full", || sandbox.tree.has("wrote"));
    let _unread = child.stdout.take();
    assert_eq!(signalled(child, Signal::TERM).code, Some(143));
}

#[test]
fn run_with_a_tty_passes_keys_and_size_and_restores_the_terminal() {
    each_user(|sandbox| {
        let line = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size; while :; do sleep 0.01; done";
        let person = || {
            let mut person = Person::runs(sandbox, "run", &["--tty", "sh", "-c", line]);
            person.sees("40 120\r\n");
            assert!(person.is_raw());
            person
        };
        let mut resized = person();
        resized.resizes(100, 30);
        resized.sees("30 100\r\n");
        resized.types("\x03");
        assert_eq!(resized.waits(), Some(9));

        let mut terminated = person();
        signal(terminated.execctl.id(), Signal::TERM);
        terminated.sees("\x1b[?25h");
        assert_eq!(terminated.waits(), Some(143));

        let mut escaped = person();
        escaped.types("\r~.");
        assert_eq!(escaped.waits(), Some(129));
        assert_eq!(Person::runs(sandbox, "run", &["--tty", "--cwd", "missing", "true"]).waits(), Some(125));
    });
}

#[test]
fn a_command_never_gets_the_callers_terminal() {
    let sandbox = Sandbox::new(None);
    for (flags, check) in
        [("run --no-tty", "[ ! -t 0 -a ! -t 1 -a ! -t 2 ]"), ("run", "[ /dev/stdin -ef /dev/pts/0 ]")]
    {
        let line = format!("{check} && read word && echo got $word");
        let mut person = Person::runs(&sandbox, flags, &["sh", "-c", &line]);
        person.types("typed\n");
        person.sees("got typed");
        assert_eq!(person.waits(), Some(0));
    }
}

#[test]
fn a_tty_command_sees_the_end_of_piped_input() {
    let ran = Sandbox::new(None).execctl_with("a\nb", &["run", "--tty", "sh", "-c", "echo \"[$(wc -c)]\""]);
    assert!(ran.ok().contains("[3]"), "{ran:?}");
}
