//! An agent's requests for access, at a terminal and without one.

use super::*;

const QUESTION: &str = "? [y/N] ";
/// Colours, a scrolling region, and reports of the mouse and of pastes.
const DRAWING: &str = r"\033[2;3H\033[1;31mred\033[5;9r\033[7;4H\033[32mgreen\033[?1000h\033[?2004h\033[?25l";

fn screen(seen: &str) -> vt100::Screen {
    let mut terminal = vt100::Parser::new(40, 120, 0);
    terminal.process(seen.as_bytes());
    terminal.screen().clone()
}

fn at_terminal(sandbox: &Sandbox, execctl: &mut Command) -> Person {
    install(sandbox, "puppet", PUPPET);
    let mut person = Person::starts(execctl.words("agent puppet"));
    person.sees("ready");
    person
}

/// Has the puppet run a line, answers each question, and gives the rest of what is shown.
#[track_caller]
fn run(person: &mut Person, line: &str, answers: &[(&str, &str)]) -> String {
    person.seen.clear();
    person.types(&format!("{line}; echo DO$()NE\r"));
    for (question, answer) in answers {
        person.sees(question);
        person.seen.clear();
        person.types(answer);
    }
    person.sees("DONE");
    person.seen.rsplit("DO$()NE").next().unwrap().into()
}

fn leave(mut person: Person) -> String {
    person.types("\x04");
    assert_eq!(person.waits(), Some(0), "{}", person.seen);
    person.seen
}

