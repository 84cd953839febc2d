//! Holding a connection while somebody is asked whether to allow it.

use std::collections::HashMap;
use std::sync::Arc;

use execd_proto::{Denial, RequestGrant};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::{Mutex, oneshot, watch};

use super::Egress;
use crate::context::Question;

/// How many servers one command may ask about. Further ones are denied without a question.
pub(super) const MAX_QUESTIONS: usize = 64;
const ANSWER_MS: u32 = 600_000;

/// Whether the answer was yes.
pub(super) type Answer = Shared<BoxFuture<'static, bool>>;

/// What has been asked for one command. Dropping it closes the request that is still open.
#[derive(Default)]
pub(super) struct Questions {
    command: String,
    asked: HashMap<String, Answer>,
    /// One request is open at a time, to stay within the limit on a workspace's pending grants.
    turn: Arc<Mutex<()>>,
    running: watch::Sender<()>,
}

impl Questions {
    pub fn new(command: &str) -> Self {
        Self { command: command.into(), ..Self::default() }
    }

    /// Each question is put once, however many connections wait for it and however often they try again.
    pub fn ask(&mut self, egress: &Egress, denial: &Denial) -> Option<Answer> {
        let wanted = Some(denial.grant.clone()?);
        if let Some(answer) = self.asked.get(&denial.flags()) {
            return Some(answer.clone());
        }
        if self.asked.len() >= MAX_QUESTIONS {
            return None;
        }
        let why = format!("a command waits to connect to {}", denial.target);
        let request = RequestGrant { wanted, why, detach: false, timeout_ms: ANSWER_MS };
        let (questions, (allowed, answer)) = (egress.host.questions.clone(), oneshot::channel());
        let (command, running) = (self.command.clone(), self.running.subscribe());
        let (workspace, cell, turn) = (egress.workspace, egress.cell, self.turn.clone());
        let question = Question { workspace, cell, request, command, running, allowed };
        let asking = tokio::spawn(async move {
            let _turn = turn.lock().await;
            question.running.has_changed().is_ok()
                && questions.send(question).is_ok()
                && answer.await == Ok(true)
        });
        let answer = asking.map(|yes| yes.unwrap_or(false)).boxed().shared();
        self.asked.insert(denial.flags(), answer.clone());
        Some(answer)
    }
}
