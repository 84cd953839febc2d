//! One file of a diff with git's headers.

use execd_proto::{Code, Result};

use super::between::{first_text, without_bytes};
use super::hunk::at_names;
use super::names;
use super::prefixes::{Pair, Prefixes, unmarked};
use super::unified::{checked, disagree, hunks, labels, unreadable};
use super::{Blobs, Body, Mode, Reader, Section, Verb};
use crate::edit::binary::Binary;
use crate::edit::report::Notes;

pub(super) fn git_section<'a>(
    reader: &mut Reader<'a>,
    prefixes: &mut Prefixes,
    notes: &mut Notes,
) -> Result<Section<'a>> {
    let header = *reader;
    let both = reader.take_after("diff --git ").unwrap_or_default();
    let (mut section, to) = git_headers(reader, header)?;
    let mut named = [None, None];
    if at_names(*reader) {
        named = labels(reader)?.map(|label| label.name);
        section.verb = match (section.verb, &named) {
            (Verb::Change | Verb::Create, [None, Some(_)]) => Verb::Create,
            (Verb::Change | Verb::Delete, [Some(_), None]) => Verb::Delete,
            (verb @ (Verb::Change | Verb::Rename | Verb::Copy), [Some(_), Some(_)]) => verb,
            _ => return Err(disagree(header)),
        };
    }
    section.path = git_path(&mut section, both, to, &named, prefixes).ok_or_else(|| disagree(header))?;

    if reader.take_after("GIT binary patch").is_some() {
        section.body = Body::Binary(binary(reader)?);
        // The hunk that undoes it.
        if reader.at("literal ") || reader.at("delta ") {
            binary(reader)?;
        }
    } else if reader.at("Binary files ") {
        if section.verb != Verb::Delete {
            return Err(without_bytes(*reader));
        }
        reader.next();
    } else if let hunks = hunks(reader, true, notes)?
        && !hunks.is_empty()
    {
        section.body = Body::Text(hunks);
    }
    checked(section, header)
}

/// Reads the lines after `diff --git`, and gives the target of a rename or copy too.
fn git_headers<'a>(reader: &mut Reader<'a>, header: Reader) -> Result<(Section<'a>, Option<Vec<u8>>)> {
    const HEADERS: [(&str, Option<Verb>); 11] = [
        ("old mode ", None),
        ("new mode ", None),
        ("deleted file mode ", Some(Verb::Delete)),
        ("new file mode ", Some(Verb::Create)),
        ("rename from ", Some(Verb::Rename)),
        ("rename to ", Some(Verb::Rename)),
        ("copy from ", Some(Verb::Copy)),
        ("copy to ", Some(Verb::Copy)),
        ("index ", None),
        ("similarity index ", None),
        ("dissimilarity index ", None),
    ];
    let (mut section, mut to, mut seen) = (Section::default(), None, [false; HEADERS.len()]);
    while let Some(index) = HEADERS.iter().position(|(key, _)| reader.at(key)) {
        let (at, (key, verb)) = (*reader, HEADERS[index]);
        let value = reader.take_after(key).unwrap_or_default();
        let verb = verb.unwrap_or(section.verb);
        if std::mem::replace(&mut seen[index], true) || ![Verb::Change, verb].contains(&section.verb) {
            return Err(disagree(header));
        }
        section.verb = verb;
        let name = || names::whole(value).ok_or_else(|| unreadable(at));
        match key {
            "old mode " | "deleted file mode " => section.old_mode = Some(mode(value, at)?),
            "new mode " | "new file mode " => section.new_mode = Some(mode(value, at)?),
            "rename from " | "copy from " => section.from = Some(name()?),
            "rename to " | "copy to " => to = Some(name()?),
            "index " => {
                let mut words = value.split(|byte| b". ".contains(byte)).filter(|word| !word.is_empty());
                section.blobs =
                    Blobs { old: words.next().unwrap_or_default(), new: words.next().unwrap_or_default() };
                if let Some(word) = words.next() {
                    section.old_mode.get_or_insert(mode(word, at)?);
                }
            }
            _ => {}
        }
    }
    Ok((section, to))
}

fn mode(octal: &[u8], at: Reader) -> Result<Mode> {
    match str::from_utf8(octal.trim_ascii()).ok().and_then(|octal| u32::from_str_radix(octal, 8).ok()) {
        Some(mode @ 0o100000..=0o100777) if mode & 0o100 == 0 => Ok(Mode::Plain),
        Some(0o100000..=0o100777) => Ok(Mode::Executable),
        Some(0o120000) => Ok(Mode::Symlink),
        Some(0o160000) => Err(at.refuse(
            Code::Unsupported,
            "changes a submodule",
            "Make the diff with `--ignore-submodules`, and move the submodule with git.",
        )),
        _ => {
            Err(at.invalid("has a mode that is not a file's or a symlink's", "Use 100644, 100755 or 120000."))
        }
    }
}

/// The path on which all of a file's headers agree.
fn git_path(
    section: &mut Section,
    both: &[u8],
    to: Option<Vec<u8>>,
    labels: &[Option<Vec<u8>>; 2],
    prefixes: &mut Prefixes,
) -> Option<Vec<u8>> {
    let mut splits = [both, both.trim_ascii_end()].into_iter().flat_map(names::splits);
    let labels_fit = |names: [&[u8]; 2], paths: [&[u8]; 2]| {
        (0..2).all(|side| labels[side].as_deref().is_none_or(|it| it == names[side] || it == paths[side]))
    };
    // `git diff --no-index` puts the compared directories behind `a/` and `b/`, and in a rename's paths.
    let (path, lone) = match (&mut section.from, to) {
        (None, None) => splits.find_map(|(old, new)| {
            let changed = section.verb == Verb::Change;
            let compared = changed && (!section.blobs.old.is_empty() || section.new_mode.is_some());
            let pair = Pair::of([&old, &new], compared, prefixes.tree);
            let pair = pair.filter(|pair| labels_fit([&old, &new], [&pair.path; 2]))?;
            let lone = !changed && unmarked([&old, &new]).1 == [&pair.path; 2];
            Some((prefixes.add(pair), lone))
        }),
        (Some(from), Some(mut to)) => splits.find_map(|(old, new)| {
            let bare = unmarked([&old, &new]).1;
            if [&*from, &to].map(|path| path.strip_prefix(b"/")) == bare.map(Some) {
                [*from, to] = bare.map(Vec::from);
            }
            let agree = names::is_prefixed(&old, from) && names::is_prefixed(&new, &to);
            (agree && labels_fit([&old, &new], [from, &to])).then(|| (to.clone(), bare == [&*from, &to]))
        }),
        _ => None,
    }?;
    if lone {
        prefixes.add_lone(false);
    }
    Some(path)
}

fn binary<'a>(reader: &mut Reader<'a>) -> Result<Binary<'a>> {
    let header = *reader;
    let size = reader.take_after("literal ").or_else(|| reader.take_after("delta "));
    let size =
        size.and_then(|size| str::from_utf8(size).ok()?.parse().ok()).ok_or_else(|| unreadable(header))?;
    let start = *reader;
    while reader.peek().is_some_and(|line| !line.is_empty()) && !reader.at("```") && !reader.at("diff ") {
        reader.next();
    }
    let data = reader.since(start);
    *reader = first_text(*reader);
    Ok(Binary { delta: header.at("delta "), size, data })
}
