use std::sync::Once;

use super::scenario::{Scripted, play};
use super::*;
use crate::images::rig::{TestImage, busybox};

/// Runs a test as each user, with a folder whose programs can import the package.
fn with_package(test: impl Fn(&Sandbox, &Path)) {
    static BUILD: Once = Once::new();
    let package = source("clients/typescript");
    skip_unless!(installed("node"));
    skip_unless!(
        package.join("node_modules").exists(),
        "`.ci/run setup` installs the TypeScript client's tools"
    );
    BUILD.call_once(|| {
        drop(Command::new("node").arg("build.js").env_remove("EXECCTL").current_dir(&package).run().ok())
    });
    each_user(|sandbox| {
        sandbox.outside.mkdir("package/node_modules/@bufbuild");
        for part in ["package.json", "dist", "test", "node_modules/@bufbuild/protobuf"] {
            bring(sandbox, &package.join(part), &format!("package/{part}"));
        }
        test(sandbox, &sandbox.outside.path("package"))
    })
}

fn its_own_tests(name: &str) {
    with_package(|sandbox, package| {
        let said = program(sandbox, "node")
            .arg("--test-reporter=tap")
            .arg(package.join(format!("test/{name}.test.js")))
            .run()
            .ok();
        assert_has(&said, &["\nok 1 ", "# fail 0", "# cancelled 0"]);
    })
}

test_table! {
    its_own_tests;
    the_package_handles_files: "files",
    the_package_runs_commands: "commands",
    the_package_has_branches_history_and_grants: "branches",
    the_package_survives_lost_connections: "connections",
}

#[test]
fn typescript_goes_through_the_scenario() {
    with_package(|sandbox, _| {
        let driver = bring(sandbox, &source("tests/clients/driver.mjs"), "package/driver.mjs");
        play(sandbox, || {
            let mut node = program(sandbox, "node");
            node.arg(&driver);
            Scripted::new(node)
        });
    })
}

#[test]
fn the_readme_runs() {
    let readme = fs::read_to_string(source("clients/typescript/README.md")).unwrap();
    let example = readme.split_once("```js\n").unwrap().1.split_once("```").unwrap().0;
    with_package(|sandbox, package| {
        sandbox.outside.write("package/example.js", example);
        let said = program(sandbox, "node").arg(package.join("example.js")).run().ok();
        assert_has(&said, &["hello\n\n1\n2\n3\n", "+echo goodbye"]);
        assert_eq!(sandbox.sh("sh hello.sh").ok(), "goodbye\n");
    })
}

#[test]
fn the_package_runs_in_an_image() {
    let script = r#"
        const host = await (await import("execd-client")).connect();
        const { name, id } = await host.pullImage("oci:../image");
        const task = await host.create("task", undefined, { policy: { image: "oci:../image", workdir: "/app" } });
        await task.write("/app/file", "inside");
        console.log((await task.run("pwd; cat file /marker")).text, (await host.images())[0].id === id);
        await task.destroy();
        console.log((await host.removeImage("oci:../image")).name === name);"#;
    let Some(layer) = busybox() else { return };
    let image = TestImage::of(layer.file("marker", " the image"));
    with_package(|sandbox, package| {
        image.layout(&sandbox.outside, "image");
        let mut node = program(sandbox, "node");
        node.current_dir(package).args(["--input-type=module", "-e", script]);
        assert_eq!(node.run().ok(), "/app\ninside the image true\ntrue\n");
    })
}
