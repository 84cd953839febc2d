//! Reads git's output into pages. The worker writes the same forms, so this is the only reader. The output comes
//! from a program that a repository's settings can steer, so nothing in it is trusted to be well formed or short.

use bytes::Bytes;
use execd_policy::PathRules;
use execd_proto::text::{encode_path, unquote};
use execd_proto::*;

use crate::paging::framed;

pub(super) const MAX_ENTRIES: usize = 200_000;
pub(super) const MAX_MESSAGE: usize = 32 << 10;
const MAX_PARENTS: usize = 256;
/// For a person or a branch.
const MAX_NAME: usize = 1024;
const MAX_PATH: usize = 8192;

/// Groups items into pages. There is always a first page.
fn pages<T: Message>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = Vec<T>> {
    let (mut pages, mut page, mut used) = (Vec::new(), Vec::new(), 0);
    for item in items {
        let size = framed(&item);
        if used + size > MAX_PAYLOAD {
            pages.push(std::mem::take(&mut page));
            used = 0;
        }
        used += size;
        page.push(item);
    }
    pages.into_iter().chain([page])
}

/// The fields that a NUL ends. One that was cut off is left out.
pub(super) fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split_inclusive(|&byte| byte == 0).filter_map(|field| field.strip_suffix(b"\0"))
}

/// At most `most` bytes of text; sets `cut` if there was more.
fn clipped(bytes: &[u8], most: usize, cut: &mut bool) -> String {
    let mut text = String::from_utf8_lossy(&bytes[..bytes.len().min(most + 4)]).into_owned();
    *cut |= text.len() > most;
    text.truncate(text.floor_char_boundary(most));
    text
}

/// Both paths of a change in wire encoding, unless either is hidden. Sets `cut` if one is too long to send.
fn paths(rules: &PathRules, old: &[u8], new: &[u8], cut: &mut bool) -> Option<(String, String)> {
    let fit = old.len().max(new.len()) <= MAX_PATH;
    *cut |= !fit;
    (fit && rules.shows(old) && rules.shows(new)).then(|| (encode_path(old), encode_path(new)))
}

/// Reads `git status --porcelain=v2 -z --branch`.
pub(super) fn status(rules: &PathRules, output: &[u8], truncated: bool) -> Vec<Outcome> {
    let mut about = RepoStatusResult { truncated, ..RepoStatusResult::default() };
    let (mut entries, mut records) = (Vec::new(), fields(output));
    while let Some(record) = records.next() {
        let fields_before_path = match record {
            [b'#', b' ', header @ ..] => {
                branch_header(&clipped(header, MAX_NAME, &mut about.truncated), &mut about);
                continue;
            }
            [b'?', ..] => 1,
            [b'1', _, _, _, ..] => 8,
            [b'2', _, _, _, ..] => 9,
            [b'u', _, _, _, ..] => 10,
            _ => continue,
        };
        let path = record.splitn(fields_before_path + 1, |&byte| byte == b' ').last().unwrap_or_default();
        let old_path = if record[0] == b'2' { records.next().unwrap_or_default() } else { &[] };
        let Some((old_path, path)) = paths(rules, old_path, path, &mut about.truncated) else {
            continue;
        };
        if entries.len() == MAX_ENTRIES {
            about.truncated = true;
            break;
        }
        let [staged, unstaged] = if record[0] == b'?' { *b".?" } else { [record[2], record[3]] }
            .map(|letter| change(letter).into());
        entries.push(RepoEntry { path, staged, unstaged, old_path, conflicted: record[0] == b'u' });
    }
    entries.sort_by_key(|entry| (entry.unstaged() == RepoChange::Untracked, entry.conflicted));
    pages(entries).map(|entries| Outcome::RepoStatus(RepoStatusResult { entries, ..about.clone() })).collect()
}

