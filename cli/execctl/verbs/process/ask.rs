//! Putting a command's requests for access to the person at the terminal: those that the host makes for a connection
//! under `--ask`, and those of an agent.

use std::cell::RefCell;
use std::fs::File;

use execd_client::caller::variable;
use execd_proto::text::{shell_word, show_line};
use execd_proto::{AllowGrant, Grant, GrantState, GrantTerm, ListGrants, Policy, Result, ShowGrant, Wait};
use rustix::stdio::{stderr, stdin};
use rustix::termios;

use super::question::Question;
use super::stdio;
use crate::report;
use crate::session::Session;

/// How many characters of an asker's reason are shown.
const SHOWN_REASON: usize = 400;

pub struct Asker<'a> {
    session: &'a Session,
    keyboard: File,
    agent: Option<AskingAgent>,
    /// What to say once the command has left the screen.
    notes: RefCell<Vec<String>>,
}

/// An agent that runs as the session's command.
pub struct AskingAgent {
    pub name: String,
    /// How the ids of its own requests start.
    pub requests: String,
    /// It says when each of its commands begins and ends.
    pub marks_commands: bool,
}

impl<'a> Asker<'a> {
    /// Gives nothing if nobody is at a terminal.
    pub async fn find(session: &'a Session, agent: Option<AskingAgent>) -> Result<Option<Self>> {
        let keyboard = match termios::isatty(stdin()) {
            true => stdin().try_clone_to_owned().map(File::from),
            false => File::open("/dev/tty"),
        };
        let is_watched = |keyboard: &File| termios::isatty(stderr()) && !stdio::is_behind(keyboard);
        let Some(keyboard) = keyboard.ok().filter(is_watched) else { return Ok(None) };
        // Fails now for a caller in the agent role, who could not answer a request later.
        session.client.call(ListGrants { name: session.name.clone(), ..ListGrants::default() }).await?;
        Ok(Some(Self { session, keyboard, agent, notes: RefCell::default() }))
    }

    /// Puts each of the command's requests to the person. Ends only with the command or the connection.
    pub async fn serve(&self) -> Result<()> {
        let Session { client, name, id, .. } = self.session;
        let mut requests = client.follow_grants(name);
        loop {
            let grant = requests.next().await?;
            let is_agents = self.agent.as_ref().is_some_and(|it| grant.request.starts_with(&it.requests));
            if !(grant.command == *id || is_agents) || grant.state() != GrantState::Pending {
                continue;
            }
            let question = Question::begin(&self.keyboard).await;
            let answer = tokio::select! {
                answer = self.choose(&question, &grant) => answer,
                _ = client.call(ShowGrant { request: grant.request.clone(), wait: true }) => {
                    question.withdraw("\nexecctl: that no longer waits for an answer\n");
                    continue;
                }
                Ok(_) = client.wait(Wait { command: id.clone(), ..Wait::default() }) => {
                    question.withdraw("\n");
                    return Ok(());
                }
            };
            self.send(&question, &grant, answer).await;
        }
    }

