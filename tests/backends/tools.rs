//! Ordinary tools work on every backend.

use super::*;
use crate::cell::tools::{install_toolchain, toolchain};

#[test]
fn cargo_test_passes_with_the_toolchain_in_the_owners_home() {
    let Some(toolchain) = toolchain() else { return };
    // The tests of cells do this for `namespaces`.
    each_of(&ALL[1..], |on| {
        let (rustup, cargo) = (install_toolchain(on, toolchain), on.home.mkdir(".cargo"));
        cargo.write("config.toml", "[env]\nWORD = 'works'\n[registry]\ntoken = 'canary'\n");
        // Cargo looks for its config above the project too.
        let project = on.home.mkdir("src/it");
        cargo.write("credentials.toml", SECRET);
        project.write("Cargo.toml", "[package]\nname = 'it'\nedition = '2021'\n[lib]\ndoctest = false\n");
        project.write("src/lib.rs", "#[test] fn it() { std::fs::write(env!(\"WORD\"), \"\").unwrap() }");
        let before = cargo.snapshot();
        let line = "cargo test --offline && ! cat ~/.cargo/credentials.toml";
        let mut run = on.client();
        run.args(["-C", &path_str(&project), "run", "--", "sh", "-c", line]);
        let ran = run.env("PATH", format!("{}/bin:/usr/bin:/bin", path_str(&rustup))).run();
        // The sandbox's clean-up changes modes, which the links share with the real toolchain.
        on.restart();
        fs::remove_dir_all(&rustup.root).unwrap();
        assert!(ran.ok().contains("1 passed") && project.has("works"));
        assert_eq!(cargo.snapshot(), before);
    });
}

const PYTHON_TESTS: &str = "
import asyncio, concurrent.futures, multiprocessing, os, pty, shutil

def test_pool():
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context('fork')) as pool:
        assert list(pool.map(abs, [-1, -2])) == [1, 2]

def test_thread():
    assert asyncio.run(asyncio.to_thread(abs, -1)) == 1

def test_files(tmp_path):
    (tmp_path / 'dir').mkdir()
    os.rename(shutil.copy2(__file__, tmp_path), tmp_path / 'dir/moved')
    os.truncate(tmp_path / 'dir/moved', 3)
    assert (tmp_path / 'dir/moved').read_text() == '\\nim'

def test_terminal():
    assert os.isatty(pty.openpty()[1])
";

#[test]
fn pytest_passes_with_pools_threads_files_and_terminals() {
    skip_unless!(installed("pytest"));
    each_backend(|on| {
        on.tree.write("test_it.py", PYTHON_TESTS);
        assert!(on.ctl("run -- pytest").ok().contains("4 passed"));
    });
}

#[test]
fn npm_test_passes() {
    skip_unless!(installed("npm"));
    each_of(&ALL[1..], |on| {
        on.tree.write("package.json", r#"{"scripts": {"test": "node test.js"}}"#);
        on.tree.write(
            "test.js",
            "console.log('' + require('child_process').spawnSync('echo', ['works']).stdout)",
        );
        assert_eq!(on.sh("npm --silent test").ok(), "works\n\n");
    });
}
