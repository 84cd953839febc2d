//! execctl read, write, stat, mkdir, rm and mv.

use super::*;

#[test]
fn the_verbs_change_a_tree_and_pass_bytes_through() {
    each_user(|it| {
        let data = noise(1 << 20);
        assert_eq!(it.execctl_with(&data, &["write", "--mode", "750", "a/large"]).ok(), "");
        assert!(it.execctl(&["read", it.tree.path("a/large").to_str().unwrap()]).stdout == data);
        assert_eq!(it.ctl("read --json a/large").json()["read"]["hash"], hash(&data));
        let stat = it.ctl("stat --hash a/large").ok();
        assert_has(&stat, &["kind: file\nsize: 1048576\nmode: 0750\n", &hash(&data)]);

        it.execctl_with("1\n2\n3\n", &["write", "--if-absent", "f"]).ok();
        it.execctl_with("", &["write", "--if-absent", "f"]).refused("conflict");
        assert_eq!(it.ctl("read --lines 2: f").ok(), "2\n3\n");
        assert_eq!(it.ctl("read --lines 2 f").ok(), "2\n");
        assert_eq!(it.ctl("read --offset 2 --length 1 f").ok(), "2");
        assert_eq!(it.ctl("read --lines 3:2 f").code, Some(2));
        it.ctl("read ../home/.gitconfig").refused("outside_workspace");

        it.ctl("mkdir -p a/b/c").ok();
        it.ctl("mv f a/large").refused("exists");
        it.ctl("mv --overwrite f a/large").ok();
        it.execctl(&["rm", "--if-hash", &hash(&data), "a/large"]).refused("conflict");
        it.ctl("rm a").refused("exists");
        it.ctl("rm -r a").ok();
        assert!(it.tree.snapshot().is_empty());
    });
}

#[test]
fn stat_and_errors_escape_control_characters() {
    let it = Sandbox::new(None);
    it.tree.symlink("a\x1b[2J", "b\n\x07");
    let stat = it.execctl(&["stat", "a\x1b[2J"]).ok();
    assert_has(&stat, &[r#"path: "a\033[2J""#, r#"target: "b\n\a""#]);
    assert!(it.execctl(&["read", "a\x1b[2J"]).refused("not_found").contains(r#""a\033[2J""#));
}

#[test]
fn stat_keeps_the_sign_of_a_time_just_before_1970() {
    let it = Sandbox::new(None);
    let time = std::time::UNIX_EPOCH - Duration::from_millis(250);
    File::create(it.tree.path("a")).unwrap().set_modified(time).unwrap();
    let stat = it.ctl("stat a").ok();
    assert_has(&stat, &["\nmodified: -0.250000000\n"]);
}

#[test]
fn a_tree_is_removed_in_a_branch_even_where_an_overlay_cannot_move_it() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["d/file", "d/e/f/deep", "kept"], "x");
        sandbox.tree.mkdir("d/empty");
        sandbox.tree.symlink("d/link", "../kept");
        sandbox.ctl("branch create b").ok();

        sandbox.ctl("--branch b rm -r d").ok();
        assert_eq!(sandbox.ctl("--branch b run -- ls -A").ok(), "kept\n");
        assert!(sandbox.tree.has("d/e/f/deep"));
    });
}
