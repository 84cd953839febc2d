//! execctl read, write, stat, mkdir, rm and mv.

use super::{hash, noise};
use crate::harness::{Sandbox, each_user};

#[test]
fn the_verbs_change_a_tree_and_pass_bytes_through() {
    each_user(|it| {
        let data = noise(1 << 20);
        assert_eq!(it.execctl_with(&data, &["write", "--mode", "750", "a/large"]).ok(), "");
        assert!(it.execctl(&["read", it.tree.path("a/large").to_str().unwrap()]).stdout == data);
        assert_eq!(it.execctl(&["read", "--json", "a/large"]).json()["read"]["hash"], hash(&data));
        let stat = it.execctl(&["stat", "--hash", "a/large"]).ok();
        assert!(
            stat.contains("kind: file\nsize: 1048576\nmode: 0750\n") && stat.contains(&hash(&data)),
            "{stat}"
        );

        it.execctl_with("1\n2\n3\n", &["write", "--if-absent", "f"]).ok();
        it.execctl_with("", &["write", "--if-absent", "f"]).refused("conflict");
        assert_eq!(it.execctl(&["read", "--lines", "2:", "f"]).ok(), "2\n3\n");
        assert_eq!(it.execctl(&["read", "--lines", "2", "f"]).ok(), "2\n");
        assert_eq!(it.execctl(&["read", "--offset", "2", "--length", "1", "f"]).ok(), "2");
        assert_eq!(it.execctl(&["read", "--lines", "3:2", "f"]).code, Some(2));
        it.execctl(&["read", "../home/.gitconfig"]).refused("outside_workspace");

        it.execctl(&["mkdir", "-p", "a/b/c"]).ok();
        it.execctl(&["mv", "f", "a/large"]).refused("exists");
        it.execctl(&["mv", "--overwrite", "f", "a/large"]).ok();
        it.execctl(&["rm", "--if-hash", &hash(&data), "a/large"]).refused("conflict");
        it.execctl(&["rm", "a"]).refused("exists");
        it.execctl(&["rm", "-r", "a"]).ok();
        assert!(it.tree.snapshot().is_empty());
    });
}

#[test]
fn stat_and_errors_escape_control_characters() {
    let it = Sandbox::new(None);
    it.tree.symlink("a\x1b[2J", "b\n\x07");
    let stat = it.execctl(&["stat", "a\x1b[2J"]).ok();
    assert!(stat.contains(r#"path: "a\033[2J""#) && stat.contains(r#"target: "b\n\a""#), "{stat}");
    assert!(it.execctl(&["read", "a\x1b[2J"]).refused("not_found").contains(r#""a\033[2J""#));
}

#[test]
fn stat_keeps_the_sign_of_a_time_just_before_1970() {
    let it = Sandbox::new(None);
    let time = std::time::UNIX_EPOCH - std::time::Duration::from_millis(250);
    std::fs::File::create(it.tree.path("a")).unwrap().set_modified(time).unwrap();
    let stat = it.execctl(&["stat", "a"]).ok();
    assert!(stat.contains("\nmodified: -0.250000000\n"), "{stat}");
}

#[test]
fn a_tree_is_removed_in_a_branch_even_where_an_overlay_cannot_move_it() {
    each_user(|sandbox| {
        ["d/file", "d/e/f/deep", "kept"].iter().for_each(|path| sandbox.tree.write(path, "x"));
        sandbox.tree.mkdir("d/empty");
        sandbox.tree.symlink("d/link", "../kept");
        sandbox.execctl(&["branch", "create", "b"]).ok();

        sandbox.execctl(&["--branch", "b", "rm", "-r", "d"]).ok();
        assert_eq!(sandbox.execctl(&["--branch", "b", "run", "--", "ls", "-A"]).ok(), "kept\n");
        assert!(sandbox.tree.has("d/e/f/deep"));
    });
}
