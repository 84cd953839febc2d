//! Making the condition of an `includeIf` hold in a cell wherever it does outside.
//!
//! In a cell the file that has the condition lies elsewhere, the owner's symlinks are missing, a remote's URL lacks its
//! login, and in an image the workspace may have another path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use execd_policy::globs::{Globs, Malformed};

use super::config::{self, Setting};
use crate::scan::Reader;
use crate::scan::credentials::without_userinfo;

const GITDIR: [&str; 2] = ["gitdir:", "gitdir/i:"];
const REMOTE: &str = "hasconfig:remote.*.url:";
const SPECIAL: &[u8] = b"*?[\\";

/// The includes that stand in a cell for one in `file`. `repository` is the workspace's git directory.
pub fn in_cell(
    include: &Setting,
    file: &Path,
    repository: Option<&Path>,
    reader: &mut Reader,
) -> Vec<Setting> {
    let Some(condition) = &include.subsection else { return vec![include.clone()] };
    let after = |test: &str| condition.strip_prefix(test.as_bytes());
    let conditions = if let Some((test, pattern)) = GITDIR.iter().find_map(|it| Some((it, after(it)?))) {
        let real = real_pattern(pattern, file, reader);
        let moved = moved_pattern(&real, *test == GITDIR[1], reader);
        [real].into_iter().chain(moved).map(|it| [test.as_bytes(), &it].concat()).collect()
    } else {
        let url = after(REMOTE).zip(repository).and_then(|(pattern, dir)| stripped_url(pattern, dir, reader));
        let more = url.map(|it| [REMOTE.as_bytes(), &escape(it.as_ref())].concat());
        Vec::from_iter([condition.clone()].into_iter().chain(more))
    };
    conditions.into_iter().map(|it| Setting { subsection: Some(it), ..include.clone() }).collect()
}

/// Includes `file` for the git directories that are `git_dir` and then the pattern `rest`.
pub fn only_in(git_dir: &Path, rest: &str, file: &Path, reader: &mut Reader) -> Vec<Setting> {
    let subsection = Some([GITDIR[0].as_bytes(), &escape(git_dir), rest.as_bytes()].concat());
    let include = Setting::new("includeif.path", file).map(|it| Setting { subsection, ..it });
    include.map(|it| in_cell(&it, file, None, reader)).unwrap_or_default()
}

/// A pattern of git directories, with the real path of the directory that it starts with.
fn real_pattern(pattern: &[u8], file: &Path, reader: &mut Reader) -> Vec<u8> {
    let (start, rest) = match pattern {
        [b'~', b'/', rest @ ..] => (reader.policy.home.to_path_buf(), rest),
        [b'.', b'/', rest @ ..] => (file.canonicalize().unwrap_or(file.into()).with_file_name(""), rest),
        [b'/', rest @ ..] => ("/".into(), rest),
        _ => return [b"**/", pattern].concat(),
    };
    let plain = rest.split(|byte| SPECIAL.contains(byte)).next().unwrap_or_default();
    let (dirs, rest) = rest.split_at(plain.iter().rposition(|byte| *byte == b'/').map_or(0, |at| at + 1));
    let dir = start.join(OsStr::from_bytes(dirs));
    [&*escape(&reader.resolve(&dir).unwrap_or(dir).join("")), rest].concat()
}

/// The pattern for the same repositories of the workspace, if commands have that at another path.
fn moved_pattern(pattern: &[u8], ignores_case: bool, reader: &Reader) -> Option<Vec<u8>> {
    let workdir = Some(reader.policy.workdir()).filter(|it| *it.at != *it.real)?;
    let [real, at] = [&*workdir.real, &*workdir.at].map(|it| escape(&it.join("")));
    let fold = |it: &[u8]| if ignores_case { it.to_ascii_lowercase() } else { it.into() };
    if fold(pattern).starts_with(&fold(&real)) {
        return Some([&at, &pattern[real.len()..]].concat());
    }
    let is_of_trees = pattern.ends_with(b"/");
    let whole = fold(&[pattern, if is_of_trees { b"**" } else { b"" }].concat());
    let covers_nested = whole.ends_with(b"/**");
    matcher(&whole)(&fold(workdir.real.join(".git").as_os_str().as_bytes()))
        .then(|| if covers_nested { at } else { [&at[..], b".git"].concat() })
}

/// The URL of a remote that matches only with its login, as commands read it.
fn stripped_url(pattern: &[u8], repository: &Path, reader: &mut Reader) -> Option<String> {
    let (settings, matches) = (config::parse(&reader.read(&repository.join("config"))?)?, matcher(pattern));
    let urls = settings.iter().filter(|it| it.section == "remote" && it.name == "url").map(Setting::text);
    urls.filter(|it| matches(it.as_bytes()))
        .map(|it| without_userinfo(&it))
        .find(|it| !matches(it.as_bytes()))
}

fn matcher(pattern: &[u8]) -> impl Fn(&[u8]) -> bool + use<> {
    let line = format!("/{}", String::from_utf8_lossy(pattern.strip_prefix(b"/").unwrap_or(pattern)));
    let globs = Globs::new([&*line].into_iter(), Malformed::Skipped).unwrap_or_default();
    move |text| globs.decide(text.strip_prefix(b"/").unwrap_or(text), false) == Some(true)
}

/// A path as a pattern that matches only itself.
fn escape(path: &Path) -> Vec<u8> {
    let escaped = |&byte: &u8| SPECIAL.contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    path.as_os_str().as_bytes().iter().flat_map(escaped).collect()
}
