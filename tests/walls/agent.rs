//! The agent role is told of walls, and learns nothing of what is behind them.

use super::*;

#[test]
fn a_model_gets_the_same_answer_whatever_exists() {
    skip_unless!(installed("curl"));
    each_user(|sandbox| {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, data) = (server.local_addr().unwrap().port(), path_str(sandbox.outside.path("data")));
        let lines = [
            "cat ../data".into(),
            "test -e ../data".into(),
            format!("curl -s localhost:{port}"),
            "set -u; echo $API_KEY".into(),
        ];
        sandbox.outside.executable("data/tool", "");
        let mut model = Model::start(sandbox, &[]);
        let with = lines.each_ref().map(|line| model.run(line));
        drop(server);
        fs::remove_dir_all(&data).unwrap();
        assert_eq!(lines.each_ref().map(|line| model.run(line)), with);
        assert_has(
            &with[0],
            &["which may exist outside", &format!(r#"request_access with {{"read":["{data}"]}}"#)],
        );
        assert_has(&with[2], &[&format!(r#"request_access with {{"ports":[{port}]}}"#)]);
        assert_has(
            &with[3],
            &["ask the workspace's owner for --secret API_KEY@HOST, or for --set-env API_KEY"],
        );
        assert_has(&model.run("mkdir ../wt"), &["/wt", r#"request_access with {"write":["#]);
        assert_has(&model.run("touch .claude/a"), &["read-only while a model works here", r#"{"write":["#]);
    });
}

#[test]
fn an_operators_lines_cannot_be_read_back() {
    each_host(|host| {
        let operator = host.with_workspace();
        let agent = host.connect();
        agent.call(Narrow { name: operator.workspace.clone() }).unwrap();
        host.outside.write("there", "");
        let caller = Some(Caller { withheld: strings(&["KEY_THERE"]), ..Caller::default() });
        for (id, line) in
            [("path", "cat ../NAME"), ("variable", "set -u; echo $KEY_UPPER"), ("guess", "test $KEY_UPPER")]
        {
            let seen = ["there", "other"].map(|name| {
                let (id, upper) = (format!("{id}-{name}"), name.to_uppercase());
                let exec = Exec {
                    caller: caller.clone(),
                    ..sh(&line.replace("NAME", name).replace("UPPER", &upper))
                };
                let told = operator.call_as(&id, exec.clone()).unwrap().result.ending.unwrap();
                assert_eq!(told.walls.len(), usize::from(name == "there"), "{line}");
                let endings = [
                    agent.call_as(&id, exec).unwrap().result.ending,
                    agent.call(pattern_in(&id, "")).unwrap().status.unwrap().ending,
                    agent.call(Output { command: id.clone(), ..Output::default() }).unwrap().ending,
                    agent
                        .call(Ps { command: id.clone(), ..Ps::default() })
                        .unwrap()
                        .commands
                        .remove(0)
                        .ending,
                    agent.call(kill(&id)).unwrap().status.unwrap().ending,
                ];
                let seen = endings.map(|it| it.map(|it| (it.walls, it.suspects)));
                format!("{seen:?}").replace(name, "NAME").replace(&upper, "UPPER")
            });
            assert_eq!(seen[0], seen[1]);
            assert_eq!(seen[0].contains("If you need"), id != "guess", "{}", seen[0]);
        }
    });
}
