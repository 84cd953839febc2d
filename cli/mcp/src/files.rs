//! The tools that read and change files.

use std::fmt::Write as _;

use base64::prelude::{BASE64_STANDARD, Engine};
use execd_client::show;
use execd_proto::precondition::Require;
use execd_proto::text::{show_line, show_path};
use execd_proto::{self as proto, Code, Error, ReadResult, Replacement, Result, fresh_id};
use rmcp::model::{CallToolResponse, CallToolResult, ContentBlock};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::budget;
use crate::tool::{Call, Impact, Tool, advised, is_absolute};

/// Encoded, this is the 5 MB that model providers take.
const MAX_IMAGE: u64 = 3_750_000;
/// A longer line is cut, so that one minified file does not use up the budget.
const MAX_LINE: usize = 2000;

/// Read a file. Each line of text comes after its number and a tab, which are not part of the file. A PNG, JPEG,
/// GIF or WebP file comes as an image.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// The file: in the project, or any absolute path that `run` can read, such as one in /tmp.
    path: String,
    /// The first line to show, counted from 1.
    offset: Option<u64>,
    /// The most lines to show. By default, as many as fit.
    limit: Option<u64>,
    /// Only for a file that is not UTF-8 and without a byte order mark, such as `shift_jis`.
    encoding: Option<String>,
}

impl Tool for Read {
    const NAME: &str = "read";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let (path, first) = (call.path(&self.path), self.offset.unwrap_or(1).max(1));
        let line_count = self.limit.filter(|limit| *limit > 0);
        let (first_line, encoding) = (Some(first), self.encoding.unwrap_or_default());
        let read = proto::Read { first_line, line_count, text: true, encoding, ..Default::default() };
        let page = call.client_for(&path).call(proto::Read { path: path.clone(), ..read }).await?;
        match image_type(&page.data).filter(|_| page.binary && first == 1) {
            Some(mime) => image(call, path, page.size, mime).await,
            None if page.binary => {
                let message = format_args!("{} is binary, and has {} bytes", show_path(&path), page.size);
                let next = "Look at it with `run`, such as by `file` or `od -c`.";
                Err(Error::new(Code::WrongType, message, next))
            }
            None if page.size == 0 => call.say("[The file is empty.]"),
            None => call.say(numbered(&page, first, call.budget())),
        }
    }
}

fn image_type(data: &[u8]) -> Option<&'static str> {
    match data {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

async fn image(call: &Call, path: String, size: u64, mime: &str) -> Result<CallToolResponse> {
    if size > MAX_IMAGE {
        let message = format_args!("the image has {size} bytes, and the most is {MAX_IMAGE}");
        return Err(Error::new(Code::TooLarge, message, "Make a smaller copy with `run`, and read that."));
    }
    let client = call.client_for(&path);
    let read = proto::Read { path, length: Some(MAX_IMAGE), ..Default::default() };
    let data = client.read_all(&fresh_id(), read).await?.result.data;
    Ok(CallToolResult::success(vec![ContentBlock::image(BASE64_STANDARD.encode(data), mime)]).into())
}

fn numbered(page: &ReadResult, first: u64, budget: usize) -> String {
    let (mut text, mut number, mut any_cut) = (String::new(), first, false);
    let (data, longest) = (String::from_utf8_lossy(&page.data), MAX_LINE.min(budget));
    let stops_early = page.offset + (page.data.len() as u64) < page.end;
    let data = data.strip_prefix('\u{feff}').filter(|_| first == 1).unwrap_or(&data);
    for whole in data.split_inclusive('\n') {
        let line = whole.trim_end_matches(['\n', '\r']);
        let shown = &line[..line.floor_char_boundary(longest)];
        let is_cut = shown.len() < line.len();
        let entry = format!("{number}\t{shown}{}\n", if is_cut { " [cut]" } else { "" });
        let unfinished = stops_early && !whole.ends_with('\n');
        if number > first && (unfinished || text.len() + entry.len() > budget) {
            break;
        }
        text += &entry;
        (number, any_cut) = (number + 1, any_cut || is_cut);
    }
    // A page may end inside a character.
    if str::from_utf8(&page.data).is_err_and(|error| error.error_len().is_some()) {
        text += "[The file is not UTF-8. Name its `encoding` to read or change it.]\n";
    }
    if any_cut {
        let how = format_args!("sed -n LINEp FILE | cut -b {longest}-");
        let _ = writeln!(text, "[Long lines are cut. See the rest with `run`: {how}]");
    }
    if let Some(lines) = page.lines.filter(|lines| number <= *lines) {
        let _ = writeln!(text, "[Lines {first} to {} of {lines}. Read on with offset {number}.]", number - 1);
    }
    text
}

/// Create a file, or replace all of one. Missing directories are made, and the file's encoding and line endings are
/// kept. To change a part, use `edit`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// The file: in the project, or any absolute path that `run` can write, such as one in /tmp.
    path: String,
    /// All of its new content.
    content: String,
    /// Only if nothing is there yet. This also allows a name that looks the same as another.
    #[serde(default)]
    if_absent: bool,
    /// Only for a file that is not UTF-8 and without a byte order mark, such as `shift_jis`.
    encoding: Option<String>,
}

