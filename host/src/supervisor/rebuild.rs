//! Replacing a workspace's cell, step by step under a journal of its own.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use execd_proto::{Call, Code, Effect, Error, Keep, Rebuild, Repair, RepairResult, Reply, Result};

use super::Supervisor;
use super::recovery::{Decision, Fingerprint, Journal, Step, decide};
use crate::place::DirectoryId;
use crate::store::{Record, Setup};
use crate::ticket::Ticket;
use crate::{crash, remove};

impl Supervisor {
    pub async fn rebuild(&mut self, setup: Setup, fresh_home: bool, ticket: Ticket) -> Result<Reply> {
        self.recover_rebuild().await?;
        // Recovery may just have finished this very request.
        if let Some(recorded) = ticket.replay(&self.host.store).await? {
            return Ok(recorded);
        }
        let mut replacement = self.record.setup.changed_to(setup)?;
        replacement.build += 1;
        replacement.home += u64::from(fresh_home);
        if ticket.dry_run {
            self.prove(&replacement, true).await?;
            let would_be = super::describe(&Record { setup: replacement, ..self.record.clone() });
            return Ok(ticket
                .reply(Rebuild::wrap(execd_proto::Workspace { phase: self.describe().phase, ..would_be })));
        }

        let (source, directory) = (Fingerprint::of(&self.record), self.directory().await);
        let mut journal = Journal { step: Step::Proving, source, directory, replacement, ticket };
        self.host.store.write(|change| journal.ticket.intend(change)).await?;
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
        self.prove(&journal.replacement, false).await?;
        crash::point("rebuild:tried");
        journal.step = Step::Proved;
        // Proving took time, so the source is identified again, by the test that recovery would apply.
        match decide(Some(journal), &self.record, self.directory().await) {
            Decision::Continue => self.write_journal(journal),
            _ => Err(Error::new(
                Code::Conflict,
                "the workspace changed during the rebuild",
                "Rebuild it again.",
            )),
        }
    }

    /// Puts a proved replacement in the source's place, or else goes back to the source.
    async fn replace(&mut self, mut journal: Journal) -> Result<Reply> {
        let ran = self.relay.is_some();
        self.wind_down(Duration::ZERO).await;
        self.rest_branches().await;
        crash::point("rebuild:stopped");
        let source = std::mem::replace(&mut self.record.setup, journal.replacement.clone());
        self.mid_rebuild = false;
        let launched = if self.record.running { self.launch().await } else { Ok(()) };
        crash::point("rebuild:launched");
        let recorded = self.record_launch(launched, &journal.ticket, Rebuild::wrap).await;
        crash::point("rebuild:recorded");
        if recorded.is_err() {
            self.end_cell().await;
            self.record.setup = source;
            journal.step = Step::Failed;
            let _ = self.write_journal(&journal);
            crash::point("rebuild:failed");
        }
        // One may have started again meanwhile, with the policy that lost.
        self.rest_branches().await;
        self.clear_rebuild().await;
        self.schedule_restart();
        // The source's commands were killed for nothing.
        recorded.map_err(|error| if ran { error.with_effect(Effect::Unknown) } else { error })
    }

    /// Finishes or undoes a rebuild that was cut off. It is decided afresh each time, so putting right what
    /// caused a refusal lifts it.
    pub(super) async fn recover_rebuild(&mut self) -> Result<()> {
        if !self.mid_rebuild {
            return Ok(());
        }
        let journal = self.read_journal();
        match (decide(journal.as_ref(), &self.record, self.directory().await), journal) {
            (Decision::Refuse(why), _) => {
                let next =
                    format_args!("Have its owner run `execctl workspace repair {}`.", self.record.name);
                return Err(Error::new(
                    Code::WrongPhase,
                    format_args!("a rebuild was cut off, and {why}"),
                    next,
                ));
            }
            // A replacement that fails now leaves the source in place.
            (Decision::Continue, Some(journal)) => drop(self.replace(journal).await),
            _ => self.clear_rebuild().await,
        }
        Ok(())
    }

    pub async fn repair(&mut self, keep: Keep, ticket: Ticket) -> Result<Reply> {
        let mut result = RepairResult::default();
        if let Err(refusal) = self.recover_rebuild().await {
            let journal = self.read_journal();
            result.evidence = self.evidence(refusal.message, journal.as_ref()).await;
            let usable =
                journal.filter(|journal| journal.replacement.view.root == self.record.setup.view.root);
            match (keep, usable) {
                (Keep::Unspecified, None) => result.choices = vec![Keep::Current.into()],
                (Keep::Unspecified, Some(_)) => {
                    result.choices = vec![Keep::Current.into(), Keep::Replacement.into()]
                }
                (Keep::Current, _) => self.clear_rebuild().await,
                (Keep::Replacement, Some(journal)) => {
                    self.prove(&journal.replacement, false).await?;
                    self.replace(journal).await?;
                }
                (Keep::Replacement, None) => {
                    let next = "Repair it with `--keep current`, then rebuild it again.";
                    return Err(Error::new(
                        Code::NotFound,
                        "the journal names no replacement for this workspace",
                        next,
                    ));
                }
            }
        }
        if !self.mid_rebuild && self.record.running && self.launch().await.is_err() {
            self.schedule_restart();
        }
        let reply = ticket.reply(Repair::wrap(RepairResult { workspace: Some(self.describe()), ..result }));
        if !ticket.dry_run {
            let _ = self
                .host
                .store
                .write_to_relieve(|change| ticket.settle(change, Some(&self.record), &reply))
                .await;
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
            vec![refusal, format!("the current configuration is {}", build(&self.record.setup))];
        if let Some(journal) = journal {
            evidence.push(format!(
                "the replacement is {}; its last step was {:?}",
                build(&journal.replacement),
                journal.step
            ));
            evidence.push(format!(
                "the directory was {}, and is {}",
                directory(journal.directory),
                directory(self.directory().await)
            ));
        }
        evidence
    }

    pub(super) fn rebuild_journal(&self) -> PathBuf {
        self.host.state.folder(self.record.key).join("rebuild.json")
    }

    fn read_journal(&self) -> Option<Journal> {
        serde_json::from_slice(&fs::read(self.rebuild_journal()).ok()?).ok()
    }

    fn write_journal(&self, journal: &Journal) -> Result<()> {
        let (path, draft) = (self.rebuild_journal(), self.rebuild_journal().with_extension("new"));
        let write = || {
            fs::create_dir_all(self.host.state.folder(self.record.key))?;
            fs::write(&draft, serde_json::to_vec(journal)?)?;
            fs::rename(&draft, path)
        };
        write().map_err(|error| {
            let next = "Free space on the host's disk, for instance with `execctl gc`, then rebuild again.";
            Error::new(Code::Io, format_args!("cannot record the rebuild: {error}"), next)
        })
    }

    /// Deletes whichever home lost, and last of all the journal.
    async fn clear_rebuild(&mut self) {
        let kept = &self.record.setup;
        for home in [kept.home.wrapping_sub(1), kept.home.wrapping_add(1)] {
            remove::discard(self.home(&Setup { home, ..kept.clone() })).await;
        }
        remove::discard(self.scratch()).await;
        if let Some(journal) = self.read_journal() {
            let _ = self.host.store.write(|change| journal.ticket.release(change)).await;
        }
        crash::point("rebuild:cleared");
        let _ = fs::remove_file(self.rebuild_journal());
        self.mid_rebuild = false;
    }
}