#[test]
fn a_question_has_a_plain_screen_and_puts_the_agents_back() {
    let sandbox = Sandbox::new(None);
    for first in ["", r"\033[?1049h"] {
        // The output stops inside a sequence, and goes on while the question is up.
        let line = format!(
            r#"stty -echo; printf 'shell{first}{DRAWING}\033[3'; read -r go
            execctl grant request --allow-net a.test --why "$(printf 'be\033[2Jcause')" > /dev/null 2>&1 &
            until [ -e $GO ]; do sleep 0.01; done; printf '4mblue'; wait $!; printf " $?."; read -r go; printf "<$go>""#
        );
        let go = sandbox.outside.mkdir(format!("go{}", first.len()));
        let flags = format!("agent --allow-read {0} --set-env GO={0}/go -- sh -c", go.root.display());
        let mut person = Person::runs(&sandbox, &flags, &[&line]);
        person.sees("\x1b[?25l\x1b[3");
        let drawn = person.seen.clone();
        person.types("\r");
        person.sees(QUESTION);
        let asking = screen(&person.seen);
        assert_has(
            &asking.contents(),
            &[r#"says "be\u{1b}[2Jcause""#, "while sh runs", "let sh reach a.test? [y/N]"],
        );
        assert!(!asking.contents().contains("green") && !asking.bracketed_paste() && !asking.hide_cursor());
        assert_eq!(asking.mouse_protocol_mode(), vt100::MouseProtocolMode::None);

        go.write("go", "");
        person.types("a\r");
        person.sees(" 0.");
        let (shown, wanted) = (screen(&person.seen), screen(&format!("{drawn}4mblue 0.")));
        assert_eq!(shown.contents(), wanted.contents());
        assert!(
            shown.state_formatted() == wanted.state_formatted()
                && shown.alternate_screen() != first.is_empty()
        );
        person.types("later\r");
        person.sees("<later>");
        assert_eq!(person.waits(), Some(0));
    }
}

#[test]
fn keys_that_were_typed_ahead_do_not_answer() {
    let sandbox = Sandbox::new(None);
    let line = "echo ready; read -r go; execctl grant request --allow-net a.test --why x";
    let mut person = Person::runs(&sandbox, "agent -- sh -c", &[line]);
    person.sees("ready");
    person.types("\ry\r");
    // The screen has been taken, and the question is not on it yet.
    person.sees("\x1b[2J");
    if !person.seen.contains(QUESTION) {
        person.types("y\n");
    }
    person.sees(QUESTION);
    person.types("\x03");
    assert_eq!(person.waits(), Some(1), "{}", person.seen);
    assert_has(&person.seen, &["the request was denied"]);
}

#[test]
fn a_yes_lasts_for_one_command_or_while_the_agent_runs_or_until_it_is_revoked() {
    let sandbox = Sandbox::new(None);
    let servers = [(); 3].map(|()| Server::start());
    let fetch =
        servers.each_ref().map(|it| format!("curl -fs http://{}/ || echo -n no;", it.address)).concat()
            + "echo";
    let mut person = at_terminal(&sandbox, &mut sandbox.client());
    for (server, answer) in servers.iter().zip(["c\r", "a\r", "y\r"]) {
        let ask = format!("execctl grant request {} --why test", server.allowed());
        assert_has(&run(&mut person, &ask, &[(QUESTION, answer)]), &["allowed --allow-net"]);
    }
    assert_has(&run(&mut person, &format!("tool Read true; tool Bash '{fetch}'"), &[]), &["hellohellohello"]);
    assert_has(&run(&mut person, &format!("tool Bash '{fetch}'"), &[]), &["nohellohello"]);
    assert_has(&leave(person), &["execctl grant revoke ask-"]);
    assert_eq!(sandbox.ctl_sh("agent", &fetch).ok(), "nonohello\n");
}

#[test]
fn the_owner_says_where_a_secret_may_go() {
    let (sandbox, server) = (Sandbox::new(None), Server::start());
    let mut person = at_terminal(&sandbox, sandbox.client().env("TOKEN", "made-up-value"));
    let unset = "UNSET is not set here";
    assert_has(
        &run(&mut person, "execctl grant request --secret UNSET --why x", &[(unset, "y\r")]),
        &["was denied"],
    );

    let (which, place, right) =
        ("use the secret TOKEN? [y/N] ", "Where may TOKEN be sent?", format!("{}\r", server.address));
    let answers = [(which, "a\r"), (place, "https://wrong\r"), (which, "a\r"), (place, &right)];
    let line = format!(
        r#"$(execctl grant request --secret TOKEN --why x 2>&1 | grep -o 'export [^`]*'); curl -s -H "X-Key: $TOKEN" {}; env"#,
        server.address
    );
    let shown = run(&mut person, &line, &answers);
    assert!(shown.contains("-stands-for-a-secret") && !shown.contains("made-up-value"), "{shown}");
    assert_has(&server.heads().concat(), &["made-up-value"]);
    leave(person);
}

#[test]
fn a_request_can_be_answered_elsewhere_and_one_that_does_not_fit_the_screen_only_there() {
    let sandbox = Sandbox::new(None);
    let mut person = at_terminal(&sandbox, &mut sandbox.client());
    person.resizes(40, 10);
    let hosts: String = (0..16).map(|it| format!(" --allow-net host-number-{it}.example.test")).collect();
    let ask = format!("execctl grant request {hosts} --why x");
    assert_has(&run(&mut person, &ask, &[("Enter says no", "y\r")]), &["was denied"]);

    person.seen.clear();
    person.types(&format!("{ask}\r"));
    person.sees("Enter says no");
    let listed = sandbox.ctl("grant list").ok();
    sandbox.ctl(&format!("grant allow {}", listed.split(' ').next().unwrap())).ok();
    person.sees("allowed --allow-net");
    leave(person);
}

#[test]
fn ask_puts_each_refused_connection_to_the_person() {
    let (sandbox, server) = (Sandbox::new(None), Server::start());
    let mut person = Person::runs(&sandbox, "agent --ask -- curl -s", &[&server.address.to_string()]);
    person.sees(&format!("let curl reach {}{QUESTION}", server.address));
    person.types("a\r");
    person.sees("hello");
    assert_eq!(person.waits(), Some(0));
}

#[test]
fn without_a_terminal_one_line_says_how_to_answer() {
    each_user(|sandbox| {
        let data = sandbox.outside.mkdir("data");
        data.write("file", "contents");
        let mut agent = Puppet::start(sandbox, "");
        let mut said = BufReader::new(agent.0.stderr.take().unwrap()).lines();
        agent.0.tell(&format!(
            "execctl grant request --allow-read {0} --why fixtures > /dev/null 2>&1; cat {0}/file",
            data.root.display()
        ));
        let line = said.next().unwrap().unwrap();
        assert_has(&line, &["puppet asks for --allow-read", "fixtures"]);
        sandbox.ctl(line.split('`').nth(1).unwrap().strip_prefix("execctl").unwrap()).ok();
        assert_eq!(agent.0.line(), "contents");

        // One that nobody answers ends with the agent.
        assert_has(&agent.does("execctl grant request --allow-net a.test --why x --detach"), &["ask-"]);
        agent.ends();
        assert!(!sandbox.ctl("grant list").ok().contains("pending"));
    });
}
