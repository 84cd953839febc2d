//! What to do about a rebuild that was cut off: a pure function of its journal and of what is there now.

use serde::{Deserialize, Serialize};

use crate::place::DirectoryId;
use crate::store::{Record, Setup};
use crate::ticket::Ticket;

/// A rebuild under way. "Source" is the workspace as it was, and "replacement" as it is to be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Journal {
    pub step: Step,
    pub source: Fingerprint,
    pub directory: Option<DirectoryId>,
    pub replacement: Setup,
    pub ticket: Ticket,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Step {
    /// The replacement is being tried on scratch state. The source has not been touched.
    Proving,
    /// It worked there. The source may have been stopped.
    Proved,
    /// It did not start in the source's place, and never took an action.
    Failed,
}

/// Which workspace this is, and which build of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    version: u32,
    hash: String,
}

impl Fingerprint {
    const VERSION: u32 = 1;

    pub fn of(record: &Record) -> Self {
        Self::in_version(Self::VERSION, record).expect("the current version is known")
    }

    /// Each released version keeps its arm, so that an upgrade strands no journal. What stop, start, a grant or
    /// a power loss changes is in none of them.
    fn in_version(version: u32, record: &Record) -> Option<Self> {
        let Setup { backend, view, build, home, .. } = &record.setup;
        let fields = match version {
            1 => format!(
                "{:?}",
                (record.key, record.owner.uid, view.root.to_string(), backend.name(), build, home)
            ),
            _ => return None,
        };
        Some(Self { version, hash: blake3::hash(fields.as_bytes()).to_hex()[..32].into() })
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    /// The replacement was recorded. Only clearing up is left.
    Accept,
    /// The replacement was proved. Put it in the source's place.
    Continue,
    /// The replacement provably never took. Go on with the source.
    Restart,
    /// Only a person can say.
    Refuse(&'static str),
}

/// `journal` is `None` if it cannot be read, and `directory` is what has the workspace's path now.
pub(super) fn decide(journal: Option<&Journal>, record: &Record, directory: Option<DirectoryId>) -> Decision {
    let Some(journal) = journal else { return Decision::Refuse("its journal cannot be read") };
    let fingerprint = |record: &Record| Fingerprint::in_version(journal.source.version, record);
    let Some(current) = fingerprint(record) else {
        return Decision::Refuse("its journal is from a newer execd");
    };
    if Some(&current)
        == fingerprint(&Record { setup: journal.replacement.clone(), ..record.clone() }).as_ref()
    {
        Decision::Accept
    } else if current != journal.source {
        Decision::Refuse("the workspace is neither what it began with nor what it asked for")
    } else if journal.step != Step::Proved {
        Decision::Restart
    } else if directory != journal.directory {
        Decision::Refuse("the directory is not the one that the replacement was tried on")
    } else {
        Decision::Continue
    }
}

#[cfg(test)]
mod tests {
    use execd_proto::Rebuild;

    use super::*;
    use crate::access::Who;
    use crate::cell::Backend;
    use crate::place::Place;
    use crate::user::User;

    const HERE: Option<DirectoryId> = Some(DirectoryId { inode: 7, born: (1, 0) });
    const ELSEWHERE: Option<DirectoryId> = Some(DirectoryId { inode: 7, born: (2, 0) });

    fn source() -> Record {
        let mut view = crate::policy::resolve("/usr", &Default::default(), &Default::default(), &[]).unwrap();
        view.root = Place::parse("/w").unwrap();
        let owner = User { uid: 1000, gid: 1000, groups: Vec::new() };
        Record { key: 1, ..Record::new("w".into(), owner, true, Setup::new(Backend::Namespaces, view)) }
    }

    fn journal(step: Step) -> Journal {
        let ticket = Ticket::new(Who::host(), &Default::default(), &Rebuild::default().into(), "w", false);
        let replacement = Setup { build: 2, ..source().setup };
        Journal { step, source: Fingerprint::of(&source()), directory: HERE, replacement, ticket }
    }

    fn refused(decision: Decision, why: &str) -> bool {
        matches!(decision, Decision::Refuse(reason) if reason.contains(why))
    }

    #[test]
    fn an_unreadable_journal_is_refused() {
        assert!(refused(decide(None, &source(), HERE), "cannot be read"));
    }

    #[test]
    fn a_newer_fingerprint_is_refused() {
        let mut journal = journal(Step::Proved);
        journal.source.version += 1;
        assert!(refused(decide(Some(&journal), &source(), HERE), "newer"));
    }

    #[test]
    fn a_recorded_replacement_is_accepted_whatever_became_of_the_directory() {
        let journal = journal(Step::Proved);
        let record = Record { setup: journal.replacement.clone(), ..source() };
        assert_eq!(decide(Some(&journal), &record, None), Decision::Accept);
    }

    #[test]
    fn a_change_of_any_identity_field_is_refused() {
        let changes: [fn(&mut Record); 6] = [
            |it| it.key += 1,
            |it| it.owner.uid += 1,
            |it| it.setup.view.root = Place::parse("/other").unwrap(),
            |it| it.setup.backend = Backend::Landlock,
            |it| it.setup.build = 9,
            |it| it.setup.home = 9,
        ];
        for (change, step) in changes.into_iter().zip([Step::Proved, Step::Proving].into_iter().cycle()) {
            let mut record = source();
            change(&mut record);
            assert!(refused(decide(Some(&journal(step)), &record, HERE), "neither"));
        }
    }

    #[test]
    fn a_replacement_that_never_took_gives_way_to_the_source() {
        for step in [Step::Proving, Step::Failed] {
            assert_eq!(decide(Some(&journal(step)), &source(), ELSEWHERE), Decision::Restart);
        }
    }

    #[test]
    fn a_proof_does_not_carry_over_to_another_directory() {
        for directory in [ELSEWHERE, None] {
            assert!(refused(decide(Some(&journal(Step::Proved)), &source(), directory), "directory"));
        }
    }

    #[test]
    fn a_proved_replacement_goes_on_after_start_grant_and_power_loss() {
        let mut record = Record { running: true, incarnation: "new".into(), ..source() };
        record.setup.revision += 1;
        record.setup.view.readable.push(Place::parse("/granted").unwrap());
        assert_eq!(decide(Some(&journal(Step::Proved)), &record, HERE), Decision::Continue);
    }

    #[test]
    fn the_first_version_of_the_fingerprint_never_changes() {
        assert_eq!(Fingerprint::in_version(1, &source()).unwrap().hash, "38702d72585deb057e988d21ce793d3e");
    }
}
