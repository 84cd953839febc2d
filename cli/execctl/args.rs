//! The command line: the flags that every verb takes.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use clap::builder::NonEmptyStringValueParser;
use clap::error::ErrorKind;
use clap::{Args as _, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::policy_flags::PolicyFlags;
use crate::target;
use crate::verbs::Verb;

const EXAMPLES: &str = "\
Examples:
  execctl agent claude                          run an agent in this project, contained, then review its work
  execctl run -- cargo test                     run a command in this project, contained
  execctl shell                                 look around in the cell
  execctl run --review -- cargo fmt             see what it changed, then commit or abort that
  execctl -C ../other read src/main.rs          work in another directory
  git diff | execctl -C ../other patch          apply a patch, whole or not at all
  execctl git -- commit -am fix                 commit as yourself
  execctl --allow-read /data run -- make        show commands one more path
  execctl --via 'ssh box' -C api run -- make    work on another machine
  execctl --id deploy-7 run -- ./deploy.sh      run at most once, however often it is asked

`run` and `git` exit as their command did: 128+n for signal n, 124 on timeout, 125 if execctl
itself failed. Other verbs exit 0, 1 if refused or failed, or 2 on a usage error.";

/// Read, edit, commit and run things on a checkout, contained by the kernel.
#[derive(Parser)]
#[command(name = "execctl", version, after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    pub verb: Verb,
    #[command(flatten)]
    pub global: Global,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every verb")]
pub struct Global {
    /// Work in exactly this directory [default: the named workspace or git repository around the current one]
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub directory: Option<PathBuf>,
    /// Work in the workspace that was created with this name
    #[arg(short = 'w', value_name = "NAME", global = true, conflicts_with = "directory")]
    pub workspace: Option<String>,
    /// Work in this branch of the workspace, which holds all changes until it is committed
    #[arg(long, value_name = "BRANCH", global = true, value_parser = NonEmptyStringValueParser::new())]
    pub branch: Option<String>,
    /// Run at most once under this id; asking again gives the same answer
    #[arg(long, global = true)]
    pub id: Option<String>,
    /// The id that was made up, if `--id` is absent.
    #[arg(skip)]
    pub made_id: OnceLock<String>,
    /// The client that acts in `--branch`, once there is one.
    #[arg(skip)]
    pub in_branch: OnceLock<execd_client::Client>,
    /// Name files and --cwd as a command does, such as /tmp/log, with a command's rights
    #[arg(long, global = true)]
    pub cell: bool,
    /// Print the reply as one line of JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Use the host that listens here [default: $EXECD_SOCKET, or else your own host]
    #[arg(long, value_name = "PATH", global = true)]
    pub socket: Option<PathBuf>,
    /// Use your own host that keeps its state here [default: $EXECD_STATE_DIR, or else $XDG_STATE_HOME/execd]
    #[arg(long, value_name = "DIR", global = true)]
    pub state_dir: Option<PathBuf>,
    /// Use the host that `COMMAND execctl stdio` reaches, such as with 'ssh box'; paths are then that machine's
    #[arg(long, value_name = "COMMAND", global = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub via: Option<String>,
    /// What the walls are made of [default: namespaces]
    #[arg(long, global = true)]
    pub backend: Option<String>,
    /// Start the host with experimental backends (runsc) admitted
    #[arg(long, global = true)]
    pub experimental: bool,
    #[command(flatten)]
    pub policy: PolicyFlags,
}

/// Parses the command line, or prints help or a usage error and exits.
pub fn parse() -> Args {
    let mut args = parse_quickly().map_or_else(Args::try_parse, Ok).unwrap_or_else(|error| exit_with(error));
    if args.global.policy.lists().iter().any(|(_, list)| !list.is_empty()) {
        gather_lists(&mut args.global);
    }
    // clap sees no conflict between a flag before the verb and one after it.
    if args.global.via.is_some() && args.global.socket.is_some() {
        let error = Args::command().error(ErrorKind::ArgumentConflict, "--via cannot be used with --socket");
        exit_with(error);
    }
    target::REMOTE.store(args.global.via.is_some(), Ordering::Relaxed);
    args
}

/// Parses a valid line against only the verbs that it names. clap copies every global flag into every verb, which
/// takes longer than a short command does.
fn parse_quickly() -> Option<Args> {
    let (words, all) =
        (Vec::from_iter(std::env::args_os()), Verb::augment_subcommands(clap::Command::new("verbs")));
    let named = all.get_subcommands().filter(|verb| words.iter().any(|word| word == verb.get_name()));
    let command = Global::augment_args(clap::Command::new("execctl").subcommands(named.cloned()));
    Args::from_arg_matches(&command.try_get_matches_from(&words).ok()?).ok()
}

fn exit_with(error: clap::Error) -> ! {
    let _ = error.print();
    // For these verbs 2 would be taken for the command's own exit code.
    let as_command = lenient()
        .is_some_and(|matches| matches!(matches.subcommand_name(), Some("run" | "git" | "shell" | "agent")));
    std::process::exit(if error.use_stderr() && as_command { 125 } else { error.exit_code() })
}

fn lenient() -> Option<clap::ArgMatches> {
    Args::command().ignore_errors(true).try_get_matches().ok()
}

/// clap lets a global flag after the verb replace the same flag before it. Lists are wanted from both places,
/// so the line is read again with each level having flags of its own.
fn gather_lists(global: &mut Global) {
    fn own_flags(command: clap::Command, lists: &[clap::Arg]) -> clap::Command {
        command.args(lists).mut_subcommands(|verb| own_flags(verb, lists))
    }
    let mut lists = global.policy.lists();
    let is_list = |arg: &clap::Arg| lists.iter().any(|(name, _)| arg.get_id() == name);
    let command = Args::command().mut_args(|arg| if is_list(&arg) { arg.global(false) } else { arg });
    let flags: Vec<_> = command.get_arguments().filter(|arg| is_list(arg)).cloned().collect();
    let matches = command.mut_subcommands(|verb| own_flags(verb, &flags)).get_matches();
    for (name, list) in &mut lists {
        let levels = std::iter::successors(Some(&matches), |level| Some(level.subcommand()?.1));
        **list = levels.filter_map(|level| level.get_many(name)).flatten().cloned().collect();
    }
}
