//! The `search` action. Threads take files from one walk, and the page is put together in the walk's order.

use std::mem;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use execd_proto::{MAX_PAYLOAD, Message, Result, Search, SearchFile, SearchResult, SkipReason, text};
use execd_tree::data::hash64;
use execd_tree::parallel::{self, lock};
use rustix::fs::FileType;

use super::Finder;
use super::dir::{name_of, open_file};
use super::filter::Omit;
use super::grep::{Found, Grep, Pattern, Position};
use super::page::{self, Cursor, Page, Scope};
use super::skipped::SkipCounts;
use super::walk::{Entry, Walk};

/// Files that a thread takes at once, so that threads seldom meet at the walk.
const BATCH: usize = 8;

pub(crate) async fn search(finder: Arc<Finder>, mut request: Search) -> Result<SearchResult> {
    let cursor = mem::take(&mut request.cursor);
    let Search { path, globs, include_ignored, .. } = request.clone();
    let scope = Scope { path, globs, omit: Omit::unless(include_ignored), recursive: true, cursor };
    let (files, skipped, cursor) = page::fill(finder.clone(), scope, move |walk, cursor, page| {
        // Compiling a pattern can take longer than filling a page, so it is kept for the next.
        let (patterns, key) = (&finder.patterns, hash64(&[&request.encode_to_vec()]));
        let pattern = patterns.take(key).map_or_else(|| Pattern::new(&request), Ok)?;
        // If the request names one file and it cannot be read, that is an error rather than a skipped entry.
        if let Some((dir, name)) = walk.named() {
            open_file(dir, name).map_err(|errno| page::unreachable(&request.path, errno))?;
        }
        let (queue, found, last) = (Mutex::new((walk, 0)), 0.into(), usize::MAX.into());
        let reports = ParallelSearch { queue, cursor, page, found, last }.run(&pattern);
        let files = assemble(reports, pattern.paths_only, page);
        if page.next.is_some() {
            patterns.put(key, pattern);
        }
        Ok(files)
    })
    .await?;
    Ok(SearchResult { files, skipped, cursor })
}

/// The result for one file of the walk.
#[derive(Default)]
struct Report {
    order: usize,
    /// What the walk skipped since the previous file.
    before: SkipCounts,
    path: Vec<u8>,
    position: Position,
    /// `None` if the file was left for the next page.
    found: Option<Found>,
}

struct ParallelSearch<'a, 'w> {
    /// The walk, and how many files it has given.
    queue: Mutex<(&'a mut Walk<'w>, usize)>,
    cursor: &'a Cursor,
    page: &'a Page,
    /// Bytes found so far, in any order.
    found: AtomicUsize,
    /// No file after this one can be on the page.
    last: AtomicUsize,
}

impl ParallelSearch<'_, '_> {
    fn run(&self, pattern: &Pattern) -> Vec<Report> {
        let first = self.take();
        // A small search is not worth more threads.
        let mut reports = if first.len() < BATCH {
            self.work(pattern, first)
        } else {
            let all =
                parallel::with_workers(|| self.work(pattern, self.take()), || self.work(pattern, first));
            all.into_iter().flatten().collect()
        };
        reports.sort_unstable_by_key(|report| report.order);
        let before = mem::take(&mut lock(&self.queue).0.skips);
        reports.push(Report { before, found: Some(Found::default()), ..Report::default() });
        reports
    }

    /// The next few files, each with a report to fill in.
    fn take(&self) -> Vec<(Entry, Report)> {
        let (walk, taken) = &mut *lock(&self.queue);
        let mut batch = Vec::with_capacity(BATCH);
        while batch.len() < BATCH
            && let Some(mut entry) = walk.next()
        {
            match entry.kind {
                FileType::Directory => {}
                FileType::Symlink => walk.skips.note(SkipReason::Symlink, &entry.path),
                FileType::RegularFile => {
                    let (before, path) = (mem::take(&mut walk.skips), mem::take(&mut entry.path));
                    let position =
                        if path == self.cursor.path { self.cursor.position } else { Position::default() };
                    batch.push((entry, Report { order: *taken, before, path, position, found: None }));
                    *taken += 1;
                }
                _ => walk.skips.note(SkipReason::Special, &entry.path),
            }
        }
        batch
    }

    fn work(&self, pattern: &Pattern, mut batch: Vec<(Entry, Report)>) -> Vec<Report> {
        let (mut grep, mut reports) = (Grep::new(pattern), Vec::new());
        while let Some(&(_, Report { order: first, .. })) = batch.first() {
            // The shared total is checked only between batches: what other threads have found may sort after this
            // batch.
            let too_late = first > 0 && (self.found.load(Relaxed) > MAX_PAYLOAD || self.page.is_late());
            let mut bytes = 0;
            for (entry, mut report) in batch {
                let order = report.order;
                let wanted = || order <= self.last.load(Relaxed);
                let found = (!too_late).then(|| search_file(&mut grep, &entry, &mut report, &wanted));
                let Some(found) = found.filter(|_| wanted()) else {
                    reports.push(report);
                    return reports;
                };
                let matched = !found.lines.is_empty();
                if matched {
                    let size = report.path.len() + if pattern.paths_only { 0 } else { found.bytes };
                    self.found.fetch_add(size, Relaxed);
                    bytes += size;
                    if bytes > MAX_PAYLOAD {
                        self.last.fetch_min(order, Relaxed);
                    }
                }
                if matched || found.skipped.is_some() || !report.before.is_empty() {
                    reports.push(Report { found: Some(found), ..report });
                }
            }
            batch = self.take();
        }
        reports
    }
}

fn search_file(grep: &mut Grep, entry: &Entry, report: &mut Report, wanted: &dyn Fn() -> bool) -> Found {
    match open_file(entry.parent.fd.as_fd(), name_of(&report.path)) {
        Ok(Some((file, size))) => grep.search(file, size, report.position, wanted),
        Ok(None) => Found { skipped: Some(SkipReason::Special), ..Found::default() },
        Err(errno) => Found { skipped: SkipCounts::reason(errno), ..Found::default() },
    }
}

/// Fills the page from sorted reports, and ends it at the first thing that is left over.
fn assemble(reports: Vec<Report>, paths_only: bool, page: &mut Page) -> Vec<SearchFile> {
    let mut files = Vec::new();
    for Report { before, path, position, found, .. } in reports {
        page.skips.absorb(before);
        let mut file = SearchFile { path: text::encode_path(&path), lines: Vec::new() };
        let Some(found) = found.filter(|found| found.lines.is_empty() || page.fits(&file)) else {
            page.end_at(path, position);
            break;
        };
        let matched = !found.lines.is_empty();
        for (position, line) in found.lines.into_iter().filter(|_| !paths_only) {
            if !page.fits(&line) {
                files.extend((!file.lines.is_empty()).then_some(file));
                page.end_at(path, position);
                return files;
            }
            file.lines.push(line);
        }
        files.extend(matched.then_some(file));
        if let Some(reason) = found.skipped {
            page.skips.note(reason, &path);
        }
    }
    files
}
