//! A lone execd with a state directory runs no command twice, though it is killed.

use super::*;

fn is(reply: Option<Reply>, code: Code) -> bool {
    reply.unwrap().error().is_some_and(|error| error.is(code))
}

#[test]
fn an_effect_that_ended_is_replayed_until_it_is_forgotten() {
    each_user(|sandbox| {
        let command = || "server".to_owned();
        let effects = [
            ("exec", sh("echo ran >> runs; echo hi").into()),
            ("server", Exec { detach: true, keep_stdin: true, ..sh("echo up >> ups; exec cat") }.into()),
            ("input", Input { command: command(), data: "x".into(), ..Input::default() }.into()),
            ("signal", execd_proto::Signal { command: command(), signal: 18, ..Default::default() }.into()),
            ("kill", Action::from(Kill { command: command(), grace_ms: None })),
        ];
        let lone = journalled(sandbox);
        let first = effects.clone().map(|(id, action)| lone.try_send(id, action).unwrap());
        assert!(first.iter().all(|reply| reply.error().is_none()), "{first:?}");
        assert!(is(lone.try_send("refused", Exec { cwd: "none".into(), ..sh("true") }), Code::NotFound));
        lone.kill();

        let lone = journalled(sandbox);
        let again = effects.clone().map(|(id, action)| lone.try_send(id, action).unwrap());
        assert_eq!(again, first.map(|reply| Reply { replayed: true, ..reply }));
        assert_eq!(sandbox.tree.read("runs"), "ran\n");
        assert!(is(lone.try_send("exec", sh("true")), Code::IdConflict));
        assert!(lone.try_send("refused", sh("true")).unwrap().error().is_none());
        lone.call(Forget { ids: vec!["exec".into()], all: false }).unwrap();
        lone.kill();

        assert!(journalled(sandbox).recall("exec").is_none());
    });
}

#[test]
fn a_command_that_was_cut_off_has_an_unknown_outcome() {
    each_user(|sandbox| {
        let fatal = || sh("echo ran >> runs; kill -9 $PPID; exec sleep 600");
        assert!(journalled(sandbox).try_send("it", fatal()).is_none());
        assert!(is(journalled(sandbox).try_send("it", fatal()), Code::OutcomeUnknown));
        assert_eq!(sandbox.tree.read("runs"), "ran\n");
    });
}
