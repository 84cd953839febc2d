//! The host's side of the `landlock` backend. The launcher stays, as the cell's keeper.

use std::os::fd::OwnedFd;
use std::path::Path;

use execd_proto::{Channel, Result};
use execd_sandbox::order::{Order, SWEEP, Spec, failed};
use execd_sandbox::path;

use super::Cell;
use super::launcher::{Launcher, report};
use super::live::Walls;
use super::settings::Settings;
use super::upkeep::Upkeep;

/// execd, which is the keeper's child and not the host's.
pub struct Held(OwnedFd);

pub async fn launch(program: &Path, spec: Spec) -> Result<Cell> {
    let settings = Settings::new(&spec)?;
    // With no /tmp of its own, the cell makes its directories where the host would.
    let env = [("TMPDIR", std::path::absolute(std::env::temp_dir()).unwrap_or("/tmp".into()))];
    let (mut launcher, socket) =
        Launcher::start_with(program, &env, &Order::Build(spec.clone().into()), &[]).await.map_err(failed)?;
    launcher.process.kill_with(SWEEP);
    let (mut built, [execd]) = launcher.report(&socket, report!(Built(_))).await?;
    let upkeep = Upkeep::new(spec, std::mem::take(&mut built.surveyed));
    let channel = Channel::from_fd(socket.into_inner()).map_err(failed)?;
    let Launcher { process, stderr } = launcher;
    Ok(Cell {
        channel,
        committer: None,
        process,
        built,
        stderr,
        walls: Walls::Landlock(Held(execd)),
        upkeep,
        settings,
    })
}

impl Held {
    pub fn pid(&self) -> Option<u32> {
        path::pid_in_proc(&self.0)
    }
}
