//! Images from this machine's files, and the verbs.

use super::rig::*;
use crate::harness::*;

fn saying(word: &str) -> TestImage {
    TestImage::of(Layer::new().file("word", word))
}

#[test]
fn an_image_is_pulled_listed_and_removed() {
    each_user(|sandbox| {
        let image =
            TestImage::new([Layer::new().file("a", "12345")], json!({"WorkingDir": "/app", "User": "bob"}));
        let (name, id) = (image.layout(&sandbox.tree, "task"), image.id());
        assert_has(&sandbox.ctl("image pull oci:./task").ok(), &[&name, &id[..12], "1 layer "]);
        let listed = sandbox.ctl("--json image list").json()["list_images"]["images"][0].take();
        let facts = ["name", "id", "bytes", "workdir", "user"].map(|it| listed[it].as_str().unwrap());
        assert_eq!(facts, [&*name, &id, "5", "/app", "bob"]);
        assert_eq!(sandbox.ctl("image rm oci:task/").ok(), format!("removed {name}\n"));
        sandbox.ctl("image rm oci:task").refused("not_found");
        assert_eq!(Stored::of(sandbox).counts(), [0; 4]);

        sandbox.as_owner("for it in task task:latest; do $0 image pull oci:$it; done");
        assert_eq!(Stored::of(sandbox).counts(), [2, 1, 1, 0]);
        sandbox.ctl(&format!("image rm {}", &id[..12])).ok();
        assert_eq!(Stored::of(sandbox).counts(), [0; 4]);
    });
}

