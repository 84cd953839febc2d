//! What a command that floods its output costs other actions.

use execd_proto::{Exec, Kill, Ps};

use crate::harness::{argv, read};
use crate::measure::{Times, row, time};
use crate::setup::{Caller, Execd, SMALL};

pub fn run() {
    let (mut execd, socket) = Execd::start();
    let mut caller = Caller::new(socket);
    execd.tree.write("small", SMALL);
    for (what, tty) in [("read 4 KiB beside a flood", false), ("read 4 KiB beside a flooded terminal", true)]
    {
        caller.call(Exec { tty, detach: true, ..argv(&["yes"]) });
        row(what, Times::of((0..20_000).map(|_| time(|| caller.call(read("small")))).collect()));
        let command = caller.call(Ps::default()).commands.pop().unwrap().command;
        caller.call(Kill { command, grace_ms: None });
    }
    drop(caller);
    execd.process.wait().unwrap();
}
