//! Commands on terminals, and their screens.

use super::*;

fn on_terminal(columns: u32, rows: u32, exec: Exec) -> Exec {
    let caller = Caller { size: Some(TerminalSize { columns, rows }), ..Caller::default() };
    Exec { tty: true, caller: Some(caller), ..exec }
}

async fn screen(client: &Client) -> ScreenResult {
    client.call(Screen { command: "it".into() }).await.unwrap()
}

async fn resize(client: &Client, columns: u32, rows: u32) -> Result<Done> {
    client.call(Resize { command: "it".into(), size: Some(TerminalSize { columns, rows }) }).await
}

async fn shows(client: &Client, text: &str) {
    until(&format!("the screen shows {text:?}"), async || screen(client).await.text.contains(text)).await;
}

#[tokio::test]
async fn a_terminal_has_its_size_and_can_be_resized() {
    let daemon = detached(on_terminal(120, 40, sh("stty size; read go; stty size < /dev/tty"))).await;
    see(&daemon, "it", "^40 120$").await;
    refused(resize(&daemon, 65_536, 30).await, Code::InvalidRequest);
    resize(&daemon, 100, 30).await.unwrap();
    type_in(&daemon, "it", "\n").await;
    see(&daemon, "it", "^30 100$").await;
    end_of(&daemon, "it").await;
    // The terminal lasts until its last writer is seen to have gone.
    until("the terminal is closed", async || resize(&daemon, 80, 24).await.is_err()).await;
    refused(resize(&daemon, 80, 24).await, Code::WrongPhase);
}

#[tokio::test]
async fn a_command_on_pipes_has_no_terminal_at_all() {
    let daemon = Daemon::start();
    assert_ne!(how(&daemon.call_as("it", sh(": < /dev/tty")).await.unwrap().result), How::ExitCode(0));
    refused(resize(&daemon, 80, 24).await, Code::WrongType);
    refused(daemon.call(Screen { command: "it".into() }).await, Code::WrongType);
}

#[tokio::test]
async fn a_command_may_close_its_terminal_and_open_it_again() {
    let exec = on_terminal(80, 24, sh("exec <&- >&- 2>&-; sleep 0.05; printf back > /dev/tty"));
    assert_eq!(stdout(&Daemon::start(), exec).await, "back");
}

#[tokio::test]
async fn the_screen_is_what_was_drawn_at_the_size_that_held_then() {
    let daemon = Daemon::start();
    let line = r"stty -echo; printf 'gone\033[2J\033[H0123456789ab'; read go; printf '\033[4;3H0123456789ab'";
    detach(&daemon, "it", on_terminal(10, 5, sh(line))).await;
    see(&daemon, "it", "ab").await;
    resize(&daemon, 20, 5).await.unwrap();
    type_in(&daemon, "it", "\n").await;
    end_of(&daemon, "it").await;
    let shown = screen(&daemon).await;
    assert_eq!(shown.text, "0123456789\nab\n\n  0123456789ab");
    assert_eq!((shown.cursor_row, shown.cursor_column, shown.partial), (3, 14, false));
}

#[tokio::test]
async fn odd_sizes_and_sequences_still_render() {
    let line = r"printf '界界\033[65535@\033[65535L\033[65535T\033[65535;65535H界\033[2J\033[Hk'";
    for (columns, rows, partial) in [
        (1, 1, false),
        (80, 24, false),
        (512, 2, false),
        (513, 2, true),
        (2, 256, false),
        (2, 257, true),
        (2, 65_535, true),
    ] {
        let daemon = Daemon::start();
        daemon.call_as("it", on_terminal(columns, rows, sh(line))).await.unwrap();
        let shown = screen(&daemon).await;
        assert_eq!((&*shown.text, shown.partial), ("k", partial), "{columns}x{rows}");
    }
}

#[tokio::test]
async fn an_interactive_shell_has_job_control_and_is_ended_politely() {
    let daemon = detached(on_terminal(80, 24, argv(&["sh", "-i"]))).await;
    type_in(&daemon, "it", "sh -c 'echo job $((1+1)); exec sleep 300'\n").await;
    see(&daemon, "it", "job 2").await;
    type_in(&daemon, "it", "\x1a").await;
    see(&daemon, "it", "Stopped").await;
    type_in(&daemon, "it", "sh -c 'echo job $((1+2)); exec sleep 300'; echo status $?\n").await;
    see(&daemon, "it", "job 3").await;
    daemon.call(execd_proto::Signal { command: "it".into(), signal: 15, tree: false }).await.unwrap();
    see(&daemon, "it", "status 143").await;
    let status = kill(&daemon, "it").await;
    assert_eq!((status.ending.unwrap().how, status.process_count), (Some(How::Signal(1)), 0));
}

