//! Verbs that change text in place: `patch` and `edit`.

use std::fs::File;
use std::io::{self, Read as _};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use execd_proto::text::show_line;
use execd_proto::*;

use super::files::{OnlyIf, note_split_link};
use crate::session::Session;
use crate::{report, show};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Apply a patch to any number of files, whole or not at all
    #[command(after_help = "Examples:
  git diff | execctl -C ../other-checkout patch
  execctl patch --check fix.patch")]
    Patch {
        /// A unified diff, a git diff or a `*** Begin Patch` envelope [default: stdin]
        file: Option<PathBuf>,
        /// Only say whether it would apply
        #[arg(long)]
        check: bool,
        /// The encoding of the files that have no byte order mark, such as shift_jis
        #[arg(long, value_name = "LABEL")]
        encoding: Option<String>,
    },
    /// Replace literal text in a file, and print the diff
    #[command(after_help = "Examples:
  execctl edit src/main.rs --old 'retries = 1' --new 'retries = 3'
  execctl edit Makefile --old -O2 --new -O3 --all
  execctl edit TODO.md --old '' --new 'First' --if-absent")]
    Edit {
        /// The file, relative to the workspace
        path: PathBuf,
        /// The text to find, which must be there exactly once
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        old: String,
        /// The text to put there
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        new: String,
        /// Replace every occurrence
        #[arg(long)]
        all: bool,
        /// The file's encoding if it has no byte order mark, such as shift_jis
        #[arg(long, value_name = "LABEL")]
        encoding: Option<String>,
        #[command(flatten)]
        only_if: OnlyIf,
    },
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        match self {
            Self::Patch { file, check, encoding } => {
                let text = &read(file.as_deref().filter(|file| *file != "-"))?[..];
                let encoding = encoding.unwrap_or_default();
                let patch = |content| Patch { content: Some(content), check, encoding, ..Patch::default() };
                let answer = session.client.call_with_content(&session.id, text, patch).await?;
                session.show::<Patch>(answer, print_patch)
            }
            Self::Edit { path, old, new, all, encoding, only_if } => {
                let (path, encoding) = (session.path(&path), encoding.unwrap_or_default());
                let edit = Replacement { path, old, new, all, only_if: only_if.into(), encoding, more: None };
                session.perform(Edit { edits: vec![edit] }, print_edit).await
            }
        }
    }
}

/// Reads the patch from the caller's own file or stdin. It stops far past any limit, so an endless one is refused.
fn read(file: Option<&Path>) -> Result<Vec<u8>> {
    const ENOUGH: u64 = 256 << 20;
    let mut text = Vec::new();
    let read = match file {
        Some(file) => File::open(file).and_then(|file| file.take(ENOUGH).read_to_end(&mut text)),
        None => io::stdin().take(ENOUGH).read_to_end(&mut text),
    };
    read.map(|_| text).map_err(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { Code::NotFound } else { Code::Io };
        let message = format_args!("cannot read {}: {error}", file.unwrap_or("stdin".as_ref()).display());
        Error::new(code, message, "Name a patch file, relative to the current directory, or pipe one in.")
    })
}

fn print_patch(result: PatchResult) -> Result<()> {
    for tolerance in &result.tolerances {
        note!("note: {}", show_line(&tolerance.message));
    }
    if result.tolerances_omitted > 0 {
        note!("note: and {} more", result.tolerances_omitted);
    }
    result.files.iter().try_for_each(|file| report::line(show::edited(file)))?;
    if result.files_omitted > 0 {
        note!("note: {} more files are not listed", result.files_omitted);
    }
    note_split_links(&result.files);
    Ok(())
}

fn print_edit(result: EditResult) -> Result<()> {
    report::out(text::show_text(&result.diff))?;
    if result.diff_cut {
        report::note("note: the edit was made, but its diff is too long to show in full");
    }
    note_split_links(&result.files);
    Ok(())
}

fn note_split_links(files: &[EditedFile]) {
    files.iter().filter(|file| file.hard_link_split).for_each(|file| note_split_link(&file.path));
}
