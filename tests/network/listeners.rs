//! The machine's ports and sockets, inside a cell.

use super::*;

/// A socket of the sandbox's user that tells each client its uid, once the client has finished sending.
pub fn uid_teller(sandbox: &Sandbox, name: &str) -> PathBuf {
    let path = sandbox.outside.path(name);
    let listener = UnixListener::bind(&path).unwrap();
    chown(&path, sandbox.tree.owner, None).unwrap();
    sandbox.outside.chmod(name, 0o600);
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let uid = rustix::net::sockopt::socket_peercred(&client).unwrap().uid.as_raw();
            let _ = client.read_to_end(&mut Vec::new()).and_then(|_| write!(client, "{uid}"));
        }
    });
    path
}

/// A shell line that prints what the socket at `path` says.
pub fn hear(path: impl AsRef<Path>) -> String {
    let script =
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); s.shutdown(1)";
    format!("python3 -c '{script}; print(s.recv(99).decode(), end=\"\")' {}", path.as_ref().display())
}

pub fn uid_of(sandbox: &Sandbox) -> String {
    sandbox.tree.owner.unwrap_or(rustix::process::geteuid().as_raw()).to_string()
}

#[test]
fn one_port_of_the_machine_appears_on_the_cells_loopback() {
    let [server, other] = [(); 2].map(|()| Server::at("127.0.0.1:0", None));
    let (port, closed) = (server.address.port(), other.address.port());
    each_user(|sandbox| {
        let line = format!("curl -fsS localhost:{port} 127.0.0.1:{port} && ! curl -s localhost:{closed}");
        for flag in [format!("--allow-port {port}"), server.allowed()] {
            assert_eq!(sandbox.ctl_sh(&format!("{flag} run"), &line).ok(), "hellohello");
        }
        let without = sandbox.sh(&format!("curl -s localhost:{port}"));
        assert_eq!(without.code, Some(7));
        assert_has(&without.stderr, &[&format!("pass --allow-port {port}.")]);
    });
    assert_eq!(other.heads(), [""; 0]);
}

#[test]
fn a_socket_appears_at_its_path_and_sees_the_owner() {
    each_user(|sandbox| {
        sandbox.outside.mkdir("run");
        let [real, other, at_home] =
            ["run/agent", "run/other", "home/agent"].map(|it| uid_teller(sandbox, it));
        sandbox.outside.symlink("link", &real);
        let link = sandbox.outside.path("link");
        let flags = format!("--allow-socket {} --allow-socket {} run", link.display(), at_home.display());
        let brought_in = format!("/.execd/sockets{}", real.display());
        let line = [hear(&real), hear(&link), hear(&at_home), hear(&brought_in)].join(" && ");
        assert_eq!(sandbox.ctl_sh(&flags, &line).ok(), uid_of(sandbox).repeat(4));
        for line in [
            hear(other),
            format!("rm -f {brought_in}"),
            "touch /.execd/sockets/new".into(),
            "touch /new".into(),
        ] {
            assert_eq!(sandbox.ctl_sh(&flags, &line).code, Some(1), "{line}");
        }
        assert_eq!(sandbox.sh(&hear(&at_home)).code, Some(1));
    });
}

#[test]
fn a_real_ssh_agent_answers() {
    skip_unless!(Path::new("/usr/bin/ssh-agent").exists(), "there is no ssh-agent");
    let sandbox = Sandbox::new(None);
    let socket = sandbox.outside.path("agent").display().to_string();
    let mut agent = sandbox.outside.command("ssh-agent");
    let mut agent = Background(agent.args(["-D", "-a", &socket]).stdout(Stdio::piped()).spawn().unwrap());
    agent.0.line();
    let words = format!("--allow-socket {socket} run --env SSH_AUTH_SOCK={socket}");
    let line = "ssh-keygen -qt ed25519 -N '' -C canary -f key && ssh-add -q key && rm key && ssh-add -l";
    assert_has(&sandbox.ctl_sh(&words, line).ok(), &["canary"]);
}

#[test]
fn a_command_cannot_point_an_allowed_socket_at_another() {
    each_user(|sandbox| {
        let (own, secret) = (uid_teller(sandbox, "work/socket"), uid_teller(sandbox, "secret"));
        let (flags, ask) = ("--allow-socket socket run", hear(format!("/.execd/sockets{}", own.display())));
        let line = format!("{ask}; ln -sf {} socket; echo /; {ask}", secret.display());
        assert_eq!(sandbox.ctl_sh(flags, &line).text(), uid_of(sandbox) + "/\n");
        assert_has(sandbox.ctl_sh(flags, "true").refused("denied"), &["symlink that commands can change"]);
    });
}

#[test]
fn only_a_socket_that_is_not_the_hosts_can_be_allowed() {
    let sandbox = Sandbox::new(None);
    let run = |path: PathBuf| sandbox.ctl_sh(&format!("--allow-socket {} run", path.display()), "true");
    run(sandbox.home.path(".gitconfig")).refused("wrong_type");
    run(sandbox.home.path("missing")).refused("not_found");
    run(sandbox.own_socket()).refused("denied");
}

#[test]
fn a_root_host_connects_and_listens_as_its_client() {
    skip_unless!(has_root());
    let (host, alice) = (Served::new(), Sandbox::new(Some(ALICE)));
    let as_alice = |words: &str, line: &str| {
        host.ctl_as(&alice, &[&words.split(' ').collect::<Vec<_>>()[..], &["sh", "-c", line]].concat())
    };
    let socket = uid_teller(&alice, "agent");
    let words = format!("--allow-socket {} run", socket.display());
    assert_eq!(as_alice(&words, &hear(&socket)).ok(), ALICE.to_string());
    // Root's network process has no capability with which to pass the socket's mode.
    let by_root = ["--allow-socket", socket.to_str().unwrap(), "run", "true"];
    host.execctl(&by_root).refused("denied");
    chown(&socket, Some(0), None).unwrap();
    as_alice(&words, "true").refused("denied");

    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    let address = listener.local_addr().unwrap();
    let owner = std::thread::spawn(move || {
        let (_open, from) = listener.accept().unwrap();
        let ends = (format!(":{:04X}", from.port()), format!("0200007F:{:04X}", address.port()));
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.find(|row| row[1].ends_with(&ends.0) && row[2] == ends.1).unwrap()[7].to_owned()
    });
    as_alice(&format!("--allow-net {address} run"), &format!("curl -s http://{address}/")).ok();
    assert_eq!(owner.join().unwrap(), ALICE.to_string());

    let first_free = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start").unwrap();
    match first_free.trim().parse::<u16>().unwrap() {
        ..2 => skip("any user may listen on any port here"),
        first => {
            let refused = host.connect_as(ALICE);
            let name = refused.names().remove(0);
            let forward =
                execd_proto::Forward { port: 3000, host_port: (first - 1).into(), branch: String::new() };
            assert_eq!(refused.to(&name).call(forward).unwrap_err().code, "denied");
        }
    }
}
