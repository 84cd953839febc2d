//! Errors. The reader is often a model, which repeats a refused call unless it is shown a way forward, so
//! none can be made without a next move.

use std::fmt::{self, Display};

use crate::{Effect, Error, Retry};

/// The result of anything that can fail with a protocol error.
pub type Result<T> = std::result::Result<T, Error>;

macro_rules! codes {
    ($($(#[$doc:meta])* $code:ident $name:literal $retry:ident,)*) => {
        /// The stable kinds of failure.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Code { $($(#[$doc])* $code,)* }

        impl Code {
            /// The code as it is sent.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$code => $name,)* }
            }

            fn usual_retry(self) -> Retry {
                match self { $(Self::$code => Retry::$retry,)* }
            }
        }
    };
}

codes! {
    /// The request is malformed or contradicts itself.
    InvalidRequest "invalid_request" AfterChange,
    /// A path leads out of the workspace.
    OutsideWorkspace "outside_workspace" Never,
    /// The path, command or workspace does not exist.
    NotFound "not_found" AfterChange,
    /// Something is already there.
    Exists "exists" AfterChange,
    /// The path is not the kind of thing that the action works on.
    WrongType "wrong_type" AfterChange,
    /// A stated limit on size was passed.
    TooLarge "too_large" AfterChange,
    /// The text to change is not there.
    NoMatch "no_match" AfterChange,
    /// The patch's changes are there already.
    AlreadyApplied "already_applied" Never,
    /// The text to change is in more than one place.
    Ambiguous "ambiguous" AfterChange,
    /// Something changed since the caller last saw it.
    Conflict "conflict" AfterChange,
    /// A resource is in use or has run out for now.
    Busy "busy" Later,
    /// The caller may not do this.
    Denied "denied" Never,
    /// The policy does not allow this connection, and a grant would. Only a [`Denial`](crate::Denial) has it.
    NeedsGrant "needs_grant" AfterChange,
    /// This peer or kernel cannot do this.
    Unsupported "unsupported" Never,
    /// The id belongs to a different request.
    IdConflict "id_conflict" AfterChange,
    /// The action ran, and its reply is no longer kept.
    IdExpired "id_expired" Never,
    /// The action was cut off, and may have run.
    OutcomeUnknown "outcome_unknown" Never,
    /// The workspace or command is not in a state to do this.
    WrongPhase "wrong_phase" AfterChange,
    /// The workspace is not the incarnation that the caller knew.
    StaleWorkspace "stale_workspace" Never,
    /// The decision was already taken.
    AlreadySettled "already_settled" Never,
    /// A commit holds changes that could run code outside the cell.
    Sensitive "sensitive" AfterChange,
    /// The workspace was destroyed.
    Destroyed "destroyed" Never,
    /// The peer could not be reached, or the connection closed.
    Disconnected "disconnected" Later,
    /// The operating system refused.
    Io "io" AfterChange,
    /// A fault in execd itself.
    Internal "internal" Never,
}

/// Messages quote what callers sent, so they are cut to keep an error well inside a frame.
const MAX_TEXT: usize = 4096;

fn clip(text: impl Display) -> String {
    let mut text = text.to_string();
    if text.len() > MAX_TEXT {
        text.truncate(text.floor_char_boundary(MAX_TEXT));
        text.push('…');
    }
    text
}

impl Error {
    /// A refusal: nothing was changed. `next` is one sentence naming a move that the caller can make.
    pub fn new(code: Code, message: impl Display, next: impl Display) -> Self {
        Self {
            code: code.as_str().into(),
            message: clip(message),
            effect: Effect::None.into(),
            retry: code.usual_retry().into(),
            next: clip(next),
            ..Self::default()
        }
    }

    /// A refusal of a malformed request.
    pub fn invalid(message: impl Display, next: impl Display) -> Self {
        Self::new(Code::InvalidRequest, message, next)
    }

    /// A fault that is not the caller's.
    pub fn internal(what: impl Display) -> Self {
        let next = "The arguments were not the problem; report this to the operator.";
        Self::new(Code::Internal, format_args!("internal fault: {what}"), next)
    }

    /// The answer to an id that was used for another request.
    pub fn id_conflict() -> Self {
        Self::new(Code::IdConflict, "this id belongs to a different request", "Send it under a new id.")
    }

    /// The answer to an id whose action ran, and whose reply is gone.
    pub fn id_expired() -> Self {
        let next = "Look at the workspace to see what it did; use a new id only to run it again.";
        Self::new(Code::IdExpired, "this action already ran, and its reply is no longer kept", next)
            .with_effect(Effect::Unknown)
    }

    /// The answer to an action that was cut off for the reason given.
    pub fn outcome_unknown(why: impl Display) -> Self {
        let next = "Look at the workspace to see what it did; use a new id only to run it again.";
        Self::new(Code::OutcomeUnknown, format_args!("the action may or may not have run: {why}"), next)
            .with_effect(Effect::Unknown)
    }

    /// Says what the action did before it failed.
    pub fn with_effect(self, effect: Effect) -> Self {
        Self { effect: effect.into(), ..self }
    }

    /// Overrides the code's usual advice on retrying.
    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry: retry.into(), ..self }
    }

    /// Adds a fact for programs to read.
    pub fn with_detail(mut self, key: &str, value: impl Display) -> Self {
        self.details.insert(key.into(), clip(value));
        self
    }

    /// Whether this error has that code.
    pub fn is(&self, code: Code) -> bool {
        self.code == code.as_str()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", self.code, self.message)
    }
}

impl std::error::Error for Error {}
