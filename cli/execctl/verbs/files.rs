//! Verbs that read or change one path.

use std::path::PathBuf;
use std::process::ExitCode;

use execd_proto::precondition::Require;
use execd_proto::text::show_path;
use execd_proto::{Copy, FileKind, Mkdir, Precondition, Read, Realpath, Remove, Rename, Result};
use execd_proto::{Stat, StatResult, Write};

use crate::report;
use crate::session::Session;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Print a file, byte for byte
    #[command(after_help = "Examples:
  execctl read src/main.rs
  execctl read --lines 10:40 src/main.rs
  execctl read --json Cargo.toml          with its size and hash")]
    Read {
        /// The file
        path: PathBuf,
        /// Only these lines, counted from 1: 7, 10:40, 10: or :40. UTF-16 is printed as UTF-8
        #[arg(long, value_name = "FIRST:LAST", value_parser = lines, conflicts_with_all = ["offset", "length"])]
        lines: Option<(u64, Option<u64>)>,
        /// Start at this byte
        #[arg(long, value_name = "BYTES")]
        offset: Option<u64>,
        /// Stop after this many bytes
        #[arg(long, value_name = "BYTES")]
        length: Option<u64>,
        /// Print its text as UTF-8, converted from this, such as shift_jis
        #[arg(long, value_name = "LABEL")]
        encoding: Option<String>,
    },
    /// Create or replace a file with stdin, whole or not at all
    #[command(after_help = "Examples:
  echo hello | execctl write docs/new.txt
  execctl write --mode 755 --if-absent run.sh < script
  execctl write --if-hash HASH notes.md < notes      HASH is from `stat --hash`")]
    Write {
        /// The file; missing directories are made
        path: PathBuf,
        /// Its mode, in octal [default: the one it has]
        #[arg(long, value_parser = octal)]
        mode: Option<u32>,
        /// Take stdin as UTF-8 text, and write it in this encoding with the file's line endings
        #[arg(long, value_name = "LABEL")]
        encoding: Option<String>,
        #[command(flatten)]
        only_if: OnlyIf,
    },
    /// Describe a path
    #[command(after_help = "Examples:\n  execctl stat src\n  execctl stat --hash Cargo.toml")]
    Stat {
        /// The path
        path: PathBuf,
        /// Describe what a symlink leads to
        #[arg(short = 'L', long)]
        follow: bool,
        /// Give a file's BLAKE3 hash
        #[arg(long)]
        hash: bool,
    },
    /// Make a directory and its missing parents
    #[command(
        after_help = "Examples:\n  execctl mkdir src/net/tests\n  execctl mkdir --mode 700 --if-absent keys"
    )]
    Mkdir {
        /// The directory
        path: PathBuf,
        /// Its mode, in octal
        #[arg(long, value_parser = octal)]
        mode: Option<u32>,
        /// Only if nothing is there yet
        #[arg(long)]
        if_absent: bool,
        /// Changes nothing: parents are always made
        #[arg(short, long)]
        parents: bool,
    },
    /// Delete a file, a symlink or a directory
    #[command(after_help = "Examples:\n  execctl rm old.txt\n  execctl rm -r target")]
    Rm {
        /// The path
        path: PathBuf,
        /// Delete a directory with all that it holds
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        if_hash: IfHash,
    },
    /// Move or rename a path
    #[command(
        after_help = "Examples:\n  execctl mv a.rs src/b.rs\n  execctl mv --overwrite draft.md README.md"
    )]
    Mv {
        /// What to move
        from: PathBuf,
        /// Its whole new path; missing directories are made
        to: PathBuf,
        /// Replace what is there
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        if_hash: IfHash,
    },
    /// Copy a file or a directory, whole or not at all
    #[command(
        visible_alias = "copy",
        after_help = "Examples:\n  execctl cp a.rs src/b.rs\n  execctl cp -r --cell /tmp/report docs/report"
    )]
    Cp {
        /// What to copy
        from: PathBuf,
        /// The copy's whole path; missing directories are made
        to: PathBuf,
        /// Copy a directory with all that it holds
        #[arg(short, short_alias = 'R', long)]
        recursive: bool,
        /// Replace what is there
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        if_hash: IfHash,
    },
    /// Print the absolute path that a path leads to, as commands see it
    #[command(
        after_help = "Examples:\n  execctl realpath src/../link\n  execctl realpath --cell .venv/bin/python"
    )]
    Realpath {
        /// A path that exists
        path: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct IfHash {
    /// Only if the file's content still has this hash
    #[arg(long, value_name = "HASH")]
    if_hash: Option<String>,
}

// The preconditions of a verb that can create its file. clap would show a doc comment as the verb's help.
#[derive(clap::Args)]
pub struct OnlyIf {
    #[command(flatten)]
    if_hash: IfHash,
    /// Only if nothing is there yet
    #[arg(long, conflicts_with = "if_hash")]
    if_absent: bool,
}

impl From<OnlyIf> for Option<Precondition> {
    fn from(flags: OnlyIf) -> Self {
        only_if(flags.if_hash.if_hash, flags.if_absent)
    }
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        let Session { client, id, .. } = &session;
        match self {
            Self::Read { path, lines, offset, length, encoding } => {
                let (first_line, line_count) = (lines.map(|it| it.0), lines.and_then(|it| it.1));
                let (path, offset) = (session.path(&path), offset.unwrap_or(0));
                let hash = session.json && offset == 0 && length.is_none();
                // The lines of UTF-16 can be told apart only once it is decoded.
                let (text, encoding) = (lines.is_some(), encoding.unwrap_or_default());
                let read = Read { path, offset, length, first_line, line_count, hash, text, encoding };
                let answer = match session.json {
                    true => client.read_all(id, read).await?,
                    false => client.read_to(id, read, report::out).await?,
                };
                session.show::<Read>(answer, quiet)
            }
            Self::Write { path, mode, encoding, only_if } => {
                let (path, encoding) = (session.path(&path), encoding.unwrap_or_default());
                let write = Write { path, mode, only_if: only_if.into(), encoding, ..Write::default() };
                session.show::<Write>(client.write_from(id, write, tokio::io::stdin()).await?, |written| {
                    if written.hard_link_split {
                        note_split_link(&written.path);
                    }
                    Ok(())
                })
            }
            Self::Stat { path, follow, hash } => {
                session.perform(Stat { path: session.path(&path), follow, hash }, describe).await
            }
            Self::Mkdir { path, mode, if_absent, parents: _ } => {
                let only_if = only_if(None, if_absent);
                session.perform(Mkdir { path: session.path(&path), mode, only_if }, quiet).await
            }
            Self::Rm { path, recursive, if_hash } => {
                let only_if = only_if(if_hash.if_hash, false);
                session.perform(Remove { path: session.path(&path), recursive, only_if }, quiet).await
            }
            Self::Mv { from, to, overwrite, if_hash } => {
                let (from, to) = (session.path(&from), session.path(&to));
                let only_if = only_if(if_hash.if_hash, false);
                session.perform(Rename { from, to, overwrite, only_if }, quiet).await
            }
            Self::Cp { from, to, recursive, overwrite, if_hash } => {
                let (from, to) = (session.path(&from), session.path(&to));
                let only_if = only_if(if_hash.if_hash, false);
                session
                    .perform(Copy { from, to, recursive, overwrite, only_if, no_follow: false }, quiet)
                    .await
            }
            Self::Realpath { path } => {
                let realpath = Realpath { path: session.path(&path), missing_ok: false };
                session.perform(realpath, |real| report::line(show_path(&real.absolute))).await
            }
        }
    }
}

