//! `execd.integrations`, under each framework's own suite and in its own programs. The tests are the Python files here.

use crate::harness::*;

/// Runs a framework's file, and requires pytest's score, so that a case cannot go missing or be skipped.
///
/// Only an ordinary user does, since the suites are slow.
fn scores((framework, score): (&str, &str)) {
    skip_unless!(is_slow_run(), "it needs EXECD_SLOW_TESTS");
    skip_unless!(has_root());
    let sandbox = Sandbox::new(Some(ORDINARY));
    let Some(image) = crate::images::rig::debian(&sandbox) else { return };
    let Some(mut python) = python_with_frameworks(&sandbox) else { return };
    // That user cannot write beside the frameworks, and would compile them anew in each process.
    let bytecode = source("target/frameworks/bytecode");
    fs::create_dir_all(&bytecode).unwrap();
    std::os::unix::fs::chown(&bytecode, Some(ORDINARY), Some(ORDINARY)).unwrap();
    python.env("PYTHONPYCACHEPREFIX", bytecode).env("TEST_IMAGE", image);
    python.words("-m pytest -qrfEs --tb=short --disable-plugin-autoload -p anyio -p no:cacheprovider");
    let said = python.arg(source(&format!("tests/integrations/test_{framework}.py"))).run().ok();
    assert!(said.lines().last().is_some_and(|it| it.starts_with(score) && !it.contains("skipped")), "{said}");
}

test_table! {
    scores;
    pydantic_ai_passes_its_suite_in_a_branch_and_in_place: ("pydantic_ai", "99 passed"),
    inspect_passes_its_suite_but_for_a_second_user: ("inspect_ai", "50 passed, 3 xfailed"),
    deepagents_passes_what_its_own_base_class_does: ("deepagents", "84 passed, 7 xfailed"),
    harbor_runs_a_task: ("harbor", "1 passed"),
    ray_maps_over_forks_while_workers_and_a_node_die: ("ray", "5 passed"),
}
