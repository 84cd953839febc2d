//! Verbs that find paths, text and changes.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use execd_client::find::add_skipped;
use execd_proto::text::show_path;
use execd_proto::*;

use crate::session::Session;
use crate::{report, show};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List a directory, sorted by name
    #[command(after_help = "Examples:\n  execctl ls -l src\n  execctl ls -R --skip-ignored -g '*.rs'")]
    Ls(LsArgs),
    /// Find the lines that match a regular expression
    #[command(after_help = "Examples:\n  execctl search 'fn \\w+_test' src\n  \
        execctl search -F -i --context 2 -g '*.md' 'todo('")]
    Search(SearchArgs),
    /// Print changes to files as they happen: A (added), M (modified) or D (deleted), and the path
    #[command(after_help = "Examples:\n  execctl watch src\n  execctl watch --once -g '*.rs'")]
    Watch(WatchArgs),
}

#[derive(clap::Args)]
struct Scope {
    /// A directory or a file
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Only what matches, as in .gitignore; a leading ! excludes. May be repeated
    #[arg(short, long = "glob", value_name = "GLOB")]
    globs: Vec<String>,
}

#[derive(clap::Args)]
pub struct LsArgs {
    #[command(flatten)]
    scope: Scope,
    /// List subdirectories too
    #[arg(short = 'R', short_alias = 'r', long)]
    recursive: bool,
    /// Show kind, mode and size
    #[arg(short, long)]
    long: bool,
    /// Leave out .git, and what ignore files name
    #[arg(long)]
    skip_ignored: bool,
}

#[derive(clap::Args)]
pub struct SearchArgs {
    /// A regular expression in ripgrep's syntax; put -- before one that starts with a dash
    pattern: String,
    #[command(flatten)]
    scope: Scope,
    /// Take the pattern as plain text
    #[arg(short = 'F', long, alias = "fixed-strings")]
    literal: bool,
    /// Ignore case
    #[arg(short, long)]
    ignore_case: bool,
    /// Ignore case unless the pattern has a capital
    #[arg(short = 'S', long, conflicts_with = "ignore_case")]
    smart_case: bool,
    /// Match only whole words
    #[arg(long)]
    word: bool,
    /// Show N lines around each match
    #[arg(long, value_name = "N", default_value_t = 0)]
    context: u32,
    /// Show N lines before each match
    #[arg(short = 'B', long, value_name = "N")]
    before: Option<u32>,
    /// Show N lines after each match
    #[arg(short = 'A', long, value_name = "N")]
    after: Option<u32>,
    /// Show only the paths of the files that match
    #[arg(short = 'l', long, alias = "files-with-matches")]
    paths_only: bool,
    /// Changes nothing: lines are always numbered
    #[arg(short = 'n', long)]
    line_number: bool,
    /// Search what ignore files name too
    #[arg(long, alias = "no-ignore")]
    include_ignored: bool,
}

#[derive(clap::Args)]
pub struct WatchArgs {
    #[command(flatten)]
    scope: Scope,
    /// Watch what ignore files name too
    #[arg(long, alias = "no-ignore")]
    include_ignored: bool,
    /// Exit after the first changes
    #[arg(long)]
    once: bool,
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        match self {
            Self::Ls(args) => ls(args, &session).await,
            Self::Search(args) => search(args, &session).await,
            Self::Watch(args) => watch(args, &session).await,
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

async fn ls(args: LsArgs, session: &Session) -> Result<()> {
    let LsArgs { scope: Scope { path, globs }, recursive, long, skip_ignored } = args;
    let list = List { path: session.path(&path), globs, recursive, skip_ignored, ..List::default() };
    let mut skipped = Vec::new();
    let print = |page: ListResult, text: &mut String| {
        add_skipped(&mut skipped, page.skipped);
        for entry in page.entries {
            if long {
                write!(text, "{} {:04o} {:>10} ", kind_letter(entry.kind()), entry.mode, entry.size)?;
            }
            writeln!(text, "{}", show::entry(&entry.path, entry.kind() == FileKind::Directory))?;
        }
        Ok(())
    };
    session.print_pages(list, print).await?;
    note_skipped(&skipped, "Leave out --skip-ignored to list them.");
    Ok(())
}

fn kind_letter(kind: FileKind) -> char {
    match kind {
        FileKind::File => '-',
        FileKind::Directory => 'd',
        FileKind::Symlink => 'l',
        FileKind::Fifo => 'p',
        FileKind::Socket => 's',
        FileKind::Device | FileKind::Unspecified => '?',
    }
}

async fn search(args: SearchArgs, session: &Session) -> Result<()> {
    let (before, after) = (args.before.unwrap_or(args.context), args.after.unwrap_or(args.context));
    let case = match (args.ignore_case, args.smart_case) {
        (true, _) => SearchCase::Insensitive,
        (_, true) => SearchCase::Smart,
        _ => SearchCase::Sensitive,
    };
    let search = Search {
        pattern: args.pattern,
        path: session.path(&args.scope.path),
        globs: args.scope.globs,
        literal: args.literal,
        case: case.into(),
        word: args.word,
        include_ignored: args.include_ignored,
        paths_only: args.paths_only,
        before,
        after,
        ..Search::default()
    };
    let (mut skipped, mut cut, mut previous) = (Vec::new(), 0, None::<(String, u64)>);
    let print = |page: SearchResult, text: &mut String| {
        add_skipped(&mut skipped, page.skipped);
        for SearchFile { path, lines } in page.files {
            let shown = show_path(&path);
            if args.paths_only {
                writeln!(text, "{shown}")?;
            }
            let mut last = previous.take().map(|(file, number)| (file == path).then_some(number));
            for line in lines {
                if (before > 0 || after > 0) && last.is_some_and(|it| it != line.number.checked_sub(1)) {
                    writeln!(text, "--")?;
                }
                writeln!(text, "{}", show::found(&shown, &line))?;
                cut += u64::from(line.cut);
                last = Some(Some(line.number));
            }
            previous = Some((path, last.flatten().unwrap_or(0)));
        }
        Ok(())
    };
    session.print_pages(search, print).await?;
    if previous.is_none() && !session.json {
        report::note("no matches");
    }
    if cut > 0 {
        note!("cut {}. Read the file for the rest.", show::count(cut, "long line"));
    }
    note_skipped(&skipped, "Add --include-ignored to search them.");
    Ok(())
}

async fn watch(args: WatchArgs, session: &Session) -> Result<()> {
    let WatchArgs { scope: Scope { path, globs }, include_ignored, once } = args;
    let path = session.path(&path);
    let watch = Watch { path: path.clone(), globs, include_ignored, ..Watch::default() };
    let mut watcher = session.client.watch(watch).await?;
    note!("watching {}", show_path(&path));
    note_skipped(&watcher.started.skipped, "");
    loop {
        session.show::<Watch>(watcher.next().await?, |news| {
            if news.lost {
                report::note("some changes were missed; list again whatever matters");
            }
            note_skipped(&news.skipped, "");
            let line = |change: &WatchChange| {
                let letter = match change.event() {
                    WatchEvent::Created => 'A',
                    WatchEvent::Removed => 'D',
                    WatchEvent::Modified | WatchEvent::Unspecified => 'M',
                };
                format!("{letter} {}\n", show::entry(&change.path, change.directory))
            };
            report::out(news.changes.iter().map(line).collect::<String>())
        })?;
        if once {
            return Ok(());
        }
    }
}

fn note_skipped(skipped: &[Skipped], for_ignored: &str) {
    skipped.iter().for_each(|skip| report::note(show::skipped(skip, for_ignored)));
}
