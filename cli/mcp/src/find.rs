//! The tools that find paths and text.

use execd_client::find::{Paged, add_skipped};
use execd_client::{Client, show};
use execd_proto::text::show_path;
use execd_proto::{self as proto, FileKind, Result, SearchCase, Skipped};
use rmcp::model::CallToolResponse;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::budget::Page;
use crate::tool::{Call, Impact, LONGEST_WAIT, Tool};

/// List a directory, or find files by name. Directories end in `/`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct List {
    /// The directory, or any absolute one that `run` can list. By default, the project's.
    path: String,
    /// List subdirectories too, except what git ignores.
    recursive: bool,
    /// Only what matches, at any depth, such as `*.rs` or `src/**/test_*.py`.
    glob: Option<String>,
    /// Also list what git ignores.
    include_ignored: bool,
    /// How many entries to pass over, to go on from an answer that was cut.
    offset: u64,
}

impl Tool for List {
    const NAME: &str = "list";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let (path, globs) = (call.path(&self.path), globs(self.glob));
        let recursive = self.recursive || !globs.is_empty();
        let skip_ignored = recursive && !self.include_ignored;
        let list = proto::List { path, recursive, globs, skip_ignored, ..Default::default() };
        let lines = |result: proto::ListResult, page: &mut Page| {
            for entry in result.entries {
                page.add(&show::entry(&entry.path, entry.kind() == FileKind::Directory));
            }
            result.skipped
        };
        gather(call, call.client_for(&list.path), list, self.offset, "No entries.", lines).await
    }
}

/// Search the contents of files, as ripgrep does. Each match comes as `path:line:text`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// A regular expression, which matches within one line.
    pattern: String,
    /// The directory or file to search, or any absolute one that `run` can read. By default, the whole project.
    #[serde(default)]
    path: String,
    /// Only files that match, such as `*.rs`. A leading `!` excludes instead.
    glob: Option<String>,
    /// Take the pattern as plain text.
    #[serde(default)]
    literal: bool,
    /// Let upper and lower case match each other.
    #[serde(default)]
    ignore_case: bool,
    /// How many lines to show before and after each match.
    #[serde(default)]
    context: u32,
    /// Show only the paths of the files that match.
    #[serde(default)]
    paths_only: bool,
    /// Also search what git ignores.
    #[serde(default)]
    include_ignored: bool,
    /// How many lines of results to pass over, to go on from an answer that was cut.
    #[serde(default)]
    offset: u64,
}

impl Tool for Search {
    const NAME: &str = "search";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let Self { pattern, literal, context, paths_only, include_ignored, .. } = self;
        let search = proto::Search {
            path: call.path(&self.path),
            globs: globs(self.glob),
            case: if self.ignore_case { SearchCase::Insensitive } else { SearchCase::Sensitive }.into(),
            before: context,
            after: context,
            pattern,
            literal,
            paths_only,
            include_ignored,
            ..Default::default()
        };
        let lines = |result: proto::SearchResult, page: &mut Page| {
            for file in result.files {
                let path = show_path(&file.path);
                if paths_only {
                    page.add(&path);
                }
                file.lines.iter().for_each(|line| page.add(&show::found(&path, line)));
            }
            result.skipped
        };
        gather(call, call.client_for(&search.path), search, self.offset, "No matches.", lines).await
    }
}

fn globs(glob: Option<String>) -> Vec<String> {
    glob.into_iter().filter(|glob| !glob.is_empty()).collect()
}

/// Asks for pages until the answer is full.
async fn gather<C: Paged>(
    call: &Call,
    client: Client,
    mut action: C,
    offset: u64,
    nothing: &str,
    lines: impl Fn(C::Result, &mut Page) -> Vec<Skipped>,
) -> Result<CallToolResponse> {
    let (mut page, mut skipped) = (Page::new(offset, call.budget()), Vec::new());
    let mut text = loop {
        let mut result = client.call(action.clone()).await?;
        let cursor = C::take_cursor(&mut result);
        add_skipped(&mut skipped, lines(result, &mut page));
        if cursor.is_empty() || page.is_full {
            break page.finish(nothing);
        }
        if call.started.elapsed() > LONGEST_WAIT {
            break page.text + "[Time ran out before the end, so there may be more. Give a narrower path.]\n";
        }
        action.set_cursor(cursor);
    };
    text.extend(
        skipped.iter().map(|it| format!("[{}]\n", show::skipped(it, "Set include_ignored to include them."))),
    );
    call.say(text)
}
