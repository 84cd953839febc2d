//! Running commands.
//!
//! `exec` and `git` build a `Launch`, which [`Commands`] registers and passes to the `Spawner` thread. One task,
//! `supervise`, then follows the process and keeps its `Command`'s state: its log, stdin and terminal. Every other
//! action only reads that state or waits for it to change, so no caller can hold up another.

mod bounds;
mod command;
mod control;
mod emulator;
mod exec;
mod follow;
mod git;
mod helper;
mod inherit;
mod launch;
mod log;
mod long_line;
mod screen;
mod spawner;
mod stdin;
mod supervise;
mod table;
mod terminal;
mod tree;
mod typing;

pub use bounds::Bounds;
pub(crate) use control::{kill, ps, signal};
pub use emulator::Emulator;
pub(crate) use exec::exec;
pub(crate) use follow::{input, output, wait};
pub(crate) use git::{git, git_environment};
pub(crate) use helper::Helper;
pub(crate) use inherit::INHERITED_NOFILE;
pub(crate) use launch::Env;
pub(crate) use screen::screen;
pub(crate) use spawner::DOMAINS;
pub use spawner::{Confine, Domains, Ruleset};
pub(crate) use table::Commands;
pub(crate) use terminal::resize;
pub(crate) use tree::TAG_LIMIT;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("running_commands", table::MAX_RUNNING as u64),
    ("kept_commands", table::MAX_KEPT as u64),
    ("kept_finished_commands", table::KEPT_FINISHED as u64),
    ("kept_log_bytes", table::KEPT_LOG_BYTES as u64),
    ("unread_log_ms", table::READER_TIMEOUT.as_millis() as u64),
    ("log_head_bytes", log::HEAD_BYTES as u64),
    ("log_tail_bytes", log::TAIL_BYTES as u64),
    ("reply_head_bytes", log::REPLY_HEAD_BYTES as u64),
    ("reply_tail_bytes", log::REPLY_TAIL_BYTES as u64),
    ("stdin_buffer_bytes", stdin::BUFFER_BYTES as u64),
    ("stdin_writers", stdin::MAX_WRITERS as u64),
    ("wait_ms", follow::MAX_WAIT.as_millis() as u64),
    ("wait_pattern_bytes", execd_proto::Wait::MAX_PATTERN as u64),
    ("reader_stall_ms", follow::STALL.as_millis() as u64),
    ("match_bytes", follow::MATCH_BYTES as u64),
    ("drain_ms", supervise::DRAIN.as_millis() as u64),
    ("kill_grace_ms", command::GRACE.as_millis() as u64),
    ("default_pids", bounds::DEFAULT_PIDS as u64),
    ("limit_watch_ms", bounds::PERIOD.as_millis() as u64),
    ("listed_processes", command::LISTED_PROCESSES as u64),
    ("listed_line_bytes", launch::LISTED_LINE_BYTES as u64),
    ("screen_columns", emulator::MAX_SCREEN.columns as u64),
    ("screen_rows", emulator::MAX_SCREEN.rows as u64),
];
