//! Ports, sockets and variables.

use super::*;

#[test]
fn a_port_is_named_if_the_machine_listens_there_and_nothing_connects_to_it() {
    skip_unless!(has_tools());
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    // Bound, so that nothing else can listen there.
    let closed = rustix::net::socket(rustix::net::AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&closed, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let closed = TcpListener::from(closed);
    let lines = [
        "curl -sS http://localhost:PORT/",
        "curl -s http://127.0.0.1:PORT/",
        "git ls-remote git://localhost:PORT/a",
        "bash -c 'echo >/dev/tcp/127.0.0.1/PORT'",
        r#"node -e 'require("net").connect(PORT, "127.0.0.1")'"#,
        "python3 client.py",
    ];
    each_user(|sandbox| {
        let ending = format!("a loopback of its own; pass --allow-port {port}.");
        for (port, ending) in [(port, &*ending), (closed.local_addr().unwrap().port(), "")] {
            let client =
                format!("import socket\nPORT = {port}\nsocket.create_connection(('localhost', PORT))\n");
            sandbox.tree.write("client.py", client);
            let lines = lines.map(|line| line.replace("PORT", &port.to_string()));
            each_says(sandbox, "run", &lines.each_ref().map(|line| (&**line, ending)));
        }
        each_says(sandbox, "run", &[(&format!("echo serving on localhost:{port}; false"), "")]);
    });
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
}

#[test]
fn a_socket_is_named_and_so_is_the_ssh_agent() {
    skip_unless!(has_tools() && installed("ssh-add"));
    each_user(|sandbox| {
        let path = sandbox.outside.mkdir("run").path("it.sock");
        let _server = UnixListener::bind(&path).unwrap();
        chown(&path, sandbox.tree.owner, sandbox.tree.owner).unwrap();
        let ending = "pass --allow-socket OUT/run/it.sock.";
        let docker =
            "s=it.sock; echo Cannot connect to the Docker daemon at unix://OUT/run/$s. Is it running?; false";
        let cases = [
            (r#"node -e 'require("net").connect("OUT/run/" + "it.sock")'"#, ending),
            (docker, ending),
            ("curl -sS --unix-socket ../run/it.sock http://localhost/", ending),
        ];
        each_says(sandbox, "run", &cases);

        let ending = r#"the cell has no ssh agent; pass --allow-socket "$SSH_AUTH_SOCK"."#;
        let env = [("SSH_AUTH_SOCK", &*path_str(&path))];
        each_says_with(sandbox, &env, "run", &[("ssh-add -l", ending)]);
        each_says_with(sandbox, &env, "--set-env SSH_AUTH_SOCK run", &[("ssh-add -l", ending)]);
        each_says(sandbox, "run", &[("ssh-add -l", "")]);
    });
}

#[test]
fn a_variable_is_named_if_the_caller_has_it() {
    skip_unless!(has_tools());
    each_user(|sandbox| {
        sandbox.tree.write("unbound", "set -u; echo $API_KEY\n");
        sandbox.tree.write("Makefile", "ifndef API_KEY\n$(error API_KEY is not set)\nendif\n");
        sandbox.tree.write("a.js", "throw new Error('Missing required environment variable: API_KEY')");
        let lines = [
            "sh unbound",
            "bash unbound",
            "make",
            "node a.js",
            r#"python3 -c 'import os; os.environ["API_KEY"]'"#,
            r#"test -n "$API_KEY""#,
        ];
        let ending = "your variable API_KEY is not passed to commands; if it is for an HTTP server, pass --secret \
            API_KEY@HOST. To let commands read it, pass --set-env API_KEY.";
        each_says_with(sandbox, &[("API_KEY", SECRET)], "run", &lines.map(|line| (line, ending)));
        each_says_with(
            sandbox,
            &[("MODE", "a")],
            "run",
            &[("set -u; echo $MODE", "commands; pass --set-env MODE.")],
        );
        each_says(
            sandbox,
            "run",
            &[("sh unbound", ""), ("git config --global -l", "; leave out `--global`.")],
        );
        each_says_with(sandbox, &[("API_KEY", SECRET)], "run --env API_KEY=a", &[("node a.js", "")]);
    });
}

#[test]
fn a_command_that_succeeds_ends_with_its_own_output() {
    skip_unless!(installed("npm") && installed("curl"));
    each_user(|sandbox| {
        let scripts = json!({"test": "curl -s https://blocked.test; echo passed"});
        sandbox.tree.write("package.json", json!({"scripts": scripts}).to_string());
        let ran = sandbox.ctl("run npm test");
        assert!(ran.ok().ends_with("passed\n") && ran.stderr.is_empty(), "{ran:?}");
        assert!(!sandbox.ctl("run --dry-run npm test").stderr.contains("error["));
        sandbox.ctl("--id it run --detach npm test").ok();
        assert_eq!(sandbox.ctl("wait it").stderr, "");
        assert_has(
            &sandbox.ctl("--json wait it").json()["wait"]["denied"].to_string(),
            &["blocked.test:443"],
        );
        assert_has(&sandbox.ctl("run curl -s https://blocked.test").stderr, &["error[needs_grant]"]);
    });
}
