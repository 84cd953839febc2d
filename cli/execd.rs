//! `execd` on its own: serves one workspace on descriptor 3.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use execd_proto::env;

const HOW_TO_START: &str = "\
execd serves the program that starts it. Make a pair of sockets with socketpair(AF_UNIX, SOCK_SEQPACKET, 0), and
run `execd --workspace DIR` with one of them as descriptor 3. It ends when the other is closed.
From a shell, use execctl, which starts and contains execd for you: execctl -C DIR run -- make test";

/// Serves one workspace on descriptor 3: files, patches, git and commands, which Landlock and seccomp confine.
#[derive(Parser)]
#[command(name = "execd", version, after_help = HOW_TO_START, arg_required_else_help = true)]
struct Args {
    /// The directory to serve
    #[arg(long, value_name = "DIR")]
    workspace: PathBuf,
    /// Keep a journal here, outside the workspace, so that a change to files is whole even across a crash
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Let commands read this file or directory too
    #[arg(long, value_name = "PATH")]
    allow_read: Vec<PathBuf>,
    /// Let commands read and write this file or directory too
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
    /// Put no walls around commands, as execd runs inside a sandbox of yours
    #[arg(long, conflicts_with_all = ["allow_read", "allow_write"])]
    unconfined: bool,
}

fn main() -> ExitCode {
    execd::program::keep_spare_memory();
    if let Some(code) = execd::program::worker() {
        return code;
    }
    if std::env::args_os().skip(1).eq(["--man-page"]) {
        let page = clap_mangen::Man::new(<Args as clap::CommandFactory>::command());
        return page.render(&mut io::stdout()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let channel = execd::program::inherited_channel();
    let args = Args::parse();
    let channel = match channel {
        Ok(channel) => channel,
        Err(error) => {
            eprintln!(
                "execd: descriptor 3 is not a connected SOCK_SEQPACKET socket: {error}\n\n{HOW_TO_START}"
            );
            return ExitCode::from(2);
        }
    };
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    match serve(channel, args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("execd: {error}");
            ExitCode::FAILURE
        }
    }
}

fn serve(channel: OwnedFd, args: Args) -> io::Result<()> {
    let options = options(&args.workspace)?;
    let state = args.state.as_deref();
    if let Some(state) = state {
        make_state(state, &options.root).map_err(|error| about(state, error))?;
    }
    if !args.unconfined {
        return execd_host::confine(channel, options, state, &args.allow_read, &args.allow_write);
    }
    execd::program::offer_commands_to_oom_killer();
    let journal = state.map(|state| File::open(state).map_err(|error| about(state, error))).transpose()?;
    let (journal, beyond) = (journal.map(OwnedFd::from), execd::Beyond::Same);
    execd::program::run(channel, execd::Options { journal, beyond, ..options })
}

fn options(workspace: &Path) -> io::Result<execd::Options> {
    let root = workspace.canonicalize().map_err(|error| about(workspace, error))?;
    let mut env = env::own(&[env::FOR_STANDALONE, env::LOCALE, env::GIT_PERSON, env::CERTIFICATES]);
    env.extend(env::registries());
    // The link holds even after an upgrade has replaced the file.
    let worker = Some("/proc/self/exe".into());
    Ok(execd::Options { root, env, worker, ..Default::default() })
}

fn make_state(state: &Path, root: &Path) -> io::Result<()> {
    let nearest = std::path::absolute(state)?.ancestors().find_map(|dir| dir.canonicalize().ok());
    if nearest.is_some_and(|dir| dir.starts_with(root)) {
        return Err(io::Error::other("the state directory must be outside the workspace"));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(state)
}

fn about(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
