//! `branch export` and `branch import`: carrying a branch to another checkout.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use execd_client::branch::merged_lines;
use execd_proto::text::show_path;
use execd_proto::{Code, Error, ExportBranch, ImportBranch, Result, path};
use rustix::stdio::{dup2_stdin, stdin, stdout};
use rustix::termios::isatty;

use crate::session::Session;
use crate::{report, show, terminal};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  execctl branch export upgrade upgrade.branch\n  \
    execctl branch export upgrade | ssh box execctl -C src/app branch import upgrade")]
pub struct Export {
    /// The branch
    name: String,
    /// Where to write the stream [default: stdout]
    file: Option<PathBuf>,
    /// Include the changes to files that git ignores
    #[arg(long)]
    ignored: bool,
    /// Include the changes to the private home, and to the toolchains in it
    #[arg(long)]
    home: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  execctl branch import upgrade upgrade.branch\n  \
    execctl --via 'ssh box' -C /src/app branch export upgrade | execctl branch import upgrade")]
pub struct Import {
    /// The new branch
    name: String,
    /// What `branch export` wrote [default: stdin]
    file: Option<PathBuf>,
    /// Show nothing that is done in the workspace afterwards, until `branch update`
    #[arg(long)]
    pinned: bool,
}

impl Export {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let Self { name, file, ignored, home } = self;
        if file.is_none() && session.json {
            return Err(Error::invalid(
                "stdout cannot take both the stream and JSON",
                "Name a FILE for the stream.",
            ));
        } else if file.is_none() {
            refuse_terminal(stdout())?;
        }
        // A file is opened once there is a stream, so a refusal leaves it as it was.
        let mut out = None;
        let write = |data: bytes::Bytes| {
            let out = match &mut out {
                Some(out) => out,
                none => none.insert(create(file.as_deref())?),
            };
            out.write_all(&data).map_err(report::unwritable)
        };
        let export = ExportBranch { name: name.clone(), ignored, home, ..ExportBranch::default() };
        session.show::<ExportBranch>(
            session.client.export_branch(&session.id, export, write).await?,
            |exported| {
                let manifest = exported.manifest.unwrap_or_default();
                show::manifest_lines(&manifest).into_iter().for_each(report::note);
                note!("exported {name}: {}", show::manifest_size(&manifest));
                Ok(())
            },
        )
    }
}

impl Import {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let (Session { client, id, .. }, Self { name, file, pinned }) = (session, self);
        if let Some(file) = file {
            File::open(&file)
                .and_then(|it| Ok(dup2_stdin(it)?))
                .map_err(|error| cannot("read", &file, &error))?;
        }
        refuse_terminal(stdin())?;
        let import = ImportBranch { name: name.clone(), pinned, ..ImportBranch::default() };
        let importing = client.import_branch(id, import, tokio::io::stdin());
        session.show::<ImportBranch>(terminal::with_progress(client, &name, importing).await?, |imported| {
            let manifest = imported.manifest.unwrap_or_default();
            show::not_held(&imported.branch.unwrap_or_default().not_held);
            let lines =
                show::manifest_lines(&manifest).into_iter().chain(merged_lines(imported.merged.as_ref()));
            lines.for_each(report::note);
            for path in &imported.kept {
                note!("left out, as it differs here too: {}", show_path(path));
            }
            say!("imported {name}: {}", show::manifest_size(&manifest))
        })
    }
}

/// A new file is its owner's alone, as the branch's state is.
fn create(file: Option<&Path>) -> Result<File> {
    let Some(file) = file else {
        return stdout().try_clone_to_owned().map(File::from).map_err(report::unwritable);
    };
    let opened = File::options().write(true).create(true).truncate(true).mode(0o600).open(file);
    let opened = opened.map_err(|error| cannot("write", file, &error))?;
    refuse_terminal(&opened).map(|()| opened)
}

fn refuse_terminal(fd: impl AsFd) -> Result<()> {
    match isatty(fd) {
        true => Err(Error::invalid("a branch's stream is not for a terminal", "Name a FILE, or use a pipe.")),
        false => Ok(()),
    }
}

fn cannot(verb: &str, file: &Path, error: &io::Error) -> Error {
    let message = format!("cannot {verb} {}: {error}", show_path(&path::to_wire(file)));
    Error::new(Code::Io, message, "Name another file.")
}
