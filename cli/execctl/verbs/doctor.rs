//! `execctl doctor`: what works on this machine, and how to fix the rest.

use std::fmt::Write;
use std::process::ExitCode;

use execd_host::{Config, Finding};
use execd_proto::text::show_line;
use execd_proto::{Error, Result};

use crate::args::Global;
use crate::report;

pub const EXAMPLES: &str = "\
Examples:
  execctl doctor                       exits 0 if the default backend works
  execctl doctor --backend landlock    exits 0 if that one does
  execctl doctor --experimental        also runs a command on runsc
  sudo execctl doctor --json           what a host that root starts would find";

pub async fn run(global: &Global) -> Result<ExitCode> {
    if global.via.is_some() || global.socket.is_some() {
        let next = "Run `execctl doctor` where the host is, as the user who starts it.";
        return Err(Error::invalid("doctor examines only this machine, as this user", next));
    }
    let workspace = global.directory();
    let workspace = workspace.canonicalize().map_err(|error| {
        let next = "Name a directory that exists with -C.";
        Error::invalid(format_args!("cannot use {workspace:?}: {error}"), next)
    })?;
    let mut config = Config::new(global.state_dir()?);
    config.experimental = global.experimental;
    let findings = execd_host::doctor(&config, &workspace).await?;
    let wanted = format!("backend_{}", global.backend.as_deref().unwrap_or("namespaces"));
    let Some(ready) = findings.iter().find(|it| it.name == wanted).map(|it| it.works) else {
        return Err(Error::invalid("there is no such backend", "Leave out --backend to see them all."));
    };
    let json = || format!("{}\n", serde_json::json!({ "ready": ready, "findings": findings }));
    report::out(if global.json { json() } else { table(&findings) })?;
    Ok(if ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn table(findings: &[Finding]) -> String {
    let mut out = String::new();
    let mut row =
        |mark: &str, name: &str, text: &str| _ = writeln!(out, "{mark:4}{name:20}{}", show_line(text));
    for (index, Finding { name, works, detail, fix, notes, .. }) in findings.iter().enumerate() {
        row(if *works { "ok" } else { "no" }, name, detail);
        notes.iter().for_each(|note| row("", "", note));
        match findings[..index].iter().find(|earlier| earlier.fix == *fix) {
            _ if *works => {}
            Some(earlier) => row("", "", &format!("fix: as for {}", earlier.name)),
            None => row("", "", &format!("fix: {fix}")),
        }
    }
    out
}
