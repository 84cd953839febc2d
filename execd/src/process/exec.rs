//! The `exec` action.

use std::os::fd::OwnedFd;
use std::time::Duration;

use execd_proto::{Error, Exec, ExecResult, Result};
use execd_tree::{Root, path};

use super::command::State;
use super::launch::{Launch, arguments};
use super::{Commands, inherit, long_line, terminal};
use crate::context::Context;

pub(crate) async fn exec(cx: Context<Commands>, exec: Exec) -> Result<ExecResult> {
    let argv = match (exec.argv.is_empty(), exec.shell.is_empty()) {
        (_, true) => arguments(exec.argv, exec.quoted)?,
        (true, false) => vec!["/bin/sh".into(), "-c".into(), "--".into(), exec.shell.into()],
        (false, false) => return Err(Error::invalid("both `argv` and `shell` are set", "Give one of them.")),
    };
    let caller = exec.caller.unwrap_or_default();
    let size = caller.size.unwrap_or(terminal::DEFAULT_SIZE);
    let inherited = cx.shared.inherited(caller.env);
    let launch = Launch {
        argv: long_line::in_parts(argv),
        env: cx.shared.env.clone().into_iter().chain(inherited).chain(exec.env).collect(),
        cwd: directory(&cx.root, &exec.cwd)?,
        withheld: caller.withheld,
        stdin: exec.stdin,
        keep_stdin: exec.keep_stdin || caller.sends_stdin,
        terminal: (exec.tty || caller.tty).then(|| terminal::checked(size)).transpose()?,
        timeout: time_limit(exec.timeout_ms),
        every_byte: caller.every_byte,
        one_stream: caller.one_stream,
        attributes: inherit::attributes(cx.umask, caller.process_limits.as_ref()),
    };
    run(&cx, launch, exec.detach).await
}

/// Starts a command under the request's id, and waits for its end or, if `detach`, its start.
pub(super) async fn run(cx: &Context<Commands>, launch: Launch, detach: bool) -> Result<ExecResult> {
    let commands = &cx.shared;
    // Before any await, so that the next request finds the command.
    let started = commands.start(&cx.id, launch, detach);
    commands.prune().await;
    let command = started?;
    command.started().await?;
    if detach {
        let state = command.state.borrow();
        let ending = state.ending().filter(|_| state.pid.is_none()).cloned();
        return Ok(ExecResult { ending, pid: state.pid_number(), ..ExecResult::default() });
    }
    command.until(State::is_over).await;
    Ok(command.update(|state| {
        let (output, omitted_bytes) = state.log.summary();
        if omitted_bytes == 0 {
            // The reply has every byte.
            state.release(u64::MAX);
        }
        let (ending, pid) = (state.ending().cloned(), state.pid_number());
        ExecResult { ending, output, omitted_bytes, pid, ..ExecResult::default() }
    }))
}

pub(super) fn time_limit(milliseconds: u64) -> Option<Duration> {
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds))
}

/// Opens the directory that a command starts in.
pub(super) fn directory(root: &Root, cwd: &str) -> Result<OwnedFd> {
    root.open_dir(&path::decode_any(cwd)?)
}
