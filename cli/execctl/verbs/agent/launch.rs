//! The first thing that runs in an agent's cell: it fills the agent's directory, and becomes the agent.
//!
//! Earlier agents could write that directory, so nothing outside a cell does. Another may be using it now, so each file
//! is replaced whole, and only if it differs.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use execd_proto::{Code, Error, Result};
use serde_json::{Map, Value};

use super::inside::send;
use super::job::run_as_job;
use super::message::{EXECCTL, Instruction, Message, Setup};
use crate::report;

/// Lists the instructions that were copied last time.
const COPIED: &str = ".instructions.json";

pub fn launch(command: &[OsString]) -> ExitCode {
    let (program, arguments) =
        command.split_first().map_or(("".as_ref(), command), |(it, rest)| (&**it, rest));
    let prepared = match run_as_job() {
        Ok(Some(code)) => return code,
        Ok(None) => prepare(),
        Err(error) => Err(Error::internal(error)),
    };
    let (error, exit) = match prepared {
        Err(error) => (error, 125),
        Ok(path) => {
            let error = Command::new(program).args(arguments).env("PATH", path).exec();
            let (code, exit) =
                if error.kind() == io::ErrorKind::NotFound { (Code::NotFound, 127) } else { (Code::Io, 126) };
            let next = "Install it in a directory on your PATH, or show its files with --allow-read.";
            (Error::new(code, format_args!("cannot run {program:?} in the cell: {error}"), next), exit)
        }
    };
    report::refusal(&error);
    exit.into()
}

/// Gives the agent's PATH.
fn prepare() -> Result<OsString> {
    let (Setup { directory, files, instructions }, contents) = send(&Message::Setup, None)?;
    let execctl = directory.join(EXECCTL);
    let written = link_this_program(&execctl)
        .and_then(|()| files.into_iter().try_for_each(|(name, table)| set(&directory.join(name), table)))
        .and_then(|()| copy(&directory, &instructions, contents));
    written.map_err(|error| {
        let next = "Make room on the disk of the host's state directory.";
        Error::new(Code::Io, format_args!("cannot prepare the agent's directory: {error}"), next)
    })?;
    let mut path = OsString::from(execctl.parent().unwrap_or(&directory));
    path.extend(std::env::var_os("PATH").into_iter().flat_map(|rest| [":".into(), rest]));
    Ok(path)
}

fn link_this_program(link: &Path) -> io::Result<()> {
    let program = std::env::current_exe()?;
    if fs::read_link(link).is_ok_and(|it| it == program) {
        return Ok(());
    }
    let new = tempfile::Builder::new().make_in(make_way(link)?, |path| symlink(&program, path))?;
    Ok(new.persist(link)?)
}

/// Sets these keys in a file of settings, and keeps the others.
fn set(file: &Path, wanted: Map<String, Value>) -> io::Result<()> {
    let (is_toml, text) = (file.extension() == Some("toml".as_ref()), read(file).unwrap_or_default());
    let old: Option<Value> =
        if is_toml { toml::from_slice(&text).ok() } else { serde_json::from_slice(&text).ok() };
    let mut new = old.clone().unwrap_or_default();
    merge(&mut new, wanted.into());
    if old.as_ref() == Some(&new) {
        return Ok(());
    }
    let text = if is_toml { toml::to_string(&new).map_err(io::Error::other)? } else { format!("{new:#}\n") };
    replace(file, text.as_bytes(), 0o600)
}

fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            from.into_iter().for_each(|(key, value)| merge(into.entry(key).or_insert(Value::Null), value));
        }
        (into, from) => *into = from,
    }
}

/// Copies the user's instructions, and removes those that they no longer have.
fn copy(directory: &Path, instructions: &[Instruction], mut contents: impl Read) -> io::Result<()> {
    let (list, now) = (directory.join(COPIED), Vec::from_iter(instructions.iter().map(|it| it.path.clone())));
    let before: Vec<PathBuf> =
        read(&list).and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default();
    for gone in before.iter().filter(|it| !now.contains(it) && it.is_relative()) {
        let _ = fs::remove_file(directory.join(gone));
    }
    for Instruction { path, executable, length } in instructions {
        let (file, mut content) = (directory.join(path), vec![0; *length]);
        contents.read_exact(&mut content)?;
        let mode = if *executable { 0o700 } else { 0o600 };
        if read(&file).as_ref() != Some(&content) || fs::metadata(&file)?.permissions().mode() & 0o777 != mode
        {
            replace(&file, &content, mode)?;
        }
    }
    if before == now { Ok(()) } else { replace(&list, &serde_json::to_vec(&now)?, 0o600) }
}

fn read(file: &Path) -> Option<Vec<u8>> {
    file.is_file().then(|| fs::read(file).ok())?
}

fn replace(file: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut new = tempfile::NamedTempFile::new_in(make_way(file)?)?;
    new.write_all(content)?;
    new.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(new.persist(file).map(drop)?)
}

/// Makes and gives a file's directory. What an agent has left in the way must not keep the next from starting.
fn make_way(file: &Path) -> io::Result<&Path> {
    let parent = file.parent().unwrap_or(file);
    if let Some(obstacle) =
        parent.ancestors().find(|it| it.symlink_metadata().is_ok()).filter(|it| !it.is_dir())
    {
        fs::remove_file(obstacle)?;
    }
    if file.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        fs::remove_dir_all(file)?;
    }
    fs::create_dir_all(parent).map(|()| parent)
}
