//! The Rust client, when its connection is lost.

use execd_client::own_host;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::*;

async fn open(host: &Client, far: &Sandbox, policy: Option<Policy>) -> (Client, String) {
    let request = Open { policy, caller: at_home(&far.home), ..crate::harness::open(&far.tree) };
    let workspace = host.call(request).await.unwrap();
    (host.in_workspace(&workspace.name, &workspace.incarnation), workspace.name)
}

async fn remote() -> (Sandbox, Login, Client) {
    let far = Sandbox::new(None);
    let login = Login::new(&far);
    let host = Client::via(&login.command()).await.unwrap();
    (far, login, host)
}

async fn cut(login: &Login, client: &Client) {
    let closed = client.closed();
    login.signal(Signal::KILL);
    closed.await;
}

#[tokio::test]
async fn output_goes_on_where_it_was_cut() {
    let (far, login, host) = remote().await;
    let (client, _) = open(&host, &far, None).await;
    far.tree.write("go", "");
    let exec = every_byte(sh(HALTING));
    let (mut running, mut output, mut cuts) =
        (client.start("once", exec, Some(Duration::ZERO)), Vec::new(), 0);
    while let Some(part) = running.next().await.unwrap() {
        assert_eq!(part.gap_bytes, 0);
        part.chunks.iter().for_each(|chunk| output.extend_from_slice(&chunk.data));
        if output.len() >> 20 > cuts {
            cuts += 1;
            cut(&login, &client).await;
        }
    }
    assert_eq!(running.finish().await.unwrap().result.ending.unwrap().how, Some(ending::How::ExitCode(0)));
    assert!(output == all_output().as_bytes());
    assert_eq!((far.tree.read("runs"), cuts), ("run\n".into(), 5));
}

#[tokio::test]
async fn an_upload_goes_on_with_the_chunks_that_were_lost() {
    let (far, login, host) = remote().await;
    let (client, content) = (open(&host, &far, None).await.0, all_output());
    let (mut feed, source) = tokio::io::duplex(1024);
    let feeding = async {
        let (first, rest) = content.as_bytes().split_at(20 * MAX_PAYLOAD);
        let (lost, rest) = rest.split_at(3 * MAX_PAYLOAD);
        feed.write_all(first).await.unwrap();
        client.call(Hello {}).await.unwrap();
        login.signal(Signal::STOP);
        feed.write_all(lost).await.unwrap();
        login.signal(Signal::KILL);
        feed.write_all(rest).await.unwrap();
        drop(feed);
    };
    tokio::join!(client.write_from("w", write("large", ""), source), feeding).0.unwrap();
    assert!(far.tree.read("large") == content);
    assert_eq!(login.count(), 2);
}

#[tokio::test]
async fn a_command_whose_caller_stays_away_is_cancelled_after_all() {
    let (far, login, host) = remote().await;
    let (client, _) = open(&host, &far, None).await;
    let exec = sh("trap 'touch ended; exit' TERM; touch started; sleep 600 & wait");
    drop(client.start("a", exec, Some(Duration::from_millis(50))));
    until("it starts", async || far.tree.has("started")).await;
    cut(&login, &client).await;
    until("it is ended", async || far.tree.has("ended")).await;
    assert_eq!(login.count(), 1);
}

#[tokio::test]
async fn a_narrowed_client_never_comes_back_wider() {
    for moment in ["answered", "lost", "offline", "connecting"] {
        let (far, login, host) = remote().await;
        let (client, name) = open(&host, &far, None).await;
        let narrow = || client.call(Narrow { name: name.clone() });
        match moment {
            "answered" => drop(narrow().await.unwrap()),
            "lost" => {
                login.signal(Signal::STOP);
                let before = client.call(Destroy { name: name.clone(), ..Destroy::default() });
                drop(narrow());
                cut(&login, &client).await;
                assert_eq!(failed(before.await, Code::Disconnected).effect(), Effect::Unknown);
            }
            "offline" => {
                cut(&login, &client).await;
                narrow().await.unwrap();
            }
            _ => {
                login.close();
                cut(&login, &client).await;
                let _waiting = client.call(Hello {});
                until("it dials", async || login.count() == 2).await;
                drop(narrow());
                login.open();
            }
        }
        for _ in 0..2 {
            failed(host.call(ListWorkspaces::default()).await, Code::Denied);
            client.call(mkdir("own")).await.expect(moment);
            cut(&login, &client).await;
        }
    }
}

