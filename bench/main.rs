//! `cargo bench [-- NAME…]`: execd beside its floors and peers, as ratios within one run.

#[path = "../tests/harness/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "shared with the tests")]
mod harness;

mod actions;
mod branches;
mod build;
mod bulk;
mod chart;
mod commands;
mod editing;
mod find;
mod host;
mod measure;
mod peers;
mod scale;
mod setup;
mod start;

fn main() {
    let suites: [(&str, fn()); 11] = [
        ("actions", actions::run),
        ("start", start::run),
        ("bulk", bulk::run),
        ("editing", editing::run),
        ("find", find::run),
        ("commands", commands::run),
        ("branches", branches::run),
        ("build", build::run),
        ("idle", scale::idle),
        ("busy", scale::busy),
        ("million", scale::long_life),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let names = suites.map(|(name, _)| name);
    assert!(wanted.iter().all(|it| names.contains(&&**it)), "the suites are {}", names.join(", "));
    for (name, run) in suites {
        if wanted.is_empty() || wanted.iter().any(|it| it == name) {
            println!("\n{name}");
            run();
        }
    }
}
