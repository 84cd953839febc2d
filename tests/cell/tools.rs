//! Ordinary tools simply work in a cell.

use super::*;
use crate::harness::installed;

#[test]
fn cargo_test_passes_with_the_toolchain_in_the_owners_home() {
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap();
    if !toolchain.join("lib/rustlib").is_dir() || toolchain.components().count() < 4 {
        return skip("cargo is not part of a toolchain of its own");
    }
    each_user(|sandbox| {
        // Links cost nothing, and get the files out of a home that the ordinary user cannot enter.
        let (rustup, cargo) = (sandbox.home.mkdir(".rustup/it"), sandbox.home.mkdir(".cargo"));
        let copy = |how| {
            let mut copy = std::process::Command::new("cp");
            copy.arg(how).args(["bin", "lib"].map(|dir| toolchain.join(dir))).arg(&rustup.root);
            copy.output().unwrap().status.success()
        };
        assert!(copy("-RPl") || copy("-RPf"));
        cargo.write("config.toml", "[term]\nquiet = true\n");
        sandbox
            .tree
            .write("Cargo.toml", "[package]\nname = 'it'\nedition = '2021'\n[lib]\ndoctest = false\n");
        sandbox.tree.write("src/lib.rs", "#[test] fn it() { std::fs::write(\"ran\", \"\").unwrap() }");
        let before = cargo.snapshot();
        let path = format!("{}/bin:/usr/local/bin:/usr/bin:/bin", text(&rustup.root));
        let ran =
            sh_in(sandbox, &[("PATH", &path)], "cargo test --offline && test -e ~/.cargo/.package-cache");
        assert!(ran.ok().contains("1 passed") && sandbox.tree.has("ran"));
        assert_eq!(cargo.snapshot(), before);
        // The sandbox's clean-up changes modes, which the links share with the real toolchain.
        restart(sandbox);
        std::fs::remove_dir_all(&rustup.root).unwrap();
    });
}

const PYTHON_TESTS: &str = "
import asyncio, concurrent.futures, os, pty, socket

def test_pool():
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        assert list(pool.map(abs, [-1, -2])) == [1, 2]

def test_thread():
    assert asyncio.run(asyncio.to_thread(abs, -1)) == 1

def test_socket(tmp_path):
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(str(tmp_path / 's'))
        server.listen()
        client.connect(str(tmp_path / 's'))

def test_terminal():
    assert os.isatty(pty.openpty()[1])

def test_localhost():
    socket.create_server(('localhost', 0)).close()
";

#[test]
fn pytest_passes_with_pools_threads_sockets_and_terminals() {
    each_user(|sandbox| {
        if installed("pytest") {
            sandbox.tree.write("test_it.py", PYTHON_TESTS);
            assert!(sandbox.execctl(&["run", "--", "pytest"]).ok().contains("5 passed"));
        }
    });
}

#[test]
fn a_venv_made_in_the_cell_works_outside() {
    each_user(|sandbox| {
        if installed("python3") {
            sandbox.tree.write("local.py", "print('works')");
            sandbox.sh("python3 -m venv --without-pip .venv && mv local.py .venv/lib/*/site-packages").ok();
            assert_eq!(as_owner(sandbox, ". .venv/bin/activate && python -m local"), "works\n");
        }
    });
}

#[test]
fn npm_test_passes_and_modules_installed_in_the_cell_work_outside() {
    each_user(|sandbox| {
        if installed("npm") {
            sandbox.tree.write("package.json", r#"{"scripts": {"test": "node test.js"}}"#);
            sandbox.tree.write("test.js", "console.log(require('local')('works'))");
            sandbox.tree.write("local/package.json", r#"{"name": "local", "version": "1.0.0"}"#);
            let module =
                "module.exports = word => '' + require('child_process').spawnSync('echo', [word]).stdout";
            sandbox.tree.write("local/index.js", module);
            let line = "npm install --offline --no-audit --install-links ./local >&2 && npm --silent test";
            assert_eq!(sandbox.sh(line).ok(), "works\n\n");
            assert_eq!(as_owner(sandbox, "node test.js"), "works\n\n");
        }
    });
}

#[test]
fn make_builds_and_then_has_nothing_to_do_outside() {
    each_user(|sandbox| {
        if installed("make") {
            sandbox
                .tree
                .write("it.c", "#include <stdio.h>\nint main(void) { return puts(\"works\") < 0; }\n");
            sandbox.tree.write("Makefile", "test: it\n\t./it\nit: it.c\n");
            assert_eq!(sandbox.execctl(&["run", "--", "make", "-sj2"]).ok(), "works\n");
            assert_eq!(as_owner(sandbox, "make -q it && ./it"), "works\n");
        }
    });
}

#[test]
fn a_file_is_renamed_into_another_directory() {
    each_user(|sandbox| {
        add_probe(sandbox);
        sandbox.home.mkdir(".cargo");
        let line = r#"for dir in . /tmp ~ ~/.cargo; do
            mkdir $dir/a $dir/b && touch $dir/a/file && ./probe rename $dir/a/file $dir/b/file; done"#;
        assert_eq!(sandbox.sh(line).ok(), "rename ok\n".repeat(4));
    });
}

#[test]
fn one_command_serves_a_second_connects_and_a_third_kills_it() {
    each_user(|sandbox| {
        add_probe(sandbox);
        for address in ["8080", "/tmp/socket", "socket", "@name"] {
            let (server, said) = start(sandbox, &[], &format!("exec ./probe serve {address}"));
            assert_eq!(sandbox.sh(&format!("./probe connect {address}")).ok(), "connect ok\n", "{address}");
            sandbox.sh(&said.replace("listening", "kill")).ok();
            assert_eq!(finish(server).code, Some(143));
        }
    });
}