#[test]
fn a_layout_is_read_by_its_tag() {
    let sandbox = &Sandbox::new(None);
    let name = layout(&sandbox.outside, "both", &[("one", &saying("1")), ("two", &saying("2"))]);
    assert_eq!(pulled(sandbox, &format!("{name}:two")).read("word"), "2");
    assert_has(sandbox.ctl(&format!("image pull {name}")).refused("ambiguous"), &[r#"["one", "two"]"#]);
    sandbox.ctl(&format!("image pull {name}:three")).refused("not_found");
    let name = layout(&sandbox.outside, "only", &[("one", &saying("1"))]);
    assert_eq!(pulled(sandbox, &name).read("word"), "1");
}

#[test]
fn a_source_that_is_no_image_is_refused() {
    let sandbox = &Sandbox::new(None);
    sandbox.tree.sh("mkdir empty; mkfifo fifo; echo text >text; ln -s empty link");
    let mut foreign = saying("");
    foreign.config["architecture"] = "s390x".into();
    foreign.layout(&sandbox.tree, "foreign");
    for (name, code) in [
        ("oci:missing", "not_found"),
        ("oci:empty", "wrong_type"),
        ("oci:text", "wrong_type"),
        ("oci:foreign", "unsupported"),
        ("docker-archive:empty", "wrong_type"),
        ("docker-archive:fifo", "wrong_type"),
        ("docker-archive:text", "invalid_request"),
        ("dir:link", "denied"),
        ("dir:../home", "denied"),
        ("Debian", "invalid_request"),
    ] {
        sandbox.execctl(&["image", "pull", name]).refused(code);
    }
    assert_eq!(Stored::of(sandbox).counts(), [0; 4]);
}

#[test]
fn a_docker_archive_is_read_in_either_format_and_packed() {
    each_user(|sandbox| {
        let (twice, plain) = (Layer::new().file("word", "saved"), <[u8]>::to_vec);
        let image = TestImage::new([], json!({})).with(twice.clone(), plain).with(twice, plain);
        let (config, old) = (format!("{}.json", image.id()), sandbox.tree.mkdir("old"));
        old.write(&config, image.config.to_string());
        old.write("1/layer.tar", &image.layers[0]);
        old.mkdir("2").symlink("layer.tar", "../1/layer.tar");
        old.write(
            "manifest.json",
            json!([{"Config": config, "Layers": ["1/layer.tar", "2/layer.tar"]}]).to_string(),
        );
        image.layout(&sandbox.tree, "new");
        sandbox.tree.sh("tar -cf old.tar -C old . && tar -cf oci.tar -C new .");
        let layers = Vec::from_iter(image.layers.iter().map(|it| blob_path(it)));
        let saved = json!({"Config": format!("blobs/sha256/{}", image.id()), "Layers": layers});
        sandbox.tree.write("new/manifest.json", json!([saved]).to_string());
        sandbox.tree.sh("tar -cf new.tar -C new . && tar -czf new.tgz -C new .");
        for file in ["old.tar", "oci.tar", "new.tar", "new.tgz"] {
            let tree = pulled(sandbox, &format!("docker-archive:{file}"));
            assert!(tree.root.ends_with(image.id()) && tree.read("word") == "saved");
            sandbox.ctl(&format!("image rm docker-archive:{file}")).ok();
        }
        sandbox.tree.write("new/manifest.json", json!([saved, saved]).to_string());
        sandbox.tree.sh("tar -cf new.tar -C new .");
        sandbox.ctl("image pull docker-archive:new.tar").refused("ambiguous");
    });
}

#[test]
fn a_directory_is_copied_with_its_links_and_taken_again_only_by_a_pull() {
    each_user(|sandbox| {
        sandbox.outside.write("canary", SECRET);
        let root = sandbox.tree.mkdir("root");
        root.sh("mkdir -m 700 d; echo 1 >d/a; chmod 4700 d/a; ln d/a b; ln -s ../../canary out; mkfifo fifo; : >.wh.b");
        let tree = pulled(sandbox, "dir:root");
        let inode = |tree: &Tree, path| tree.path(path).metadata().unwrap().ino();
        assert!(inode(&tree, "b") == inode(&tree, "d/a") && inode(&tree, "b") != inode(&root, "b"));
        assert_eq!(tree.sh("stat -c %a b; readlink out; find . -type p"), "700\n../../canary\n");
        assert_eq!(pulled(sandbox, "dir:root").root, tree.root);

        root.write("b", "2\n");
        sandbox.ctl("image pull --if-missing dir:root").ok();
        assert_eq!(tree.read("b"), "1\n");
        assert_eq!(pulled(sandbox, "dir:root").read("b"), "2\n");
        assert_eq!(Stored::of(sandbox).counts(), [1, 1, 1, 0]);
    });
}

#[test]
fn a_layout_that_was_rebuilt_counts_as_missing_and_one_that_is_gone_does_not() {
    let sandbox = &Sandbox::new(None);
    let ensure = || sandbox.ctl("--json image pull --if-missing oci:task").json()["pull_image"].take();
    saying("old").layout(&sandbox.tree, "task");
    assert_eq!(ensure(), ensure());
    saying("new").layout(&sandbox.tree, "task");
    assert_eq!(ensure()["id"], saying("new").id());
    sandbox.tree.sh("rm -r task");
    assert_eq!(ensure()["id"], saying("new").id());
}

#[test]
fn a_layout_cannot_read_outside_itself() {
    each_user(|sandbox| {
        let image = saying(SECRET);
        image.layout(&sandbox.tree, "task");
        let blob = format!("task/{}", blob_path(&image.layers[0]));
        sandbox.tree.sh(&format!("mv {blob} elsewhere && ln -s ../../../elsewhere {blob}"));
        sandbox.ctl("image pull oci:task").refused("denied");
    });
}

#[test]
fn the_tests_own_images_are_pulled() {
    let sandbox = &Sandbox::new(None);
    let (Some(debian), Some(busybox)) = (debian(sandbox), busybox()) else { return };
    assert_has(&pulled(sandbox, &debian).read("etc/os-release"), &["bookworm"]);
    let tree = pulled(sandbox, &TestImage::of(busybox).layout(&sandbox.outside, "busybox"));
    assert_eq!(tree.sh("bin/echo static"), "static\n");
}
