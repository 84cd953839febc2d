//! `execctl`: parses a command line, asks a host, and prints the answer.

mod args;
mod mcp;
mod policy_flags;
mod report;
mod session;
mod show;
mod stop;
mod target;
mod terminal;
mod verbs;

use std::process::ExitCode;

use execd_proto::Error;

fn main() -> ExitCode {
    execd::program::keep_spare_memory();
    if let Some(code) = execd_host::launcher() {
        return code;
    }
    let args::Args { global, verb } = args::parse();
    let failure = verb.failure_code();
    verb.prepare()
        .and_then(|()| tokio::runtime::Builder::new_current_thread().enable_all().build())
        .map_err(Error::internal)
        .and_then(|runtime| {
            let ended = runtime.block_on(verb.run(&global));
            runtime.block_on(execd_client::flush());
            // A thread may be blocked reading stdin.
            runtime.shutdown_background();
            ended
        })
        .unwrap_or_else(|error| {
            report::error(&global, error);
            failure
        })
}
