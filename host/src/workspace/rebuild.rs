//! Replacing a workspace's cell, step by step under a journal of its own.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use execd_policy::DirectoryId;
use execd_proto::{Call, Code, Effect, Error, Keep, Rebuild, Repair, RepairResult, Reply, Result, Workspace};

use super::WorkspaceSupervisor;
use super::recovery::{Decision, decide};
use crate::runner::Supervisor;
use crate::store::{self, Change, Fingerprint, Journal, Operation, Record, Setup, Step};
use crate::{crash, runner};

impl WorkspaceSupervisor {
    pub async fn rebuild(&mut self, setup: Setup, fresh_home: bool, operation: Operation) -> Result<Reply> {
        self.recover_rebuild().await?;
        // Recovery may just have finished this very request.
        if let Some(recorded) = operation.replay(self.store()).await? {
            return Ok(recorded);
        }
        let mut replacement = self.record().setup.changed_to(setup)?;
        replacement.build += 1;
        replacement.home += u64::from(fresh_home);
        if operation.dry_run {
            self.runner.prove(&replacement, true).await?;
            let would_be = runner::describe(&Record { setup: replacement, ..self.record().clone() });
            let phase = self.runner.describe().phase;
            return Ok(operation.reply(Rebuild::wrap(Workspace { phase, ..would_be })));
        }

        let (source, directory) = (Fingerprint::of(self.record()), self.runner.directory().await);
        let mut journal = Journal { step: Step::Proving, source, directory, replacement, operation };
        self.store().write(|change| journal.operation.intend(change)).await?;
        self.write_journal(&journal)?;
        crash::point("rebuild:planned");
        if let Err(error) = self.prove_replacement(&mut journal).await {
            self.clear_rebuild().await;
            return Err(error);
        }
        crash::point("rebuild:proved");
        self.replace(journal).await
    }

    async fn prove_replacement(&mut self, journal: &mut Journal) -> Result<()> {
        self.runner.prove(&journal.replacement, false).await?;
        crash::point("rebuild:tried");
        journal.step = Step::Proved;
        // Proving took time, so the source is identified again, by the test that recovery would apply.
        if decide(Some(journal), self.record(), self.runner.directory().await) != Decision::Continue {
            let message = "the workspace changed during the rebuild";
            return Err(Error::new(Code::Conflict, message, "Rebuild it again."));
        }
        self.write_journal(journal)
    }

    /// Puts a proved replacement in the source's place, or else goes back to the source.
    async fn replace(&mut self, mut journal: Journal) -> Result<Reply> {
        let ran = self.runner.is_up();
        self.runner.stop_for(execd_proto::StoppedBy::Rebuild, Duration::ZERO).await;
        self.stop_branch_cells(execd_proto::StoppedBy::Rebuild).await;
        crash::point("rebuild:stopped");
        let source = std::mem::replace(&mut self.runner.record.setup, journal.replacement.clone());
        self.runner.set_needs_repair(false);
        let launched = if self.record().running { self.launch().await } else { Ok(()) };
        crash::point("rebuild:launched");
        let recorded = self.record_launch(launched, &journal.operation, Rebuild::wrap).await;
        crash::point("rebuild:recorded");
        if recorded.is_err() {
            self.runner.end_cell().await;
            self.runner.record.setup = source;
            journal.step = Step::Failed;
            let _ = self.write_journal(&journal);
            crash::point("rebuild:failed");
        }
        // A branch's cell may have started meanwhile, from the setup that is not kept.
        self.end_branch_cells().await;
        self.clear_rebuild().await;
        self.runner.schedule_restart();
        // The rebuild failed, but it has killed the source's commands.
        recorded.map_err(|error| if ran { error.with_effect(Effect::Unknown) } else { error })
    }

    /// Finishes or undoes a rebuild that was cut off. It is decided afresh each time, so putting right what
    /// caused a refusal lifts it.
    pub async fn recover_rebuild(&mut self) -> Result<()> {
        if !self.runner.needs_repair() {
            return Ok(());
        }
        let journal = self.read_journal();
        match (decide(journal.as_ref(), self.record(), self.runner.directory().await), journal) {
            (Decision::Refuse(why), _) => {
                let next =
                    format_args!("Have its owner run `execctl workspace repair {}`.", self.record().name);
                let message = format_args!("a rebuild was cut off, and {why}");
                return Err(Error::new(Code::WrongPhase, message, next));
            }
            // A replacement that fails now leaves the source in place.
            (Decision::Continue, Some(journal)) => drop(self.replace(journal).await),
            _ => self.clear_rebuild().await,
        }
        Ok(())
    }

