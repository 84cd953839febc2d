//! Asking for more, and getting it without a restart.

mod answers;
mod home;
mod lasting;
mod mounts;
mod network;
mod requests;
mod temporary;
mod verbs;

use crate::harness::*;

fn hosts(rule: &str) -> Policy {
    Policy { allow_net: vec![rule.into()], ..Policy::default() }
}

fn waiting(wanted: Policy) -> RequestGrant {
    RequestGrant { detach: false, ..asking(wanted) }
}

fn allow_part(request: &str, part: Policy) -> AllowGrant {
    AllowGrant { part: Some(part), ..allow(request) }
}

/// A directory beside the workspace, whose `file` holds the directory's name.
fn beside(host: &Served, name: &str) -> Tree {
    let tree = host.outside.mkdir(name);
    tree.write("file", name);
    tree
}

fn agent(host: &Served) -> Wire {
    let wire = host.connect();
    wire.call(Narrow { name: "w".into() }).unwrap();
    wire.to("w")
}

impl Wire {
    /// Makes a request that must be left pending.
    #[track_caller]
    fn ask(&self, id: &str, wanted: Policy) -> Grant {
        let grant = self.call_as(id, asking(wanted)).unwrap().result;
        assert_eq!(grant.state(), GrantState::Pending);
        grant
    }

    #[track_caller]
    fn grant(&self, id: &str, wanted: Policy) {
        self.ask(id, wanted);
        self.call(allow(id)).unwrap();
    }

    #[track_caller]
    fn state_of(&self, id: &str) -> GrantState {
        self.call(ShowGrant { request: id.into(), wait: false }).unwrap().state()
    }

    #[track_caller]
    fn await_request(&self, id: &str) {
        eventually("it is asked for", || self.call(ShowGrant { request: id.into(), wait: false }).is_ok());
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> bool {
        self.call(sh(line)).unwrap().ending.unwrap().how == Some(How::ExitCode(0))
    }

    /// Starts a command that does `first`, and then waits to be told to do `then`.
    #[track_caller]
    fn start_held(&self, first: &str, then: &str) {
        let line =
            format!("{first}; : > up; until [ -e go ]; do sleep 0.01; done; ({then}) > said; : > ended");
        self.call(Exec { detach: true, ..argv(&["bash", "-c", &line]) }).unwrap();
        self.sh("until [ -e up ]; do sleep 0.01; done");
    }

    /// Lets that command go on, and gives its stdout.
    #[track_caller]
    fn finish_held(&self) -> String {
        self.sh("touch go; until [ -e ended ]; do sleep 0.01; done; cat said")
    }
}