#[tokio::test]
async fn a_python_repl_can_be_driven() {
    skip_unless!(installed("python3"));
    let daemon = Daemon::start();
    let env = [("HOME".into(), daemon.tree.root.display().to_string())].into();
    detach(&daemon, "it", on_terminal(80, 24, Exec { env, ..argv(&["python3", "-q"]) })).await;
    shows(&daemon, ">>>").await;
    type_in(&daemon, "it", "import time; print(6 * 7); [time.sleep(0.01) for _ in range(9999)]\r").await;
    shows(&daemon, "\n42").await;
    type_in(&daemon, "it", "\x03").await;
    shows(&daemon, "KeyboardInterrupt\n>>>").await;
    type_in(&daemon, "it", "exit(5)\r").await;
    assert_eq!(end_of(&daemon, "it").await.how, Some(How::ExitCode(5)));
}

#[tokio::test]
async fn an_editor_can_be_driven_by_its_screen() {
    skip_unless!(installed("vim"));
    let daemon = Daemon::with_files(&[("notes", "first\nsecond\n")]);
    detach(&daemon, "it", on_terminal(60, 10, argv(&["vim", "-u", "NONE", "-i", "NONE", "-n", "notes"])))
        .await;
    shows(&daemon, "first\nsecond\n~").await;
    type_in(&daemon, "it", "ddA line\x1b").await;
    until("it is edited", async || screen(&daemon).await.text.starts_with("second line\n~")).await;
    type_in(&daemon, "it", ":wq\r").await;
    assert_eq!(end_of(&daemon, "it").await.how, Some(How::ExitCode(0)));
    assert_eq!(daemon.tree.read("notes"), "second line\n");
}

#[tokio::test]
async fn what_ncurses_draws_for_an_xterm_is_rendered() {
    skip_unless!(installed("python3"));
    let daemon = Daemon::start();
    let program = "import curses; s = curses.initscr(); s.box(); s.addstr(1, 2, '=' * 15); s.getch()";
    detach(&daemon, "it", on_terminal(20, 3, argv(&["python3", "-c", program]))).await;
    shows(&daemon, "┌──────────────────┐\n│ ===============  │\n└──────────────────┘").await;
}

#[tokio::test]
async fn a_line_of_any_length_arrives_whole() {
    let daemon = Daemon::start();
    let lines = [500, 0, 10_000].map(|tens| "é01234567".repeat(tens));
    let edges = [4094, 4095, 4096, 8190, 8191].map(|length| "x".repeat(length));
    let typed =
        lines.iter().chain(&edges).map(|line| format!("{line}\n")).collect::<String>() + &"y".repeat(4095);
    for (id, reader) in
        [("blocks", "cat"), ("bytes", r#"while read -r it; do echo "$it"; done; printf %s "$it""#)]
    {
        detach(&daemon, id, on_terminal(80, 24, sh(&format!("({reader}) > {id}")))).await;
        let mut stdin = daemon.stdin(id, "");
        stdin.write(typed.clone().into()).await.unwrap();
        stdin.close().await.unwrap();
        end_of(&daemon, id).await;
        assert!(daemon.tree.read(id) == typed, "{id}");
    }
}

#[tokio::test]
async fn a_long_line_is_left_as_it_is_out_of_line_mode_and_whole_after_it() {
    let daemon = Daemon::start();
    let line = "stty -icanon; echo ready; head -c 20000 > raw; stty icanon; echo again; head -n 1 > line";
    detach(&daemon, "it", on_terminal(80, 24, sh(line))).await;
    see(&daemon, "it", "ready").await;
    type_in(&daemon, "it", &"r".repeat(20_000)).await;
    see(&daemon, "it", "again").await;
    type_in(&daemon, "it", &format!("{}\r", "l".repeat(5000))).await;
    end_of(&daemon, "it").await;
    assert!(daemon.tree.read("raw") == "r".repeat(20_000));
    assert!(daemon.tree.read("line") == "l".repeat(5000) + "\n");
}

#[test]
fn a_long_line_reaches_a_terminal_from_a_pipe() {
    each_user(|sandbox| {
        let line = "x".repeat(5000) + "\n";
        sandbox.execctl_with(&line, &["run", "--tty", "--", "sh", "-c", "cat > line"]).ok();
        assert!(sandbox.tree.read("line") == line);
    });
}
