//! The `git` action: real git, kept to the workspace's own repository and never waiting for a person.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use execd_proto::env::{CERTIFICATES, GIT_IDENTITY};
use execd_proto::{Code, Error, ExecResult, Git, Result};

use super::exec::{directory, run, time_limit};
use super::launch::{Env, Launch, arguments};
use super::{Commands, inherit};
use crate::context::Context;

/// The options that may precede the subcommand, besides `-c`. None chooses a repository or a program.
const HARMLESS: &[&str] = &[
    "--glob-pathspecs",
    "--help",
    "--icase-pathspecs",
    "--literal-pathspecs",
    "--no-advice",
    "--no-lazy-fetch",
    "--no-optional-locks",
    "--no-pager",
    "--no-replace-objects",
    "--noglob-pathspecs",
    "--version",
    "-P",
    "-h",
    "-v",
];

/// These outrank any configuration.
const FIXED: &[(&str, &str)] = &[
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    // Git takes `:` as an editor that changes nothing.
    ("GIT_EDITOR", ":"),
    ("GIT_SEQUENCE_EDITOR", ":"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GIT_ASKPASS", ""),
    ("SSH_ASKPASS_REQUIRE", "never"),
    // Else `status` takes the index's lock, and a commit beside it fails.
    ("GIT_OPTIONAL_LOCKS", "0"),
];

pub(crate) async fn git(cx: Context<Commands>, git: Git) -> Result<ExecResult> {
    let args = arguments(git.args, git.quoted)?;
    check_options(&args)?;
    let caller = git.caller.unwrap_or_default();
    let inherited = cx.shared.inherited(caller.env);
    let is_expected = |name: &str| GIT_IDENTITY.contains(name) || CERTIFICATES.contains(name);
    let mut named = inherited.keys().filter(|name| !is_expected(name)).chain(git.env.keys());
    if let Some(name) = named.find(|name| name.starts_with("GIT_")) {
        let next = "Use `-c NAME=VALUE` or one of the subcommand's options instead.";
        return Err(Error::new(Code::Denied, format_args!("{name} cannot be set for git"), next));
    }
    let (cwd, asked) = (directory(&cx.root, &git.cwd)?, inherited.into_iter().chain(git.env).collect());
    let launch = Launch {
        argv: [b"git".into()].into_iter().chain(args).collect(),
        env: environment(&cx.shared, asked, Some(&cwd))?,
        cwd,
        withheld: caller.withheld,
        stdin: git.stdin,
        keep_stdin: caller.sends_stdin,
        terminal: None,
        timeout: time_limit(git.timeout_ms),
        every_byte: caller.every_byte,
        one_stream: caller.one_stream,
        attributes: inherit::attributes(cx.umask, caller.process_limits.as_ref()),
    };
    run(&cx, launch, false).await
}

/// The environment in which git, started in the workspace's root, finds no repository above it.
pub(crate) fn git_environment(commands: &Commands) -> Result<Env> {
    environment(commands, Env::new(), None)
}

fn environment(commands: &Commands, asked: Env, cwd: Option<&OwnedFd>) -> Result<Env> {
    let mut env = commands.env.clone();
    env.extend(asked);
    env.extend(FIXED.iter().map(|&(name, value)| (name.into(), value.into())));
    env.insert("GIT_CEILING_DIRECTORIES".into(), ceiling(&commands.monitor.path, cwd)?);
    Ok(env)
}

/// A name for the root's parent, which is the first directory that git must not look in.
fn ceiling(root: &Path, cwd: Option<&OwnedFd>) -> Result<String> {
    let parent = root.parent().unwrap_or(root);
    if let Some(parent) = parent.to_str().filter(|parent| !parent.contains(':')) {
        return Ok(parent.into());
    }
    // The variable is a colon-separated list with no quoting. But git resolves symlinks in it, so name the parent
    // through /proc.
    let cwd = cwd.map(|cwd| std::fs::read_link(format!("/proc/self/fd/{}", cwd.as_raw_fd())));
    let cwd = cwd.transpose().map_err(Error::internal)?.unwrap_or(root.into());
    let depth = cwd.components().count().saturating_sub(parent.components().count());
    Ok(format!("/proc/self/cwd{}", "/..".repeat(depth)))
}

fn check_options(args: &[Vec<u8>]) -> Result<()> {
    let mut args = args.iter().map(|arg| String::from_utf8_lossy(arg));
    while let Some(option) = args.next().filter(|arg| arg.starts_with('-')) {
        if option == "-c" {
            args.next();
        } else if !HARMLESS.contains(&&*option) {
            let message = format_args!("git's option {option} is not allowed before the subcommand");
            let next = "Leave it out; to run git in a subdirectory, set `cwd` (--cwd).";
            return Err(Error::new(Code::Denied, message, next));
        }
    }
    Ok(())
}
