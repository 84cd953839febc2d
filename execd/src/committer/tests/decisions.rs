//! The pure decisions.

use std::path::Path;

use execd_proto::FileKind::{self, Directory, File, Symlink};
use execd_proto::{Effect, Retry};
use execd_tree::Meta;
use execd_tree::errors::changed_meanwhile;

use crate::committer::apply::retry_races;
use crate::committer::capture::touched::probe;
use crate::committer::view::{Budget, MAX_PATH_BYTES, MAX_PATHS};
use crate::git::index;
use crate::sensitive::{Evidence, Triggers};

/// The overlay is mounted at 10, and this was last touched at 5.
const OLD: Meta = Meta {
    kind: File,
    mode: 0o644,
    size: 1,
    modified_ns: 5,
    changed_ns: 5,
    inode: 7,
    links: 1,
    uid: 0,
    gid: 0,
};
const DIR: Meta = Meta { kind: Directory, links: 2, ..OLD };

#[test]
fn a_probe_answers_only_when_it_is_sure() {
    let linked = Meta { links: 2, ..OLD };
    for (base, merged, shows) in [
        (OLD, Some(OLD), Some(true)),
        (OLD, Some(Meta { inode: 7 | 1 << 62, ..OLD }), Some(true)),
        (DIR, Some(DIR), Some(true)),
        (OLD, None, Some(false)),
        (OLD, Some(Meta { inode: 8, ..OLD }), Some(false)),
        (linked, Some(linked), None),
        (DIR, Some(Meta { inode: 8, ..DIR }), None),
        (Meta { changed_ns: 11, ..OLD }, None, None),
    ] {
        assert_eq!(probe(base, merged, 10), shows, "{base:?} {merged:?}");
    }
}

#[test]
fn what_could_run_code_is_sensitive_and_ordinary_work_is_not() {
    // A final `/` is a new directory, `@` a symlink, and `-` a deletion.
    let sensitive = "\
        .git/hooks/pre-commit .git/hooks@ .git/config .git/config- .git/commondir .git/info@ .git/refs@ \
        .git/info/attributes .git/objects/info/alternates .git/modules/a/b/config .git/modules/a/hooks/x \
        .git/worktrees/w/config.worktree .git/worktrees/w/gitdir .git/rebase-merge/git-rebase-todo .git/ \
        .git .GIT/Config sub/.git/ sub/.git sub/.git/config node_modules/x/.git/ .gitmodules .envrc \
        sub/.envrc .husky/pre-push .husky@ .vscode/tasks.json .vscode@ sub/.claude/settings.json \
        .claude/skills/s/SKILL.md .codex/hooks.json .cursor/cli.json lefthook.toml .lefthook-local.json \
        .config/lefthook.yaml .lefthook/pre-commit/x mise.dev.toml .vscode/extensions.json \
        x.code-workspace bare/HEAD bare/config bare/hooks/x tools/hooks/x tools@";
    let ordinary = "\
        .git/index .git/HEAD .git/objects/ab/cd .git/refs/heads/config .git/refs/heads/hooks/x \
        .git/logs/HEAD .git/hooks/ .git/hooks/x.sample .git/info/exclude .git/modules/a/index \
        .git/worktrees/w/HEAD .git/packed-refs sub/.git/index sub/.git/config- .envrc- .envrc.md .vscode/ \
        lefthook.md mise.rs src/config src/hooks/x.js HEAD node_modules/x/.vscode/tasks.json tools/other \
        link@ .gitignore";
    let triggers = Triggers(vec!["tools/hooks".into()]);
    let exists = |path: &Path| ["bare/HEAD", "bare/config"].iter().any(|it| path == Path::new(it));
    for (paths, wanted) in [(sensitive, true), (ordinary, false)] {
        for written in paths.split_whitespace() {
            let kinds: [(_, Option<FileKind>); 3] =
                [('/', Some(Directory)), ('@', Some(Symlink)), ('-', None)];
            let marked = kinds.into_iter().find_map(|(mark, kind)| Some((written.strip_suffix(mark)?, kind)));
            let (path, new) = marked.unwrap_or((written, Some(File)));
            let why = triggers.why(&Evidence { path: path.as_ref(), new, was_dir: false, exists: &exists });
            assert_eq!(why.is_some(), wanted, "{written}");
        }
    }
}

#[test]
fn an_index_is_known_by_what_it_stages_and_a_damaged_one_is_none() {
    let entry = [&[1; 40][..], &[2; 20], &[0, 1], b"a\0"].concat();
    let whole = [&b"DIRC\0\0\0\x02\0\0\0\x01"[..], &entry, &[3; 20]].concat();
    let with = |at: usize| index::fingerprint(&[&whole[..at], &[9], &whole[at + 1..]].concat());
    let known = index::fingerprint(&whole);
    assert!(known.is_some());
    // The times, inode, size and checksum; then the mode, object and name.
    assert_eq!([12, 20, 32, 48, 80].map(with), [known; 5]);
    assert!([38, 52, 74].map(with).iter().all(|it| it.is_some() && *it != known));
    assert!((0..whole.len()).all(|length| index::fingerprint(&whole[..length]).is_none()));
}

#[test]
fn only_a_lost_race_is_tried_again_and_not_for_ever() {
    let raced = changed_meanwhile("a".as_ref());
    let judged = raced.clone().with_retry(Retry::AfterChange);
    for (error, wanted) in [(raced.clone(), 4), (judged, 1), (raced.with_effect(Effect::Unknown), 1)] {
        let mut attempts = 0;
        let ended = retry_races::<()>(|| {
            attempts += 1;
            Err(error.clone())
        });
        assert_eq!((ended, attempts), (Err(error), wanted));
    }
}

#[test]
fn the_paths_held_in_memory_are_bounded() {
    for (path, fitting) in [("a".to_owned(), MAX_PATHS), ("a".repeat(1024), MAX_PATH_BYTES / 1024)] {
        let mut budget = Budget::default();
        assert_eq!((0..).take_while(|_| budget.spend(path.as_ref()).is_ok()).count(), fitting);
    }
}
