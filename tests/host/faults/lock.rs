//! The lock on the state directory, when it outlasts its host.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn a_host_waits_for_a_lock_that_a_dead_hosts_child_holds() {
    let mut host = Served::new();
    host.with_workspace().acknowledge();
    host.kill();
    let lock = File::open(host.state().join("lock")).unwrap();
    lock.lock().unwrap();
    let inode = format!(":{} ", lock.metadata().unwrap().ino());
    let is_waiter = |line: &str| line.contains("-> FLOCK") && line.contains(&inode);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("it waits", || fs::read_to_string("/proc/locks").unwrap().lines().any(is_waiter));
            lock.unlock().unwrap();
        });
        host.start();
    });
    host.connect().to("w").remembers();
}
