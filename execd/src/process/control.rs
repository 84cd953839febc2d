//! The actions on a command's processes: `signal`, `kill` and `ps`.

use std::sync::Arc;

use execd_proto::*;
use rustix::process::kill_process_group;

use super::Commands;
use super::command::{GRACE, Phase, cannot_scan};
use super::follow::bounded;
use super::table::is_unread;
use super::terminal::Terminal;
use crate::paging::framed;
use crate::sys;

pub(crate) async fn signal(commands: Arc<Commands>, request: Signal) -> Result<SignalResult> {
    let command = commands.find(&request.command)?;
    let Some(signal) = sys::signal_for_others(request.signal) else {
        let message = format_args!("there is no signal {}", request.signal);
        return Err(Error::invalid(message, "Give a number from 1 to 64, such as 2 for SIGINT."));
    };
    command.started().await?;
    let job = command.state.borrow().terminal.as_ref().and_then(Terminal::foreground);
    let to_group =
        || job.is_some_and(|job| kill_process_group(job, signal).is_ok()) || command.signal_group(signal);
    if !request.tree && to_group() || command.tree.signal(&[signal]).await.map_err(cannot_scan)? {
        return Ok(SignalResult {});
    }
    let message = "the command has ended and left nothing running";
    Err(Error::new(Code::WrongPhase, message, "See how it ended with `wait`."))
}

pub(crate) async fn kill(commands: Arc<Commands>, Kill { command, grace_ms }: Kill) -> Result<KillResult> {
    let command = commands.find(&command)?;
    command.kill(grace_ms.map_or(GRACE, bounded)).await?;
    let survivors =
        command.tree.members().await.map_err(|why| cannot_scan(why).with_effect(Effect::Applied))?;
    // A caller that kills a command to make room for another must find the room at once.
    commands.prune().await;
    Ok(KillResult { status: Some(command.status(&survivors)) })
}

pub(crate) async fn ps(commands: Arc<Commands>, Ps { all, command: handle, cursor }: Ps) -> Result<PsResult> {
    let only = (!handle.is_empty()).then(|| commands.find(&handle)).transpose()?.map(|it| it.tree.tag());
    // Record which are running before the scan: one that ends during it may have left a process that the scan missed.
    let listed: Vec<_> =
        commands.list().into_iter().map(|it| (!it.state.borrow().is_over(), it.clone())).collect();
    let members = commands.members().await?;
    let (mut result, mut room) = (PsResult::default(), MAX_PAYLOAD);
    for (running, command) in listed {
        if command.state.borrow().is_refused() {
            continue;
        }
        let (tag, mut status) = (command.tree.tag(), command.status(&members));
        // A listing names no walls, and where its pages end must not depend on them.
        status.ending.iter_mut().for_each(|it| (it.suspects, it.walls) = Default::default());
        if matches!(command.state.borrow().phase, Phase::Starting) {
            status.preparing = commands.monitor.progress();
        }
        let (lingering, unread) = (!running && status.process_count > 0, is_unread(&command.state.borrow()));
        result.running += u32::from(running);
        result.lingering += u32::from(lingering);
        result.unread += u32::from(unread);
        let wanted = only.map_or(all || running || lingering || unread, |only| only == tag);
        if wanted && tag >= cursor && result.cursor == 0 {
            match room.checked_sub(framed(&status)) {
                Some(left) => {
                    room = left;
                    result.commands.push(status);
                }
                None => result.cursor = tag,
            }
        }
    }
    Ok(result)
}
