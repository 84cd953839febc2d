//! Arguments and edits that are larger than a frame. A client uploads them, and the action names the upload as `more`.
//!
//! What a host records of an action stays in the request: the program, the start of the command line, and the first
//! path. An upload can only go on from that.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{self, DecodeContext};

use crate::{Action, Code, Edit, Error, Exec, Git, Replacement, Result, RunHeld, Uploaded};

/// What a request that has `more` lists in `needs`. A peer that ignored the field would run half a command line.
pub const FEATURE: &str = "more";
/// The most bytes in all of an action's `more`.
pub const MAX_BYTES: u64 = 32 << 20;
/// The most arguments or replacements in one upload. Each takes far more in memory than on the wire.
pub const MAX_ITEMS: usize = 250_000;
/// The detail of an error that is the upload's fault, after which a client uploads it again.
pub const DETAIL: &str = "upload";

/// An action with more text than this is split. All clients agree on these three, so each can retry another's id.
const INLINE: usize = 96 << 10;
/// How much of a command line stays in the request.
const HEAD: usize = 1024;
/// What each text counts for beside its bytes.
const FRAMING: usize = 4;

/// The tags of `Exec.argv` and `Exec.shell`. The first is also that of `Git.args` and of `Edit.edits`.
const LIST: u32 = 1;
const SHELL: u32 = 2;

impl Action {
    /// The uploads that it names as `more`.
    pub fn more(&mut self) -> Vec<&mut Uploaded> {
        match self {
            Self::Exec(Exec { more, .. })
            | Self::RunHeld(RunHeld { exec: Some(Exec { more, .. }), .. })
            | Self::Git(Git { more, .. }) => more.iter_mut().collect(),
            Self::Edit(edit) => edit.edits.iter_mut().flat_map(|it| &mut it.more).collect(),
            _ => Vec::new(),
        }
    }

    /// Takes out what would not fit a frame, and gives the bytes to upload. Their `more` has no handle yet.
    pub fn split_off(&mut self) -> Option<Bytes> {
        if !self.more().is_empty() {
            return None;
        }
        let (rest, more) = match self {
            Self::Exec(exec) | Self::RunHeld(RunHeld { exec: Some(exec), .. }) => {
                let variables = exec.env.iter().flat_map(|(name, value)| [name, value]);
                if exec.stdin.len() + size(exec.argv.iter().chain([&exec.shell]).chain(variables)) <= INLINE {
                    return None;
                }
                let shell = exec.shell.split_off(exec.shell.floor_char_boundary(HEAD));
                (
                    Exec { argv: tail(&mut exec.argv), shell, ..Exec::default() }.encode_to_vec(),
                    &mut exec.more,
                )
            }
            Self::Git(git) => {
                let variables = git.env.iter().flat_map(|(name, value)| [name, value]);
                if git.stdin.len() + size(git.args.iter().chain(variables)) <= INLINE {
                    return None;
                }
                (Git { args: tail(&mut git.args), ..Git::default() }.encode_to_vec(), &mut git.more)
            }
            Self::Edit(edit) if edit.encoded_len() > INLINE => {
                let (rest, path) = (edit.encode_to_vec(), edit.edits.first()?.path.clone());
                edit.edits = vec![Replacement { path, ..Replacement::default() }];
                (rest, &mut edit.edits[0].more)
            }
            _ => return None,
        };
        if rest.is_empty() {
            return None;
        }
        *more = Some(Uploaded { handle: String::new(), hash: blake3::hash(&rest).to_string() });
        Some(rest.into())
    }

    /// Puts back what [`Self::split_off`] took out. `take` gives an upload's bytes, unless they are more than a limit.
    pub fn join(&mut self, mut take: impl FnMut(&Uploaded, u64) -> Result<Bytes>) -> Result<()> {
        match self {
            Self::Exec(exec) => {
                let Some(more) = exec.more.take() else { return Ok(()) };
                let rest: Exec = decode(take(&more, MAX_BYTES)?, &[LIST, SHELL])?;
                goes_on(rest.argv.is_empty() || !exec.argv.is_empty())?;
                goes_on(rest.shell.is_empty() || !exec.shell.is_empty())?;
                exec.argv.extend(rest.argv);
                exec.shell += &rest.shell;
            }
            Self::Git(git) => {
                let Some(more) = git.more.take() else { return Ok(()) };
                let rest: Git = decode(take(&more, MAX_BYTES)?, &[LIST])?;
                goes_on(!git.args.is_empty())?;
                git.args.extend(rest.args);
            }
            Self::Edit(Edit { edits }) if edits.iter().any(|it| it.more.is_some()) => {
                let [head @ Replacement { more: Some(more), path, .. }] = &edits[..] else {
                    return goes_on(false);
                };
                let rest: Edit = decode(take(more, MAX_BYTES)?, &[LIST])?;
                goes_on(
                    *head
                        == Replacement { path: path.clone(), more: Some(more.clone()), ..Default::default() },
                )?;
                goes_on(rest.edits.first().is_some_and(|first| first.path == *path))?;
                goes_on(rest.edits.iter().all(|it| it.more.is_none()))?;
                *edits = rest.edits;
            }
            _ => {}
        }
        Ok(())
    }
}

/// The refusal of arguments or edits that pass either limit.
pub fn too_large() -> Error {
    let message = format_args!("the arguments or edits are more than {MAX_BYTES} bytes or {MAX_ITEMS} items");
    Error::new(Code::TooLarge, message, "Send them in parts, or put them in a file.")
}

fn size<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
    texts.map(|text| text.len() + FRAMING).sum()
}

/// Takes out the words that follow the head, which has at least one.
fn tail(words: &mut Vec<String>) -> Vec<String> {
    let ends = words.iter().scan(0, |end, word| {
        *end += word.len() + FRAMING;
        Some(*end)
    });
    let head = ends.take_while(|end| *end <= HEAD).count();
    words.split_off(head.max(1).min(words.len()))
}

/// Decodes a message that may have only fields with these tags, and counts them before any takes memory.
fn decode<M: Message + Default>(bytes: Bytes, tags: &[u32]) -> Result<M> {
    let malformed =
        |why| Error::invalid(format_args!("`more` is malformed: {why}"), "Encode it as the schema says.");
    let (mut rest, mut count) = (&bytes[..], 0);
    while !rest.is_empty() {
        let (tag, wire) = encoding::decode_key(&mut rest).map_err(malformed)?;
        goes_on(tags.contains(&tag))?;
        encoding::skip_field(wire, tag, &mut rest, DecodeContext::default()).map_err(malformed)?;
        count += 1;
    }
    if count > MAX_ITEMS { Err(too_large()) } else { M::decode(bytes).map_err(malformed) }
}

fn goes_on(holds: bool) -> Result<()> {
    let next =
        "Keep the program, the start of the line or the first path in the request, and all other fields too.";
    holds.then_some(()).ok_or_else(|| Error::invalid("`more` does not just go on from the request", next))
}
