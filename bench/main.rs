//! `cargo bench [-- NAME…]`: execd beside its floors and peers, as ratios within one run.

#[path = "../tests/harness/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "shared with the tests")]
mod harness;
#[path = "../tests/images/rig.rs"]
mod rig;

mod actions;
mod agent;
mod branches;
mod build;
mod bulk;
mod chart;
mod commands;
mod editing;
mod find;
mod forks;
mod history;
mod host;
mod images;
mod measure;
mod peers;
mod repository;
mod rollouts;
mod scale;
mod secrets;
mod setup;
mod start;
mod unpack;

/// It takes minutes and gigabytes to set up.
const ONLY_BY_NAME: &str = "tenfold";

fn main() {
    let suites: [(&str, fn()); _] = [
        ("actions", actions::run),
        ("start", start::run),
        ("agent", agent::run),
        ("bulk", bulk::run),
        ("secrets", secrets::run),
        ("editing", editing::run),
        ("find", find::run),
        ("commands", commands::run),
        ("branches", branches::run),
        ("build", build::run),
        ("repo-first", repository::first),
        ("repo-later", repository::later),
        ("repo-oneshot", repository::one_shot),
        ("repo-follow", repository::follow),
        ("repo-status", repository::status),
        ("repo-build", repository::build),
        ("forks-start", forks::start),
        ("forks-idle", forks::idle),
        ("rollouts", rollouts::run),
        ("history-checkpoints", history::checkpoints),
        ("history-cost", history::cost),
        ("history-bytes", history::bytes),
        (ONLY_BY_NAME, history::tenfold),
        ("images-unpack", unpack::run),
        ("images-start", images::start),
        ("images-forks", images::forks),
        ("idle", scale::idle),
        ("busy", scale::busy),
        ("million", scale::long_life),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let names = suites.map(|(name, _)| name);
    // `repo` stands for each `repo-…`.
    let selects = |word: &str, name: &str| name == word || name.split('-').next() == Some(word);
    assert!(
        wanted.iter().all(|it| names.iter().any(|name| selects(it, name))),
        "the suites are {}",
        names.join(", ")
    );
    for (name, run) in suites {
        if (wanted.is_empty() && name != ONLY_BY_NAME) || wanted.iter().any(|it| selects(it, name)) {
            println!("\n{name}");
            run();
        }
    }
}
