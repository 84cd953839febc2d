//! `--allow-device`. The devices are the tests' own copies of /dev/zero.

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::*;

fn make(sandbox: &Sandbox, name: &str, kind: FileType, owner: Option<u32>) -> String {
    let path = sandbox.outside.mkdir("dev").path(name);
    // The block device's number is one that no driver has.
    let number = if kind.is_char_device() { makedev(1, 5) } else { makedev(60, 0) };
    mknodat(CWD, &path, kind, Mode::RUSR | Mode::WUSR, number).unwrap();
    chown(&path, owner, owner).unwrap();
    path_str(path)
}

#[test]
fn a_device_is_usable_on_request_and_only_with_the_owners_rights() {
    skip_unless!(is_root(), "only root can make devices");
    each_user(|sandbox| {
        let mine = make(sandbox, "mine", FileType::CharacterDevice, sandbox.tree.owner);
        if File::open(&mine).is_err() {
            return skip("the temporary directory allows no devices");
        }
        let roots = make(sandbox, "roots", FileType::CharacterDevice, None);
        let disk = make(sandbox, "disk", FileType::BlockDevice, sandbox.tree.owner);
        let line = format!("echo x > {mine} && head -c3 {mine} && test -d /sys/class");
        sandbox.all_fail(&[], &[&format!("test -e {mine}"), "test -d /sys/class"]);
        assert_eq!(
            sandbox.sh_with(&["--allow-device", &mine, "--allow-device", "/dev/null"], &line).ok(),
            "\0\0\0"
        );
        sandbox.all_fail(
            &["--allow-device", &mine],
            &[&format!("chmod 666 {mine}"), &format!("test -e {roots}")],
        );

        let shown = sandbox.sh_with(&["--allow-device", "../dev/"], "ls ../dev").ok();
        assert_eq!(shown, if sandbox.tree.owner.is_some() { "mine\n" } else { "mine\nroots\n" });
        if sandbox.tree.owner.is_some() {
            sandbox.sh_with(&["--allow-device", &roots], "true").refused("denied");
        }
        sandbox.sh_with(&["--allow-device", &disk], "true").refused("wrong_type");
    });
}

#[test]
fn what_is_no_single_device_is_refused() {
    let sandbox = Sandbox::new(None);
    sandbox.outside.write("file", "");
    for (path, code) in
        [("/dev", "denied"), ("/dev/pts", "denied"), ("../file", "wrong_type"), ("../none", "not_found")]
    {
        sandbox.sh_with(&["--allow-device", path], "true").refused(code);
    }
}
