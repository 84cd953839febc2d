//! The worker: a process of its own, started like a command, so that libgit2 never parses a repository beside
//! execd's descriptors. It prints what git would, or declines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashSet};
use std::io::{self, Read, Write};
use std::process::ExitCode;

use execd_proto::{Message, Request};
use git2::{
    Branch, Commit, Delta, Diff, DiffDelta, DiffFormat, DiffOptions, ErrorCode, FileMode, Repository,
};

use super::compatible::{self, Attempt, Declined, require};
use super::query::{Query, View};

/// The worker's one argument. Its request comes on stdin.
pub(super) const WORKER_FLAG: &str = "--libgit2-worker";

/// If this process was started as the libgit2 worker, does that work and gives its exit code.
pub fn worker() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|first| first == WORKER_FLAG)?;
    Some(if answer().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn answer() -> Attempt<()> {
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;
    let request = Request::decode(&request[..])?;
    let Query { view, paths } = Query::new(&request.action.ok_or(Declined)?)?;
    let (repo, out) = (&compatible::open()?, &mut io::BufWriter::new(io::stdout().lock()));
    let options = &mut DiffOptions::new();
    options.disable_pathspec_match(true).include_typechange(true).include_unreadable(true);
    for path in &paths {
        // libgit2 takes these for patterns even when told not to.
        require(!path.as_os_str().as_encoded_bytes().iter().any(|byte| b"*?[\\!".contains(byte)))?;
        options.pathspec(path);
    }
    match view {
        View::Status => status(repo, options, out),
        // Without context, git trims the files' common end first, which can move a hunk.
        View::Diff { context: 0, .. } => Err(Declined),
        View::Diff { staged, from, to, context, .. } => {
            options.context_lines(context).indent_heuristic(true).id_abbrev(40);
            patch(&diff(repo, options, staged, from.as_deref(), to.as_deref())?, out)
        }
        // Git simplifies history when it is limited to paths.
        View::Log { .. } if !paths.is_empty() => Err(Declined),
        View::Log { revision, skip, limit } => {
            log(commit(repo, revision.as_deref().unwrap_or("HEAD"))?, skip, limit + 1, out)
        }
    }?;
    Ok(out.flush()?)
}

fn commit<'r>(repo: &'r Repository, revision: &str) -> Attempt<Commit<'r>> {
    let simple = revision.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_-.~".contains(&byte));
    require(simple && !revision.contains(".."))?;
    Ok(repo.revparse_single(revision)?.peel_to_commit()?)
}

fn diff<'r>(
    repo: &'r Repository,
    options: &mut DiffOptions,
    staged: bool,
    from: Option<&str>,
    to: Option<&str>,
) -> Attempt<Diff<'r>> {
    let index = compatible::index(repo)?;
    let tree = |revision| Attempt::Ok(commit(repo, revision)?.tree()?);
    let diff = match (staged, from, to) {
        (false, None, _) => Ok(unstaged(repo, options)?),
        (true, ..) => {
            repo.diff_tree_to_index(Some(&tree(from.unwrap_or("HEAD"))?), Some(&index), Some(options))
        }
        (false, Some(from), Some(to)) => {
            repo.diff_tree_to_tree(Some(&tree(from)?), Some(&tree(to)?), Some(options))
        }
        // libgit2 only approximates this, by merging two diffs.
        (false, Some(_), None) => return Err(Declined),
    }?;
    no_renames(&diff)?;
    Ok(diff)
}

fn unstaged<'r>(repo: &'r Repository, options: &mut DiffOptions) -> Attempt<Diff<'r>> {
    let diff = repo.diff_index_to_workdir(None, Some(options))?;
    // libgit2 also calls a file deleted that is now a FIFO, or in a directory that it cannot list.
    for delta in diff.deltas().filter(|delta| delta.status() == Delta::Deleted) {
        compatible::absent(delta.old_file().path().ok_or(Declined)?)?;
    }
    Ok(diff)
}

/// libgit2 and git score similarity differently, so any diff that could contain a rename is left to git.
fn no_renames(diff: &Diff) -> Attempt<()> {
    require(![Delta::Added, Delta::Deleted].iter().all(|kind| diff.deltas().any(|it| it.status() == *kind)))
}

/// A change's path, and its letter in a status.
fn describe<'d>(delta: &DiffDelta<'d>) -> Attempt<(&'d [u8], char)> {
    require(delta.old_file().mode() != FileMode::Commit && delta.new_file().mode() != FileMode::Commit)?;
    let letter = match delta.status() {
        Delta::Added => 'A',
        Delta::Deleted => 'D',
        Delta::Modified => 'M',
        Delta::Untracked => '?',
        Delta::Ignored => '!',
        _ => return Err(Declined),
    };
    Ok((delta.new_file().path_bytes().ok_or(Declined)?, letter))
}

