//! When the machine fails a workspace: a clear error, nothing lost, and other workspaces go on.

mod branches;
mod descriptors;
mod directory;
mod impostor;
mod stopped;

use super::*;

/// Adds a line to `runs`.
fn append() -> Exec {
    sh("echo run >> runs")
}

fn abort(branch: &str) -> Abort {
    Abort { name: branch.into(), list_changes: true }
}

impl Wire {
    #[track_caller]
    fn call_in<C: Call>(&self, branch: &str, action: C) -> Result<C::Result> {
        let request = Request { branch: branch.into(), ..self.request(&fresh_id(), action) };
        self.send_request(&request);
        self.answer::<C>(&request.id).map(|answer| answer.result)
    }

    /// Makes a branch that holds a file of its name.
    #[track_caller]
    fn branch(&self, name: &str) {
        self.call(CreateBranch { name: name.into(), ..CreateBranch::default() }).unwrap();
        self.call_in(name, write(name, "held")).unwrap();
    }

    /// Does something before the fault, for `remembers`.
    #[track_caller]
    fn acknowledge(self) -> Self {
        self.call_as("before", write("before", "kept")).unwrap();
        self
    }

    #[track_caller]
    fn remembers(&self) {
        assert!(self.call_as("before", write("before", "kept")).unwrap().replayed);
    }

    #[track_caller]
    fn goes_on(&self) {
        assert_eq!(self.sh("echo well | tee file"), "well\n");
    }

    /// Requires that an id is still free, and is then taken.
    #[track_caller]
    fn runs_once<C: Call + Clone>(&self, id: &str, action: C) {
        assert!(!self.call_as(id, action.clone()).unwrap().replayed);
        assert!(self.call_as(id, action).unwrap().replayed);
    }
}
