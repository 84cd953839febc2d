//! What to do about a rebuild that was cut off: a pure function of its journal and of what is there now.

use execd_policy::DirectoryId;

use crate::store::{Fingerprint, Journal, Record, Step};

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
    let replaced = Record { setup: journal.replacement.clone(), ..record.clone() };
    if fingerprint(&replaced).as_ref() == Some(&current) {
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
    use execd_policy::{Backend, HostPath};
    use execd_proto::Rebuild;
    use execd_sandbox::user::User;

    use super::*;
    use crate::store::{Operation, Setup, Who};

    const HERE: Option<DirectoryId> = Some(DirectoryId { inode: 7, born: (1, 0) });
    const ELSEWHERE: Option<DirectoryId> = Some(DirectoryId { inode: 7, born: (2, 0) });

    fn source() -> Record {
        let mut policy =
            execd_policy::resolve("/usr", &Default::default(), &Default::default(), &[]).unwrap();
        policy.root = HostPath::parse("/w").unwrap();
        let owner = User { uid: 1000, gid: 1000, groups: Vec::new() };
        Record { key: 1, ..Record::new("w".into(), owner, true, Setup::new(Backend::Namespaces, policy)) }
    }

    fn journal(step: Step) -> Journal {
        let operation =
            Operation::new(Who::host(), &Default::default(), &Rebuild::default().into(), "w", false);
        let replacement = Setup { build: 2, ..source().setup };
        Journal { step, source: Fingerprint::of(&source()), directory: HERE, replacement, operation }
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
            |it| it.setup.policy.root = HostPath::parse("/other").unwrap(),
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
        record.setup.policy.readable.push(HostPath::parse("/granted").unwrap());
        assert_eq!(decide(Some(&journal(Step::Proved)), &record, HERE), Decision::Continue);
    }

    #[test]
    fn the_first_version_of_the_fingerprint_never_changes() {
        assert_eq!(Fingerprint::in_version(1, &source()).unwrap().hash, "38702d72585deb057e988d21ce793d3e");
    }
}
