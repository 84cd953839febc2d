//! Completions and man pages, both made from the command line's own definition.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;
use execd_proto::{Code, Error, Result};

use crate::args::Args;
use crate::report;

const EXAMPLES: &str = "\
Examples:
  execctl completions bash > ~/.local/share/bash-completion/completions/execctl
  execctl completions fish > ~/.config/fish/completions/execctl.fish";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Print the script that completes execctl's verbs and flags in a shell
    #[command(after_help = EXAMPLES)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for each verb
    #[command(hide = true)]
    ManPages {
        /// A directory that exists
        dir: PathBuf,
    },
}

impl Verb {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Args::command(), "execctl", &mut script);
                report::out(script)?;
            }
            Self::ManPages { dir } => clap_mangen::generate_to(Args::command(), &dir).map_err(|error| {
                let message = format_args!("cannot write to {}: {error}", dir.display());
                Error::new(Code::Io, message, "Name a directory that exists and that you can write.")
            })?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
