//! The tests of paths and races again, on a kernel that seems to lack openat2.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::*;

/// Takes openat2 from this test's thread, and from all that it starts.
fn lose_openat2() {
    let (calls, missing) = ([(libc::SYS_openat2, Vec::new())], SeccompAction::Errno(libc::ENOSYS as u32));
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, missing, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

#[tokio::test]
async fn hello_says_when_paths_are_walked() {
    let execd = Daemon::start();
    let says_so = async || execd.call(Hello {}).await.unwrap().notes.concat().contains("descriptor walk");
    assert!(!says_so().await);
    lose_openat2();
    assert!(says_so().await);
}

#[test]
fn the_descriptor_walk_passes_the_same_tests() {
    let tests = [
        "files::paths::",
        "files::actions::",
        "editing::files::",
        "find::list::a_made_up_cursor_reaches_nothing_outside",
        "find::nothing_outside_is_seen",
    ];
    lose_openat2();
    let ran = Command::new(std::env::current_exe().unwrap()).args(tests).output().unwrap();
    let report = String::from_utf8_lossy(&ran.stdout);
    assert!(ran.status.success(), "{report}");
    assert!(tests.iter().all(|test| report.contains(&format!("test {test}"))), "{report}");
}