impl Tool for Write {
    const NAME: &str = "write";
    const IMPACT: Impact = Impact::Replaces;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let (path, encoding) = (call.path(&self.path), self.encoding.unwrap_or_default());
        let client = call.client_for(&path);
        let only_if = self.if_absent.then_some(proto::Precondition { require: Some(Require::Absent(true)) });
        let write = proto::Write { path, text: true, encoding, only_if, ..Default::default() };
        let file = client.write_from(&fresh_id(), write, self.content.as_bytes()).await?.result;
        let verb = if file.created { "Created" } else { "Replaced" };
        let aside =
            " It is outside the project, so the person sees it only if they gave access to that place.";
        let aside = if is_absolute(&file.path) { aside } else { "" };
        call.say(format!("{verb} {}, {} bytes.{aside}", show_path(&file.path), file.size))
    }
}

/// Replace exact text in a file, and show the diff. The text must be there exactly once, unless `all` is set, so
/// include enough of what surrounds it. The file's line endings are kept.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    /// The file.
    path: String,
    /// The text to find, with its indentation and without line numbers.
    old: String,
    /// The text to put there.
    new: String,
    /// Replace every occurrence.
    #[serde(default)]
    all: bool,
    /// Only for a file that is not UTF-8 and without a byte order mark, such as `shift_jis`.
    encoding: Option<String>,
}

impl Tool for Edit {
    const NAME: &str = "edit";
    const IMPACT: Impact = Impact::Alters;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let Self { path, old, new, all, encoding } = self;
        let (path, encoding) = (call.path(&path), encoding.unwrap_or_default());
        let client = call.client_for(&path);
        let edit = Replacement { path, old, new, all, only_if: None, encoding, more: None };
        let result = client.call(proto::Edit { edits: vec![edit] }).await.map_err(|error| {
            advised(error, Code::TooLarge, "Change less in one call, or use `patch` or `write`.")
        })?;
        let budget = call.budget();
        let mut text = format!("Replaced {}.\n", show::count(result.replacements, "occurrence"));
        text += &budget::line(&budget::clamp(&result.diff, budget));
        if result.diff_cut || result.diff.len() > budget {
            text += "[The diff is cut. Read the file to see all of the result.]";
        }
        call.say(text)
    }
}

/// Apply a patch that changes, adds, moves or deletes any number of files. Either all of it applies or nothing
/// changes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patch {
    /// A unified diff, a git diff or a `*** Begin Patch` envelope. Line numbers may be off if the context is unique.
    patch: String,
    /// Only for files that are not UTF-8 and without a byte order mark, such as `shift_jis`.
    encoding: Option<String>,
}

impl Tool for Patch {
    const NAME: &str = "patch";
    const IMPACT: Impact = Impact::Alters;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let encoding = self.encoding.unwrap_or_default();
        let patch = |content| proto::Patch { content: Some(content), encoding, ..Default::default() };
        let client = call.client.in_cell(self.patch.lines().any(names_an_absolute_path));
        let result = client.call_with_content(&fresh_id(), self.patch.as_bytes(), patch).await?.result;
        let mut lines = vec!["Applied.".to_owned()];
        lines.extend(result.files.iter().map(show::edited));
        lines.extend(
            (result.files_omitted > 0).then(|| format!("[And {} more files.]", result.files_omitted)),
        );
        lines.extend(result.tolerances.iter().map(|it| format!("note: {}", show_line(&it.message))));
        call.say(lines.join("\n"))
    }
}

fn names_an_absolute_path(line: &str) -> bool {
    let headers =
        ["--- ", "+++ ", "*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: "];
    let name = headers.iter().find_map(|header| line.trim_start().strip_prefix(header));
    name.is_some_and(|name| name.starts_with('/') && !name.starts_with("/dev/null"))
}
