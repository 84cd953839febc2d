//! The frames of `execctl stdio`, and what `--via` leaves to the far side.

use super::*;

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_be_bytes(), message].concat()
}

/// The replies on stdout, which must hold nothing else, sorted by id.
fn replies(mut stdout: &[u8]) -> Vec<Reply> {
    let mut replies = Vec::new();
    while let Some((length, rest)) = stdout.split_first_chunk() {
        let (message, rest) = rest.split_at(u32::from_be_bytes(*length) as usize);
        replies.push(Reply::decode(message).unwrap());
        stdout = rest;
    }
    assert!(stdout.is_empty());
    replies.sort_by(|a, b| a.id.cmp(&b.id));
    replies
}

#[test]
fn every_frame_is_answered_before_it_exits() {
    each_user(|sandbox| {
        let large = Upload { handle: "h".into(), data: vec![0; 2 * MAX_FRAME].into(), ..Upload::default() };
        let frames = [
            Vec::new(),
            request("a", large).encode_to_vec(),
            request("b", sh("echo made > file")).encode_to_vec(),
        ];
        let ran = sandbox.execctl_with(frames.map(|it| framed(&it)).concat(), &["stdio"]);
        assert_eq!(ran.code, Some(0), "{}", ran.stderr);
        let replies = replies(&ran.stdout);
        let codes: Vec<_> =
            replies.iter().map(|it| (&*it.id, it.error().map(|error| &*error.code))).collect();
        assert_eq!(codes, [("", Some("invalid_request")), ("a", Some("too_large")), ("b", None)]);
        assert_eq!(sandbox.tree.read("file"), "made\n");
    });
}

#[test]
fn a_command_gets_its_variables_unless_the_caller_sends_some() {
    let sandbox = Sandbox::new(None);
    let echo = sh("echo $TZ/$LANG/$API_TOKEN");
    let caller = Caller { env: [("LANG".into(), "near".into())].into(), ..Caller::default() };
    let requests = [request("a", echo.clone()), request("b", Exec { caller: Some(caller), ..echo })];
    sandbox.outside.write("frames", requests.map(|it| framed(&it.encode_to_vec())).concat());
    let mut stdio = sandbox.client();
    stdio.arg("stdio").env("TZ", "far").env("LANG", "far").env("API_TOKEN", "made-up");
    let ran = stdio.stdin(File::open(sandbox.outside.path("frames")).unwrap()).run();
    let said = |reply| text(&Answer::of::<Exec>(reply).unwrap().result, false);
    assert_eq!(Vec::from_iter(replies(&ran.stdout).into_iter().map(said)), ["far/far/\n", "/near/\n"]);
}

#[test]
fn text_and_half_a_frame_are_refused() {
    let sandbox = Sandbox::new(None);
    let mkdir = framed(&request("a", mkdir("dir")).encode_to_vec());
    for stdin in [b"{\"list\": {}}\n", &mkdir[..mkdir.len() - 1], &mkdir[..2]] {
        assert!(sandbox.execctl_with(stdin, &["stdio"]).refused("invalid_request").contains("big-endian"));
    }
    assert!(!sandbox.tree.has("dir"));
}

#[test]
fn a_missing_host_is_told_in_a_frame() {
    let ran = Sandbox::new(None).ctl("--socket nowhere stdio");
    ran.refused("disconnected");
    assert!(replies(&ran.stdout)[0].error().unwrap().is(Code::Disconnected));
}

#[test]
fn it_exits_when_its_caller_has_gone_though_a_reply_is_owed() {
    let sandbox = Sandbox::new(None);
    let mut stdio = sandbox.client().arg("stdio").converse();
    let exec = request("a", sh("touch started; sleep 600"));
    stdio.stdin.take().unwrap().write_all(&framed(&exec.encode_to_vec())).unwrap();
    eventually("the command starts", || sandbox.tree.has("started"));
    drop(stdio.stdout.take());
    eventually("it exits", || stdio.try_wait().unwrap().is_some());
    assert!(sandbox.ctl("ps").ok().contains("sleep 600"));
}

#[test]
fn it_fails_if_its_host_goes_while_a_reply_is_owed() {
    let sandbox = Sandbox::new(None);
    let mut stdio = sandbox.client().arg("stdio").converse();
    let requests = [request("a", Log { wait_ms: 60_000, ..Log::default() }), request("b", Hello {})];
    let frames = requests.map(|it| framed(&it.encode_to_vec())).concat();
    stdio.stdin.take().unwrap().write_all(&frames).unwrap();
    stdio.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    sandbox.restart();
    let ran = finish(stdio);
    assert!(ran.refused("disconnected").contains("send the same ids"));
}

#[test]
fn the_far_side_gives_the_home_the_tools_and_the_meaning_of_paths() {
    each_user(|far| {
        let (near, login) = (Sandbox::new(None), Login::new(far));
        far.home.executable(".local/bin/far-tool", "#!/bin/sh\necho far\n");
        far.home.write("project/file", "");
        far.home.write("data/one", "1\n");
        far.home.write("more/two", "2\n");
        far.home.write("filed/three", "3\n");
        near.tree.write("p.toml", "allow_read = ['~/filed']");
        let mut execctl = near.client();
        execctl.env("CARGO_HOME", near.home.path("cargo")).args(["--via", &login.command(), "-C", "project"]);
        execctl.words("--allow-read data --allow-read ~/more --policy p.toml run -- sh -c");
        let ran = execctl
            .arg("far-tool; echo $HOME $PWD $CARGO_HOME; cat ~/data/one ~/more/two ~/filed/three")
            .run();
        let home = far.home.root.display();
        assert_eq!((ran.ok(), &*ran.stderr), (format!("far\n{home} {home}/project\n1\n2\n3\n"), ""));

        let via = |args: &[&str]| near.execctl(&[&["--via", &login.command()], args].concat());
        via(&["workspace", "create", "named", "../work"]).ok();
        via(&["workspace", "rebuild", "named"]).ok();
        assert_eq!(via(&["-w", "named", "run", "--", "far-tool"]).ok(), "far\n");
        via(&["shutdown"]).ok();
        assert!(!far.own_socket().exists());
        assert!(!near.state().exists());
    });
}

#[test]
fn a_way_that_leads_nowhere_says_why() {
    let near = Sandbox::new(None);
    for (via, why) in [
        ("echo 'no route to box' >&2; false", "no route to box"),
        ("env PATH=/nowhere", "No such file"),
        ("true", "without a word"),
        ("cat #", "leave out -t"),
        ("yes", "prints something else"),
    ] {
        let ran = near.execctl(&["--via", via, "ls"]);
        assert!(ran.refused("disconnected").contains(why), "{}", ran.stderr);
    }
    assert_eq!(near.ctl("--via true ls --socket s").code, Some(2));
    near.ctl("--via true serve").refused("invalid_request");
}

#[test]
fn ctrl_c_ends_the_far_command() {
    let (far, near) = (Sandbox::new(None), Sandbox::new(None));
    let login = Login::new(&far);
    let mut run = near.client();
    // Not a shell: dash sits on a SIGINT that comes just before it forks.
    far.tree.write("line", "\n");
    run.args(["--via", &login.command(), "-C", "../work", "run", "--", "tail", "-f", "line"]);
    let mut run = run.process_group(0).spawn().unwrap();
    run.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    rustix::process::kill_process_group(rustix::process::Pid::from_child(&run), Signal::INT).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert!(!far.ctl("ps").ok().contains("tail"));
    assert_eq!(login.count(), 1);
}
