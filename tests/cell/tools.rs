//! Ordinary tools simply work in a cell.

use super::*;

pub fn toolchain() -> Option<&'static Path> {
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap();
    if !toolchain.join("lib/rustlib").is_dir() || toolchain.components().count() < 4 {
        skip("cargo is not part of a toolchain of its own");
        return None;
    }
    Some(toolchain)
}

/// Links cost nothing, and get the files out of a home that the ordinary user cannot enter.
pub fn install_toolchain(sandbox: &Sandbox, toolchain: &Path) -> Tree {
    let (from, rustup) = (["bin", "lib"].map(|dir| toolchain.join(dir)), sandbox.home.mkdir(".rustup/it"));
    let copy = |how| Command::new("cp").arg(how).args(&from).arg(&rustup.root).works();
    assert!(copy("-RPl") || copy("-RPf"));
    rustup
}

#[test]
fn cargo_test_passes_with_the_toolchain_in_the_owners_home() {
    let Some(toolchain) = toolchain() else { return };
    each_user(|sandbox| {
        let (rustup, cargo) = (install_toolchain(sandbox, toolchain), sandbox.home.mkdir(".cargo"));
        cargo.write("config.toml", "[term]\nquiet = true\n");
        sandbox
            .tree
            .write("Cargo.toml", "[package]\nname = 'it'\nedition = '2021'\n[lib]\ndoctest = false\n");
        sandbox.tree.write("src/lib.rs", "#[test] fn it() { std::fs::write(\"ran\", \"\").unwrap() }");
        let before = cargo.snapshot();
        let path = format!("{}/bin:/usr/local/bin:/usr/bin:/bin", path_str(&rustup));
        let ran =
            sh_in(sandbox, &[("PATH", &path)], "cargo test --offline && test -e ~/.cargo/.package-cache");
        assert!(ran.ok().contains("1 passed") && sandbox.tree.has("ran"));
        assert_eq!(cargo.snapshot(), before);
        // The sandbox's clean-up changes modes, which the links share with the real toolchain.
        sandbox.restart();
        fs::remove_dir_all(&rustup.root).unwrap();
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
    skip_unless!(installed("pytest"));
    each_user(|sandbox| {
        sandbox.tree.write("test_it.py", PYTHON_TESTS);
        assert!(sandbox.ctl("run -- pytest").ok().contains("5 passed"));
    });
}

#[test]
fn a_venv_made_in_the_cell_works_outside() {
    skip_unless!(installed("python3"));
    each_user(|sandbox| {
        sandbox.tree.write("local.py", "print('works')");
        sandbox.sh("python3 -m venv --without-pip .venv && mv local.py .venv/lib/*/site-packages").ok();
        assert_eq!(sandbox.as_owner(". .venv/bin/activate && python -m local"), "works\n");
    });
}

#[test]
fn npm_test_passes_and_modules_installed_in_the_cell_work_outside() {
    skip_unless!(installed("npm"));
    each_user(|sandbox| {
        sandbox.tree.write("package.json", r#"{"scripts": {"test": "node test.js"}}"#);
        sandbox.tree.write("test.js", "console.log(require('local')('works'))");
        sandbox.tree.write("local/package.json", r#"{"name": "local", "version": "1.0.0"}"#);
        let module =
            "module.exports = word => '' + require('child_process').spawnSync('echo', [word]).stdout";
        sandbox.tree.write("local/index.js", module);
        let line = "npm install --offline --no-audit --install-links ./local >&2 && npm --silent test";
        assert_eq!(sandbox.sh(line).ok(), "works\n\n");
        assert_eq!(sandbox.as_owner("node test.js"), "works\n\n");
    });
}

#[test]
fn make_builds_and_then_has_nothing_to_do_outside() {
    skip_unless!(installed("make"));
    each_user(|sandbox| {
        sandbox.tree.write("it.c", "#include <stdio.h>\nint main(void) { return puts(\"works\") < 0; }\n");
        sandbox.tree.write("Makefile", "test: it\n\t./it\nit: it.c\n");
        assert_eq!(sandbox.ctl("run -- make -sj2").ok(), "works\n");
        assert_eq!(sandbox.as_owner("make -q it && ./it"), "works\n");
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
            let (server, said) = first_line(sandbox.client().args(["run", "./probe", "serve", address]));
            assert_eq!(sandbox.sh(&format!("./probe connect {address}")).ok(), "connect ok\n", "{address}");
            sandbox.sh(&said.replace("listening", "kill")).ok();
            assert_eq!(finish(server).code, Some(143));
        }
    });
}