    pub async fn repair(&mut self, keep: Keep, operation: Operation) -> Result<Reply> {
        let mut result = RepairResult::default();
        if let Err(refusal) = self.recover_rebuild().await {
            let journal = self.read_journal();
            result.evidence = self.evidence(refusal.message, journal.as_ref()).await;
            let usable =
                journal.filter(|journal| journal.replacement.policy.root == self.record().setup.policy.root);
            match (keep, usable) {
                (Keep::Unspecified, None) => result.choices = vec![Keep::Current.into()],
                (Keep::Unspecified, Some(_)) => {
                    result.choices = vec![Keep::Current.into(), Keep::Replacement.into()]
                }
                (Keep::Current, _) => self.clear_rebuild().await,
                (Keep::Replacement, Some(journal)) => {
                    self.runner.prove(&journal.replacement, false).await?;
                    self.replace(journal).await?;
                }
                (Keep::Replacement, None) => {
                    let message = "the journal names no replacement for this workspace";
                    let next = "Repair it with `--keep current`, then rebuild it again.";
                    return Err(Error::new(Code::NotFound, message, next));
                }
            }
        }
        if !self.runner.needs_repair() && self.record().running && self.launch().await.is_err() {
            self.runner.schedule_restart();
        }
        let reply =
            operation.reply(Repair::wrap(RepairResult { workspace: Some(self.runner.describe()), ..result }));
        if !operation.dry_run {
            let record = |change: &Change| operation.settle(change, Some(self.record()), &reply);
            let _ = self.store().write_to_relieve(record).await;
        }
        Ok(reply)
    }

    async fn evidence(&self, refusal: String, journal: Option<&Journal>) -> Vec<String> {
        let build = |setup: &Setup| {
            format!("build {}, with policy revision {} and home {}", setup.build, setup.revision, setup.home)
        };
        let directory =
            |id: Option<DirectoryId>| id.map_or("missing".into(), |id| format!("inode {}", id.inode));
        let mut evidence =
            vec![refusal, format!("the current configuration is {}", build(&self.record().setup))];
        if let Some(Journal { replacement, step, directory: before, .. }) = journal {
            evidence.push(format!("the replacement is {}; its last step was {step:?}", build(replacement)));
            let (before, now) = (directory(*before), directory(self.runner.directory().await));
            evidence.push(format!("the directory was {before}, and is {now}"));
        }
        evidence
    }

    fn rebuild_journal(&self) -> PathBuf {
        self.runner.host.state.folder(self.key()).join("rebuild.json")
    }

    /// Notes whether a rebuild was cut off.
    pub fn find_rebuild(&mut self) {
        self.runner.set_needs_repair(self.rebuild_journal().symlink_metadata().is_ok());
    }

    fn read_journal(&self) -> Option<Journal> {
        Journal::read(&self.rebuild_journal())
    }

    fn write_journal(&self, journal: &Journal) -> Result<()> {
        journal.write(&self.rebuild_journal()).map_err(|error| {
            let next = "Free space on the host's disk, for instance with `execctl gc`, then rebuild again.";
            Error::new(Code::Io, format_args!("cannot record the rebuild: {error}"), next)
        })
    }

    /// Deletes the home that is not kept, and last of all the journal.
    async fn clear_rebuild(&mut self) {
        let kept = &self.record().setup;
        for home in [kept.home.wrapping_sub(1), kept.home.wrapping_add(1)] {
            store::discard(self.runner.home(&Setup { home, ..kept.clone() })).await;
        }
        store::discard(self.runner.scratch()).await;
        if let Some(journal) = self.read_journal() {
            let _ = self.store().write(|change| journal.operation.release(change)).await;
        }
        crash::point("rebuild:cleared");
        let _ = fs::remove_file(self.rebuild_journal());
        self.runner.set_needs_repair(false);
    }
}