#[tokio::test]
async fn a_narrowed_client_does_not_come_back_to_another_workspace_of_that_name() {
    for existed in [false, true] {
        let (far, login, host) = remote().await;
        let create = || far.ctl("workspace create w .").ok();
        existed.then(create);
        assert_eq!(host.call(Narrow { name: "w".into() }).await.is_ok(), existed);
        existed.then(|| far.ctl("workspace destroy w").ok());
        create();
        cut(&login, &host).await;
        failed(host.call(mkdir("taken")).await, if existed { Code::StaleWorkspace } else { Code::Denied });
        assert!(!far.tree.has("taken"));
    }
}

#[tokio::test]
async fn it_holds_its_workspace_again_under_its_own_policy() {
    let (far, login, host) = remote().await;
    far.outside.write("shown/file", "");
    far.outside.write("other/secret", "");
    let [shown, other] = ["shown", "other"].map(|dir| far.outside.path(dir).to_str().unwrap().to_owned());
    let (client, _) = open(&host, &far, Some(Policy { allow_read: vec![shown], ..Policy::default() })).await;
    cut(&login, &client).await;
    eventually("the workspace is free", || far.execctl(&["--allow-read", &other, "ls"]).code == Some(0));

    let seen = client.call(sh("ls ../shown ../other")).await.unwrap();
    assert_eq!(execd_client::process::text(&seen, false), "../shown:\nfile\n");
    far.execctl(&["--allow-read", &other, "ls"]).refused("busy");
}

fn serve(sandbox: &Sandbox) -> Child {
    sandbox.client().arg("serve").stderr(Stdio::null()).spawn().unwrap()
}

#[tokio::test]
async fn it_outlasts_a_daemon_and_gives_up_in_the_end() {
    let sandbox = Sandbox::new(None);
    let (mut daemon, socket) = (serve(&sandbox), sandbox.own_socket());
    until("it listens", async || Client::connect(&socket).await.is_ok()).await;
    let (client, _) = open(&Client::connect(&socket).await.unwrap(), &sandbox, None).await;
    client.call_as("made", mkdir("dir")).await.unwrap();
    let running = client.call(sh("echo run >> runs; sleep 600"));
    until("it starts", async || sandbox.tree.has("runs") && !sandbox.tree.read("runs").is_empty()).await;
    daemon.end();

    let mut daemon = serve(&sandbox);
    failed(running.await, Code::OutcomeUnknown);
    assert!(client.call_as("made", mkdir("dir")).await.unwrap().replayed);
    assert_eq!(sandbox.tree.read("runs"), "run\n");

    daemon.end();
    client.closed().await;
    let error = failed(client.call(mkdir("late")).await, Code::Disconnected);
    assert_eq!((error.effect(), error.retry()), (Effect::None, Retry::Later));
    assert!(error.message.contains("in 10 s") && error.details.contains_key("id"), "{error}");
    assert!(failed(Client::connect(&socket).await, Code::Disconnected).next.contains("execctl serve"));
}

#[tokio::test]
async fn its_own_host_is_started_again_for_new_work_only() {
    let sandbox = Sandbox::new(None);
    let execctl = sandbox.path_of("execctl");
    let host = own_host::connect(&sandbox.state(), &execctl).await.unwrap();
    let waiting = host.call(Log { wait_ms: 60_000, ..Log::default() });
    host.call(Hello {}).await.unwrap();
    let mut shutdown = sandbox.client();
    assert!(spawn_blocking(move || shutdown.arg("shutdown").status()).await.unwrap().unwrap().success());
    failed(waiting.await, Code::Disconnected);
    assert!(!sandbox.own_socket().exists());
    open(&host, &sandbox, None).await.0.call(mkdir("new")).await.unwrap();
}

#[tokio::test]
async fn a_relative_directory_and_the_home_are_the_far_sides() {
    let (far, _login, host) = remote().await;
    let client = host.open("../work".as_ref(), None).await.unwrap();
    client.call(sh("echo $HOME > home")).await.unwrap();
    assert_eq!(far.tree.read("home"), format!("{}\n", far.home.root.display()));
}

#[tokio::test]
async fn a_client_works_over_any_stream() {
    let far = Sandbox::new(None);
    let (near, end) = std::os::unix::net::UnixStream::pair().unwrap();
    let fd = || OwnedFd::from(end.try_clone().unwrap());
    let mut stdio = far.client().arg("stdio").stdin(fd()).stdout(fd()).spawn().unwrap();
    drop(end);
    near.set_nonblocking(true).unwrap();
    let (reader, writer) = tokio::net::UnixStream::from_std(near).unwrap().into_split();
    let client = Client::over(reader, writer).unwrap();
    client.call(mkdir("dir")).await.unwrap();
    assert!(far.tree.has("dir"));
    stdio.end();
    failed(client.call(mkdir("late")).await, Code::Disconnected);
}
