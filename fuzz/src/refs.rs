//! The input's first line as a ref's name and as its file. Then three reflogs, with a line `---` between them, in which
//! `@` stands for most of an id.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use execd::fuzzing::{is_ref_name, merge_reflogs, rewrite_ref};

use crate::git::Git;
use crate::{cut, lines};

pub fn check(input: &[u8]) {
    let (first, logs) = cut(input, b"\n");
    let name = format!("refs/{}", String::from_utf8_lossy(first));
    let is_name = is_ref_name(name.as_ref());
    assert!(!is_name || Path::new(&name).components().all(|it| matches!(it, Component::Normal(_))));
    if let Some(git) = Git::judging(first).filter(|_| !name.contains('\0')) {
        assert_eq!(git.run(&["check-ref-format", &name], b"").is_some(), is_name);
    }
    let written = rewrite_ref(first);
    assert!(written.len() > 4096 || rewrite_ref(&written) == written);

    let logs = logs.split(|byte| *byte == b'@').collect::<Vec<_>>().join(&[b'a'; 39][..]);
    let (base, rest) = cut(&logs, b"---\n");
    let (branch, workspace) = cut(rest, b"---\n");
    let whole = |log: &[u8]| merge_reflogs(b"", b"", log, false);
    let [in_base, in_branch, in_workspace] = [base, branch, workspace].map(|it| entries(&whole(it)));
    for drops in [false, true] {
        assert_eq!(merge_reflogs(base, base, workspace, drops), whole(workspace));
        let merged = merge_reflogs(base, branch, workspace, drops);
        assert_eq!(whole(&merged), merged);
        // Nothing new is lost, and nothing is made up.
        let (merged, either) = (entries(&merged), &in_branch | &in_workspace);
        assert!(merged.is_superset(&(&either - &in_base)) && merged.is_subset(&either));
        assert!(drops || merged.is_superset(&in_workspace));
    }
}

/// Each without the id that it starts from.
fn entries(log: &[u8]) -> BTreeSet<Vec<u8>> {
    lines(log).filter(|it| !it.is_empty()).map(|it| cut(it, b" ").1.into()).collect()
}
