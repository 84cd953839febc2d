//! The tests of paths and races again, on a kernel that seems to lack openat2.

use super::*;

fn lose_openat2() {
    fail_system_call(libc::SYS_openat2, Vec::new(), libc::ENOSYS);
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
    let report = Command::new(std::env::current_exe().unwrap()).args(tests).run().ok();
    assert!(tests.iter().all(|test| report.contains(&format!("test {test}"))), "{report}");
}
