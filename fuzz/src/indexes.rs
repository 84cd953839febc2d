//! The input as git's index, less the checksum.

use execd::fuzzing::{Index, Parts, fingerprint, replace_ids, restat, with_checksum};

use crate::git::Git;

pub fn check(input: &[u8]) {
    let bytes = with_checksum(input.into(), 20);
    let Some(print) = fingerprint(&bytes) else { return assert!(Index::parse(&bytes).is_none()) };
    let Some(index) = Index::parse(&bytes) else { return };
    let staged = |bytes: &[u8]| Index::parse(bytes).map(|it| it.entries);
    let changed = Vec::from_iter(index.entries.first().map(|it| &it.path[..]));
    let written = index.write(&index.entries, &changed);
    assert!(index.is_partial || staged(&written).unwrap() == index.entries);
    // With other ids than SHA-1's, the checksum here is part junk, and git would refuse the file.
    if index.entries.first().is_none_or(|it| it.id.len() != 20) {
        return;
    }

    // Stat data is no part of what is staged.
    let mut owned = bytes.clone();
    replace_ids(&mut owned, [[0, 0], [7, 7]]);
    for refreshed in [restat(&bytes, 0, |_| None).unwrap(), owned] {
        assert!(fingerprint(&refreshed) == Some(print) && staged(&refreshed).unwrap() == index.entries);
    }
    if let Some(parts) = Parts::of(&bytes, |_| {}) {
        assert_eq!(parts.with(parts.extensions.iter().map(|(name, body)| (&name[..], &body[..]))), bytes);
    }

    let is_usual = !index.is_partial && index.entries.iter().all(|it| !it.path.is_empty());
    let Some(git) = Git::judging(input).filter(|_| is_usual) else { return };
    let list = |bytes| {
        git.write(".git/index", bytes);
        git.run(&["ls-files", "--stage", "-z"], b"")
    };
    let Some(listed) = list(&bytes) else { return };
    let ours = index.entries.iter().flat_map(|it| {
        let id = String::from_iter(it.id.iter().map(|byte| format!("{byte:02x}")));
        [format!("{:06o} {id} {}\t", it.mode, it.stage()).as_bytes(), &it.path, b"\0"].concat()
    });
    assert_eq!(Vec::from_iter(ours), listed);
    assert_eq!(list(&written), Some(listed));
}