fn branch_header(header: &str, status: &mut RepoStatusResult) {
    match header.split_once(' ').unwrap_or_default() {
        ("branch.oid", id) if id != "(initial)" => status.head = id.into(),
        ("branch.head", name) if name != "(detached)" => status.branch = name.into(),
        ("branch.upstream", name) => status.upstream = name.into(),
        ("branch.ab", counts) => {
            let (ahead, behind) = counts.split_once(" -").unwrap_or_default();
            (status.ahead, status.behind) = (ahead.parse().unwrap_or(0), behind.parse().unwrap_or(0));
        }
        _ => {}
    }
}

fn change(letter: u8) -> RepoChange {
    match letter {
        b'.' => RepoChange::None,
        b'A' | b'C' => RepoChange::Added,
        b'D' => RepoChange::Deleted,
        b'R' => RepoChange::Renamed,
        b'T' => RepoChange::TypeChanged,
        b'?' => RepoChange::Untracked,
        _ => RepoChange::Modified,
    }
}

const FILE_HEADER: &[u8] = b"diff --git ";
const UNMERGED: &[u8] = b"* Unmerged path ";

/// Reads `git diff --patch`.
pub(super) fn diff(rules: &PathRules, output: &Bytes, mut truncated: bool, stat_only: bool) -> Vec<Outcome> {
    let mut files: Vec<RepoFileDiff> = Vec::new();
    let mut rest = &output[..];
    while !rest.is_empty() && files.len() < MAX_ENTRIES {
        // No line of a hunk can look like a header: each starts with a space, a sign or a backslash.
        let starts_file =
            |at: &usize| rest[*at..].starts_with(FILE_HEADER) || rest[*at..].starts_with(UNMERGED);
        let end = memchr::memchr_iter(b'\n', rest).map(|at| at + 1).find(starts_file);
        let section;
        (section, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let Some(mut file) = file_diff(rules, section, &mut truncated) else { continue };
        if !stat_only && !file.conflicted {
            file.patch = output.slice_ref(section);
        }
        file.conflicted |= files.pop_if(|last| last.conflicted && last.path == file.path).is_some();
        files.push(file);
    }
    truncated |= !rest.is_empty();
    let page = |files| Outcome::RepoDiff(RepoDiffResult { files, truncated, cursor: Bytes::new() });
    pages(files.into_iter().flat_map(pieces)).map(page).collect()
}

fn file_diff(rules: &PathRules, section: &[u8], cut: &mut bool) -> Option<RepoFileDiff> {
    let mut lines = section.split(|&byte| byte == b'\n');
    let first = lines.next()?;
    let mut file = RepoFileDiff { change: RepoChange::Modified.into(), ..RepoFileDiff::default() };
    if let Some(name) = first.strip_prefix(UNMERGED) {
        let (old_path, path) = paths(rules, b"", name, cut)?;
        return Some(RepoFileDiff { old_path, path, conflicted: true, ..file });
    }
    // Unless it is a rename, which names both sides later, the two halves are the same name.
    let both = first.strip_prefix(FILE_HEADER)?;
    let (mut old_path, mut path) = (Vec::new(), name(&both[..both.len() / 2]).get(2..)?.to_vec());
    for line in lines.by_ref().take_while(|line| !line.starts_with(b"@@")) {
        if let Some(from) = line.strip_prefix(b"rename from ") {
            old_path = name(from);
            file.set_change(RepoChange::Renamed);
        } else if let Some(to) = line.strip_prefix(b"rename to ") {
            path = name(to);
        } else if line.starts_with(b"new file mode ") {
            file.set_change(RepoChange::Added);
        } else if line.starts_with(b"deleted file mode ") {
            file.set_change(RepoChange::Deleted);
        }
        file.binary |= line.starts_with(b"Binary files ");
    }
    for line in lines {
        file.added += u64::from(line.starts_with(b"+"));
        file.removed += u64::from(line.starts_with(b"-"));
    }
    (file.old_path, file.path) = paths(rules, &old_path, &path, cut)?;
    Some(file)
}

fn name(written: &[u8]) -> Vec<u8> {
    unquote(written).map_or_else(|| written.into(), |(name, _)| name)
}

/// A file's entry, and one more for each further page of its patch. No character is split between two.
fn pieces(mut file: RepoFileDiff) -> impl Iterator<Item = RepoFileDiff> {
    let mut rest = std::mem::take(&mut file.patch);
    let mut first = Some(file);
    std::iter::from_fn(move || {
        let more = || (!rest.is_empty()).then(|| RepoFileDiff { continued: true, ..RepoFileDiff::default() });
        let file = first.take().or_else(more)?;
        let room = MAX_PAYLOAD - file.encoded_len() - 8;
        let end = (room - 3..=room).rfind(|at| rest.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80));
        Some(RepoFileDiff { patch: rest.split_to(end.unwrap_or(room).min(rest.len())), ..file })
    })
}