    /// What the person allows, or `None` for a no.
    async fn choose(&self, question: &Question<'_>, grant: &Grant) -> Option<AllowGrant> {
        let (wanted, request) = (grant.resolved.clone().unwrap_or_default(), shell_word(&grant.request));
        let elsewhere = format!("`{} grant allow {request}", self.session.invocation);
        let (who, what) = (self.agent.as_ref().map_or("this workspace", |it| &it.name), in_words(&wanted));
        // The asker's words come first and in quotes, so that they cannot pass for a part of the request.
        let why = show_line(&format!("{:?}", String::from_iter(grant.why.chars().take(SHOWN_REASON))));
        let reason = match &*grant.command {
            "" => format!("execctl: {who} asks for more, and says {why}\n\n"),
            _ => String::new(),
        };
        let terms: String =
            self.terms().iter().map(|(key, _, words)| format!("  {key}: {words}\n")).collect();
        let text = format!("{reason}{terms}\nexecctl: let {who} {what}? [y/N] ");
        let obstacle = match wanted.secrets.iter().find(|name| variable(name).is_none()) {
            Some(name) => Some(format!(
                "{reason}It wants to {what}, but {name} is not set here.\n\
                In another terminal, export it and run {elsewhere} --secret {name}@HOST`."
            )),
            None if !question.has_room_for(&text) => Some(format!(
                "execctl: a request is too long for this screen. In another terminal, see it with `execctl grant list`, \
                and say yes with {elsewhere}`."
            )),
            None => None,
        };
        if let Some(obstacle) = obstacle {
            question.ask(&format!("{obstacle}\nEnter says no. ")).await;
            return None;
        }
        let typed = question.ask(&text).await.to_lowercase();
        let (_, term, _) =
            self.terms().into_iter().find(|(key, ..)| *key == typed || (*key, &*typed) == ("y", "yes"))?;
        let mut secrets = Vec::new();
        for name in &wanted.secrets {
            let typed =
                question.ask(&format!("Where may {name} be sent? HOST[:PORT][/PREFIX], one or more: ")).await;
            if typed.is_empty() {
                return None;
            }
            secrets.extend(typed.split_whitespace().map(|to| format!("{name}@{to}")));
        }
        let (name, request) = (self.session.name.clone(), grant.request.clone());
        Some(AllowGrant { name, request, term: term.into(), secrets, ..AllowGrant::default() })
    }

    /// Sends an answer. A yes that is refused, as for a mistyped destination, is asked for again.
    async fn send(&self, question: &Question<'_>, grant: &Grant, mut answer: Option<AllowGrant>) {
        let Session { client, name, invocation, .. } = self.session;
        while let Some(allow) = answer {
            let lasts = allow.term() == GrantTerm::Unspecified;
            let error = match client.call(allow).await {
                Ok(allowed) if lasts => {
                    let what = allowed.granted.unwrap_or_default().grant_flags();
                    let request = shell_word(&grant.request);
                    return self.note(format!(
                        "execctl: allowed {what} until `{invocation} grant revoke {request}`"
                    ));
                }
                Ok(_) => return,
                Err(error) => error,
            };
            let now = client.call(ShowGrant { request: grant.request.clone(), wait: false }).await;
            if !now.is_ok_and(|it| it.state() == GrantState::Pending) {
                return self.note(error.to_string());
            }
            report::refusal(&error);
            answer = self.choose(question, grant).await;
        }
        if let Err(error) = client.answer_grant(name, &grant.request, false).await {
            self.note(error.to_string());
        }
    }

    fn note(&self, text: String) {
        if stdio::has_screen() { self.notes.borrow_mut().push(text) } else { report::note(text) }
    }

    /// Each way to say yes: its key, how long it lasts, and that in words.
    fn terms(&self) -> Vec<(&'static str, GrantTerm, String)> {
        let mut terms = vec![("y", GrantTerm::Unspecified, "yes, until you revoke it".into())];
        if let Some(AskingAgent { name, .. }) = &self.agent {
            terms.push(("a", GrantTerm::Agent, format!("yes, while {name} runs")));
        }
        if self.agent.as_ref().is_none_or(|it| it.marks_commands) {
            terms.push(("c", GrantTerm::Command, "yes, for one command".into()));
        }
        terms
    }
}

impl Drop for Asker<'_> {
    fn drop(&mut self) {
        self.notes.take().into_iter().for_each(report::note);
    }
}

fn in_words(wanted: &Policy) -> String {
    let ports: Vec<_> = wanted.allow_port.iter().map(u32::to_string).collect();
    let lists = [
        ("read", &wanted.allow_read),
        ("write", &wanted.allow_write),
        ("reach", &wanted.allow_net),
        ("reach this machine's port", &ports),
        ("use the socket", &wanted.allow_socket),
        ("use the secret", &wanted.secrets),
    ];
    let part = |(verb, list): (_, &Vec<String>)| {
        let words: Vec<_> = list.iter().map(|it| shell_word(it)).collect();
        (!list.is_empty()).then(|| format!("{verb} {}", words.join(" ")))
    };
    Vec::from_iter(lists.into_iter().filter_map(part)).join(", and ")
}