fn status(repo: &Repository, options: &mut DiffOptions, out: &mut impl Write) -> Attempt<()> {
    branch(repo, out)?;
    let staged = diff(repo, options, true, None, None)?;
    options.include_untracked(true).recurse_untracked_dirs(true).include_ignored(true);
    let unstaged = unstaged(repo, options)?;
    let (mut tracked, mut others) = (BTreeMap::new(), BTreeMap::new());
    for (side, diff) in [&staged, &unstaged].into_iter().enumerate() {
        for delta in diff.deltas() {
            match describe(&delta)? {
                (path, letter @ ('?' | '!')) => drop(others.insert(path, letter)),
                (path, letter) => tracked.entry(path).or_insert(['.'; 2])[side] = letter,
            }
        }
    }
    compatible::ignore_rules(others.keys().copied())?;
    // Fields that the parser ignores are written as dashes.
    let tracked = tracked.into_iter().map(|(path, [x, y])| (format!("1 {x}{y} - - - - - - "), path));
    let untracked =
        others.into_iter().filter(|(_, letter)| *letter == '?').map(|(path, _)| ("? ".into(), path));
    let mut records = tracked.chain(untracked);
    Ok(records.try_for_each(|(head, path)| out.write_all(&[head.as_bytes(), path, b"\0"].concat()))?)
}

fn branch(repo: &Repository, out: &mut impl Write) -> Attempt<()> {
    let head = repo.head()?;
    let id = head.target().ok_or(Declined)?;
    write!(out, "# branch.oid {id}\0")?;
    if repo.head_detached()? {
        return Ok(());
    }
    let name = head.name().and_then(|name| name.strip_prefix("refs/heads/")).ok_or(Declined)?.to_owned();
    write!(out, "# branch.head {name}\0")?;
    let merge = format!("branch.{name}.merge");
    if repo.config()?.get_entry(&merge).is_err_and(|it| it.code() == ErrorCode::NotFound) {
        return Ok(());
    }
    let upstream = Branch::wrap(head).upstream()?.into_reference();
    let short = upstream.shorthand().ok_or(Declined)?;
    // Git spells out a name that could mean something else.
    require(repo.resolve_reference_from_short_name(short)?.name() == upstream.name())?;
    let (ahead, behind) = repo.graph_ahead_behind(id, upstream.target().ok_or(Declined)?)?;
    Ok(write!(out, "# branch.upstream {short}\0# branch.ab +{ahead} -{behind}\0")?)
}

fn patch(diff: &Diff, out: &mut impl Write) -> Attempt<()> {
    for delta in diff.deltas() {
        // Headers differ for names that need quoting, and for a change of mode.
        require(describe(&delta)?.0.iter().all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(byte)))?;
        require(delta.status() != Delta::Modified || delta.old_file().mode() == delta.new_file().mode())?;
    }
    // They also differ for a file without hunks, such as an empty or binary one.
    let mut without_hunks = diff.deltas().len();
    let mut previous = ' ';
    diff.print(DiffFormat::Patch, |_, _, line| {
        let (origin, text) = (line.origin(), line.content());
        without_hunks -= usize::from((std::mem::replace(&mut previous, origin), origin) == ('F', 'H'));
        match origin {
            ' ' | '+' | '-' => out.write_all(&[origin as u8]).and_then(|()| out.write_all(text)).is_ok(),
            // Git trims a hunk's heading after cutting it short, and libgit2 before.
            'H' => text.is_ascii() && out.write_all(&[text.trim_ascii_end(), b"\n"].concat()).is_ok(),
            _ => out.write_all(text).is_ok(),
        }
    })?;
    require(without_hunks == 0)
}

/// Walks in git's order, which libgit2's own walk does not keep: newest first, and first seen among equals.
fn log(tip: Commit, skip: u32, count: u32, out: &mut impl Write) -> Attempt<()> {
    let (mut seen, mut queue) = (HashSet::from([tip.id()]), BinaryHeap::from([(0, Reverse(0))]));
    let mut waiting = BTreeMap::from([(0, tip)]);
    for position in 0..skip + count {
        let Some(commit) = queue.pop().and_then(|(_, Reverse(key))| waiting.remove(&key)) else { break };
        for nth in 0..commit.parent_count() {
            let parent = commit.parent(nth)?;
            if seen.insert(parent.id()) {
                queue.push((parent.time().seconds(), Reverse(seen.len())));
                waiting.insert(seen.len(), parent);
            }
        }
        if position >= skip {
            print_commit(&commit, out)?;
        }
    }
    Ok(())
}

fn print_commit(commit: &Commit, out: &mut impl Write) -> Attempt<()> {
    require(commit.message_encoding().is_none())?;
    let parents: Vec<_> = commit.parent_ids().map(|id| id.to_string()).collect();
    write!(out, "{}\0{}\0", commit.id(), parents.join(" "))?;
    for role in ["author", "committer"] {
        // The header as it is, since libgit2 tidies the names that it parses.
        let header = commit.header_field_bytes(role)?;
        let (name, rest) = header.as_str().and_then(|it| it.split_once(" <")).ok_or(Declined)?;
        let (email, date) = rest.split_once("> ").ok_or(Declined)?;
        require(name.trim() == name && ![name, email, date].concat().contains(['<', '>']))?;
        write!(out, "{name}\0{email}\0{date}\0")?;
    }
    Ok(write!(out, "{}\0", commit.message_raw().ok_or(Declined)?)?)
}