/// Reads `git log` in the question's format.
pub(super) fn log(output: &[u8], truncated: bool, limit: usize) -> Vec<Outcome> {
    let fields: Vec<_> = fields(output).take(9 * (limit + 1)).collect();
    let (commits, _) = fields.as_chunks::<9>();
    let more = truncated || commits.len() > limit;
    let page = |commits| Outcome::RepoLog(RepoLogResult { commits, more, cursor: Bytes::new() });
    pages(commits.iter().take(limit).map(commit)).map(page).collect()
}

fn commit(&[id, parents, an, ae, ad, cn, ce, cd, message]: &[&[u8]; 9]) -> RepoCommit {
    let cut = &mut false;
    let mut ids = parents.split(|&byte| byte == b' ').filter(|id| !id.is_empty());
    let parents = ids.by_ref().take(MAX_PARENTS).map(|id| clipped(id, 64, cut)).collect();
    RepoCommit {
        id: clipped(id, 64, cut),
        parents,
        author: Some(signature(an, ae, ad, cut)),
        committer: Some(signature(cn, ce, cd, cut)),
        message: clipped(message, MAX_MESSAGE, cut),
        cut: *cut || ids.next().is_some(),
    }
}

fn signature(name: &[u8], email: &[u8], date: &[u8], cut: &mut bool) -> RepoSignature {
    let (time, zone) = str::from_utf8(date).ok().and_then(|date| date.split_once(' ')).unwrap_or_default();
    let zone = zone.parse().unwrap_or(0);
    RepoSignature {
        name: clipped(name, MAX_NAME, cut),
        email: clipped(email, MAX_NAME, cut),
        time: time.parse().unwrap_or(0),
        offset_minutes: zone / 100 * 60 + zone % 100,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const WORDS: [&[u8]; 16] = [
        FILE_HEADER,
        UNMERGED,
        b"\n",
        b"\0",
        b" ",
        b"\"",
        b"1",
        b"2",
        b"u",
        b"?",
        b"# branch.ab ",
        b"@@",
        b"rename to ",
        b"a/x",
        b"\xff",
        &[0xfe; 8000],
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(100) })]

        #[test]
        fn any_output_gives_pages_that_fit(words in prop::collection::vec(prop::sample::select(&WORDS[..]), 0..200)) {
            let output = Bytes::from(words.concat());
            let all = &PathRules::default();
            for pages in [status(all, &output, false), diff(all, &output, false, false), log(&output, false, 20)] {
                prop_assert!(!pages.is_empty());
                prop_assert!(pages.iter().all(|page| page.encoded_len() < MAX_FRAME - 1024));
            }
        }
    }

    #[test]
    fn an_answer_is_cut_just_past_the_limit_on_entries() {
        for (count, cut) in [(MAX_ENTRIES, false), (MAX_ENTRIES + 1, true)] {
            let pages = status(&PathRules::default(), &b"? a\0".repeat(count), false)
                .into_iter()
                .map(|it| RepoStatus::unwrap(it).unwrap());
            let sum = pages.fold((0, false), |(sum, _), page| (sum + page.entries.len(), page.truncated));
            assert_eq!(sum, (MAX_ENTRIES, cut));
        }
    }
}