fn only_if(hash: Option<String>, absent: bool) -> Option<Precondition> {
    let require = hash.map(Require::Hash).or(absent.then_some(Require::Absent(true)))?;
    Some(Precondition { require: Some(require) })
}

pub(super) fn note_split_link(path: &str) {
    note!("note: other hard links to {} keep the old content", show_path(path));
}

fn quiet<T>(_: T) -> Result<()> {
    Ok(())
}

fn describe(stat: StatResult) -> Result<()> {
    let kind = if stat.kind() == FileKind::Unspecified { "unknown".into() } else { stat.kind().name() };
    let (sign, ns) = (if stat.modified_ns < 0 { "-" } else { "" }, stat.modified_ns.unsigned_abs());
    let fields = [
        ("path", show_path(&stat.path).into()),
        ("kind", kind),
        ("size", stat.size.to_string()),
        ("mode", format!("{:04o}", stat.mode)),
        ("modified", format!("{sign}{}.{:09}", ns / 1_000_000_000, ns % 1_000_000_000)),
        ("links", stat.links.to_string()),
        ("target", show_path(&stat.target).into()),
        ("hash", show_path(&stat.hash).into()),
    ];
    let given = fields.iter().filter(|(_, value)| !value.is_empty());
    report::out(given.map(|(name, value)| format!("{name}: {value}\n")).collect::<String>())
}

fn octal(text: &str) -> std::result::Result<u32, &'static str> {
    u32::from_str_radix(text, 8).map_err(|_| "give an octal mode, such as 644")
}

/// The first line, and how many.
fn lines(text: &str) -> std::result::Result<(u64, Option<u64>), &'static str> {
    const USAGE: &str = "give a line or a range that counts up from 1, such as 7, 10:40, 10: or :40";
    let number = |text: &str| (!text.is_empty()).then(|| text.parse::<u64>().map_err(|_| USAGE)).transpose();
    let (first, last) = text.split_once([':', '-', ',']).unwrap_or((text, text));
    match (number(first)?.unwrap_or(1), number(last)?) {
        (first, last) if first == 0 || last.is_some_and(|last| last < first) => Err(USAGE),
        (first, last) => Ok((first, last.map(|last| last - first + 1))),
    }
}
