//! A company's proxy, named by the caller's variables.

use std::sync::{Arc, Mutex};

use super::machine::*;
use super::*;

const URL: &str = "http://me:canary%40word@10.0.0.8:3128/";
const LOGIN: &str = "Basic bWU6Y2FuYXJ5QHdvcmQ=";

/// A proxy that speaks for every server itself. It forbids port 23, and quotes a request for `down.test`.
struct Company(Arc<Mutex<Vec<String>>>);

impl Company {
    fn start() -> Self {
        let (listener, heard) =
            (TcpListener::bind("10.0.0.8:3128").unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let company = Self(heard.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut lines = BufReader::new(&client).lines().map_while(std::io::Result::ok);
                let mut read = || Vec::from_iter(lines.by_ref().take_while(|it| !it.is_empty())).join("\n");
                let (head, say) = (read(), |text: &str| (&client).write_all(text.as_bytes()).unwrap());
                heard.lock().unwrap().push(head.split(" HTTP/").next().unwrap().to_owned());
                if !head.contains(LOGIN) {
                    say("HTTP/1.1 407 Who\r\n\r\n");
                } else if head.contains(":23 ") {
                    say("HTTP/1.1 403 No\r\n\r\n");
                } else if head.contains("down.test") {
                    say(&format!("HTTP/1.1 503 Down\r\nX-Squid-Error: 1\r\n\r\n{head}"));
                } else {
                    if head.starts_with("CONNECT") {
                        say("HTTP/1.1 200 Open\r\n\r\n");
                        read();
                    }
                    say("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nproxy");
                }
            }
        });
        company
    }

    /// What it has been asked for since the last call.
    fn heard(&self) -> String {
        std::mem::take(&mut *self.0.lock().unwrap()).join(", ")
    }
}

fn behind(sandbox: &Sandbox, variables: &[(&str, &str)]) -> Command {
    let mut execctl = sandbox.client();
    execctl.envs(variables.iter().copied());
    execctl
}

#[test]
fn allowed_servers_are_reached_through_it_and_every_rule_holds() {
    on_own_machine(|| {
        let (company, _servers) = (Company::start(), ["[::]:80", "[::]:23"].map(|it| Server::at(it, None)));
        each_user(|sandbox| {
            let expect = |flags: &str, line: &str, said: &str, lacked: &str, heard: &str| {
                let mut execctl = behind(sandbox, &[("http_proxy", URL), ("HTTPS_PROXY", URL)]);
                assert_eq!(outcome(&mut execctl, flags, line), (said.into(), lacked.into()));
                assert_eq!(company.heard(), heard);
            };
            let line = format!("curl -s far.test/a?b; curl -sp far.test:81; {}", dial("far.test:22"));
            let heard = "GET http://far.test/a?b, CONNECT far.test:81, CONNECT far.test:22";
            expect("--allow-net far.test", &line, "proxyproxyproxy", "", heard);
            let line = format!("curl -fs other.test private.test 10.0.0.2; {}", dial("private.test:22"));
            expect(
                "--allow-net private.test",
                &line,
                "refused",
                "other.test:80 10.0.0.1:80 10.0.0.2:80 10.0.0.1:22",
                "",
            );
            // Where the proxy would find these names cannot be trusted.
            expect("--allow-net mixed.test", "curl -s mixed.test", "proxy", "", "CONNECT 11.0.0.1:80");
            expect("--allow-net all", "curl -fs public.test far.test", "proxy", "", "CONNECT 11.0.0.1:80");
            // Only a client that would not have asked the proxy goes round it.
            let line = format!("curl -sp public.test:23; {}", dial("public.test:23"));
            expect(
                "--allow-net public.test",
                &line,
                "hello",
                "",
                "CONNECT public.test:23, CONNECT public.test:23",
            );
        });
    });
}

#[test]
fn no_proxy_names_hosts_domains_ports_and_ranges() {
    on_own_machine(|| {
        let (sandbox, _company, _server) =
            (Sandbox::new(None), Company::start(), Server::at("[::]:80", None));
        for (list, said) in [
            ("", "proxyproxy"),
            ("*", "hellohello"),
            ("a.test, PUBLIC.test", "helloproxy"),
            (".test,11.0.0.2:81", "helloproxy"),
            ("*.test:80,11.0.0.2", "hellohello"),
            ("lic.test,public.test:81,11.0.0.0/30", "proxyhello"),
            ("11.0.0.0/31,::/0,/,1/x,11.0.0.2/99", "proxyproxy"),
        ] {
            let mut execctl = behind(&sandbox, &[("ALL_PROXY", URL), ("NO_PROXY", list)]);
            let flags = "--allow-net public.test --allow-net 11.0.0.2";
            assert_eq!(outcome(&mut execctl, flags, "curl -s public.test 11.0.0.2").0, said, "{list}");
        }
    });
}

