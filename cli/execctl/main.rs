//! `execctl`: parses a command line, asks a host, and prints the answer.
//!
//! `args` gives the `Global` flags and a `Verb`. Most verbs then open a `Session` on a workspace, send one action
//! through `execd-client`, and print its result through `report`. The same file is also the host (`serve`), the MCP
//! server, and the processes that a host starts, which `execd_host::launcher` recognises before anything is parsed.

#[macro_use]
mod report;

mod args;
mod pager;
mod policy_flags;
mod policy_text;
mod pulling;
mod secrets;
mod session;
mod show;
mod stop;
mod target;
mod terminal;
mod verbs;
mod writable;

use std::process::ExitCode;

use execd_proto::Error;

fn main() -> ExitCode {
    execd::program::keep_spare_memory();
    if let Some(code) = execd_host::launcher().or_else(verbs::agent::inside) {
        return code;
    }
    let args::Args { mut global, verb } = args::parse();
    let failure = verb.failure_code();
    verb.prepare()
        .and_then(|()| tokio::runtime::Builder::new_current_thread().enable_all().build())
        .map_err(Error::internal)
        .and_then(|runtime| {
            let ended = runtime.block_on(verb.run(&global));
            global.in_branch.take().into_iter().for_each(|client| report::behind(&client));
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