#[test]
fn its_login_stays_out_of_the_cell_and_the_state() {
    on_own_machine(|| {
        let _company = Company::start();
        each_user(|sandbox| {
            let run = |url: &str, words: &str, line: &str| {
                let mut execctl = behind(sandbox, &[("all_proxy", url)]);
                let ran = execctl.words(words).args((!line.is_empty()).then_some(line)).run();
                ran.ok() + &ran.stderr
            };
            let mut all = run(URL, "workspace create w . --allow-net *.test", "");
            let line = "env; curl -si far.test down.test; curl -siX TRACE far.test";
            all += &run(URL, "-w w --id it run -- sh -c", line);
            all += &run(URL, "-w w --id held run --dry-run -- sh -c", line);
            all += &run("ftp://me:canary@10.0.0.8", "-w w run -- sh -c", line);
            all += &run("me:canary@10.0.0.8:3128", "-w w run -- sh -c", line);
            all += &run(URL, "--json workspace show w", "");
            assert_has(
                &all,
                &["\r\n\r\nproxy", "answered 503", "TRACE would", "is no http://", "answered 407"],
            );
            assert!(!all.contains("canary") && !all.contains(LOGIN), "{all}");
            let pid = sandbox.execd_pid().unwrap();
            let search = format!(
                "import re, sys
memory = open('/proc/{pid}/mem', 'rb', 0)
for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open('/proc/{pid}/maps').read()):
    memory.seek(int(start, 16))
    assert b'me:canary' not in memory.read(int(end, 16) - int(start, 16))"
            );
            Command::new("python3").args(["-Sc", &search]).run().ok();
            sandbox.restart();
            assert_eq!(Command::new("grep").args(["-rl", "canary"]).arg(sandbox.state()).run().text(), "");
        });
    });
}

#[test]
fn each_command_has_its_own_callers_and_an_agent_cannot_name_one() {
    on_own_machine(|| {
        let (company, _server) = (Company::start(), Server::at("[::]:80", None));
        let host = Served::new();
        host.ctl("workspace create w . --allow-net public.test").ok();
        let fetch = format!("curl -s public.test; {}", dial("public.test:80"));
        let later = format!("until [ -e go ]; do sleep 0.01; done; {fetch}");
        host.client().env("all_proxy", URL).words("-w w --id it run --detach -- sh -c").arg(later).run().ok();
        assert_eq!(host.ctl_sh("-w w run", &format!("{fetch}; touch go")).ok(), "hellohello\n");
        host.ctl("-w w wait it").ok();
        assert_eq!(host.ctl("-w w output it").ok(), "proxyproxy\n");
        company.heard();

        let agent = host.connect();
        agent.call(Narrow { name: "w".into() }).unwrap();
        let fetch = |upstream| {
            let caller = Some(Caller { upstream: Some(upstream), ..Caller::default() });
            text(&agent.call(Exec { caller, ..argv(&["curl", "-s", "public.test"]) }).unwrap(), false)
        };
        assert_eq!(fetch(Upstream { all_proxy: URL.into(), ..Upstream::default() }), "hello");
        assert_eq!(company.heard(), "");
        host.client().env("all_proxy", URL).words("-w w run true").run().ok();
        assert_eq!(fetch(Upstream::default()), "proxy");

        let long = "x".repeat(host.connect().limit("upstream_bytes"));
        host.client().env("no_proxy", long).words("-w w run true").run().refused("too_large");
    });
}

#[test]
fn it_may_speak_socks() {
    on_own_machine(|| {
        let listener = TcpListener::bind("10.0.0.8:1080").unwrap();
        let socks = std::thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            let dialogue: [(&[u8], &[u8]); 4] = [
                (b"\x05\x02\x00\x02", b"\x05\x02"),
                (b"\x01\x02me\x04word", b"\x01\x00"),
                (b"\x05\x01\x00\x03\x08far.test\x00\x16", b"\x05\x00\x00\x01\0\0\0\0\0\0socks"),
                (b"GET / HTTP/1.0\r\n\r\n", b""),
            ];
            for (wanted, answer) in dialogue {
                let mut heard = vec![0; wanted.len()];
                client.read_exact(&mut heard).unwrap();
                assert_eq!(heard, wanted);
                client.write_all(answer).unwrap();
            }
        });
        let sandbox = Sandbox::new(None);
        let mut execctl = behind(&sandbox, &[("all_proxy", "socks5h://me:word@10.0.0.8")]);
        assert_eq!(outcome(&mut execctl, "--allow-net far.test", &dial("far.test:22")).0, "socks");
        socks.join().unwrap();
    });
}
