//! What layers become, and what hostile ones cannot do.

use tar::EntryType;

use super::rig::*;
use crate::harness::*;

fn tree_of(sandbox: &Sandbox, layers: impl IntoIterator<Item = Layer>) -> Tree {
    pulled(sandbox, &TestImage::new(layers, json!({})).layout(&sandbox.outside, "image"))
}

/// All but directories beneath `dir`.
fn files(tree: &Tree, dir: &str) -> String {
    tree.sh(&format!("find {dir} ! -type d | LC_ALL=C sort | xargs")).trim().into()
}

#[test]
fn whiteouts_and_opaque_directories_hide_only_what_lies_beneath() {
    each_user(|sandbox| {
        let lower = Layer::new().file("a/gone", "").file("a/kept", "old").file("a/tree/deep/file", "");
        let lower = lower.file("a/opaque/old", "").file("a/to-dir", "").file("a/to-file/inside", "");
        let lower = lower.file("a/real/file", "").symlink("a/link", "real").file("a/again", "old");
        let upper = Layer::new().file("a/.wh.gone", "").file("a/.wh.tree", "").file("./a/kept", "new");
        let upper = upper.file("a/opaque/new", "").file("a/opaque/.wh..wh..opq", "");
        let upper = upper.dir("a/to-dir", 0o755).file("a/to-dir/inside", "").file("a/to-file", "");
        let upper = upper.dir("a/link", 0o755).file("a/link/.wh..wh..opq", "");
        let upper = upper.file("a/again", "new").file("a/.wh.again", "").file("a/.wh..wh.plnk/1", "");
        let tree = tree_of(sandbox, [lower, upper]);
        assert_eq!(files(&tree, "a"), "a/again a/kept a/opaque/new a/real/file a/to-dir/inside a/to-file");
        assert_eq!([tree.read("a/kept"), tree.read("a/again")], ["new", "new"]);
    });
}

#[test]
fn links_lead_where_they_would_in_the_image() {
    let sandbox = &Sandbox::new(None);
    let long = format!("usr/{}/file", "n".repeat(200));
    let lower = Layer::new().file("usr/lib/one", "one").symlink("lib", "/usr/lib").file(&long, "long");
    let upper =
        Layer::new().file("lib/two", "").hard_link("usr/same", "lib/one").hard_link("usr/short", &long);
    let tree = tree_of(sandbox, [lower, upper, Layer::new().file("usr/lib/one", "replaced")]);
    assert_eq!(files(&tree, "lib usr/lib"), "lib usr/lib/one usr/lib/two");
    assert_eq!(["usr/same", "usr/lib/one", "usr/short"].map(|it| tree.read(it)), ["one", "replaced", "long"]);
}

#[test]
fn a_tree_has_no_device_set_id_bit_or_attribute_and_keeps_its_times() {
    each_user(|sandbox| {
        let layer =
            Layer::new().file_with("su", 0o6755, "").file_with("shadow", 0, "").file_with("ro", 0o444, "");
        let layer =
            layer.dir("locked", 0o2050).dir("sticky", 0o1777).dir("tmp", 0o755).symlink("proc", "/etc");
        let layer = layer.entry(EntryType::Char, "dev/null", 0o666, "", b"").file(".execd/planted", "");
        let layer = layer.entry(EntryType::Block, "disk", 0o666, "", b"").entry(
            EntryType::Fifo,
            "fifo",
            0o666,
            "",
            b"",
        );
        let layer = layer.attribute("SCHILY.xattr.user.overlay.opaque", "y").dir("marked", 0o755);
        let layer = layer.attribute("mtime", "1600000000.25").file("marked/late", "").symlink("link", "su");
        let tree = tree_of(sandbox, [layer]);
        assert_eq!(files(&tree, "."), "./link ./marked/late ./ro ./shadow ./su");
        let modes =
            tree.sh("stat -c %a su shadow ro locked sticky tmp var/tmp root etc proc sys dev .execd | xargs");
        assert_eq!(modes, "755 600 444 750 1777 1777 1777 700 755 755 755 755 755\n");
        assert_eq!(tree.sh("stat -c %Y su link marked | uniq"), format!("{MTIME}\n"));
        assert_eq!(tree.sh("stat -c %.2Y marked/late"), "1600000000.25\n");
        let marked = rustix::fs::getxattr(tree.path("marked"), "user.overlay.opaque", &mut [0u8; 8]);
        assert!(marked.is_err());
        let cell =
            if sandbox.is_roots() { 2_000_000_000 } else { sandbox.tree.root.metadata().unwrap().uid() };
        assert_eq!(tree.sh("find . -printf '%U\\n' | uniq"), format!("{cell}\n"));
    });
}

#[test]
fn a_hostile_layer_writes_nothing_outside() {
    each_user(|sandbox| {
        let victim = sandbox.outside.mkdir("victim");
        victim.write("canary", SECRET);
        let (before, real) = (victim.snapshot(), victim.root.to_str().unwrap());
        let (up, canary) = (format!("{}{real}", "../".repeat(20)), format!("{real}/canary"));
        let pull = |layers: &[Layer]| {
            let name = TestImage::new(layers.to_vec(), json!({})).layout(&sandbox.outside, "image");
            sandbox.execctl(&["image", "pull", &name])
        };
        for (layer, why) in [
            (Layer::new().file(&format!("{up}/canary"), "x"), "leads through `..`"),
            (Layer::new().file(&format!("{up}/.wh.canary"), ""), "leads through `..`"),
            (Layer::new().hard_link("stolen", &format!("{up}/canary")), "leads through `..`"),
            (Layer::new().hard_link("stolen", &canary), "no file of the image"),
            (Layer::new().symlink("out", real).hard_link("stolen", "out/canary"), "no file of the image"),
            (Layer::new().dir("d", 0o755).hard_link("d/loop", "d"), "no file of the image"),
            (Layer::new().symlink("a", "b").symlink("b", "a").file("a/x", ""), "loop of symlinks"),
            (Layer::new().symlink(".", real), "root is not a directory"),
            (Layer::new().attribute("path", "a\0b").file("a", ""), "zero byte"),
            (Layer::new().file(&"n".repeat(300), ""), "too long"),
            (Layer(noise(4096)), "cannot read a layer"),
        ] {
            assert_has(pull(&[layer]).refused("invalid_request"), &[why]);
            assert_eq!(Stored::of(sandbox).counts()[..2], [0, 0]);
        }
        let links = Layer::new().symlink("abs", real).symlink("rel", &up).symlink("file", &canary);
        let through =
            Layer::new().file("abs/canary", "x").file("rel/new", "x").file(&format!("{real}/own"), "x");
        let through = through.file("file", "x").file("abs/.wh.canary", "").file("rel/.wh..wh..opq", "");
        for layers in [vec![Layer([&links.0[..], &through.0].concat())], vec![links, through]] {
            let inside = Tree { root: tree_of(sandbox, layers).path(&real[1..]), owner: None };
            assert_eq!(files(&inside, "."), "./canary ./new ./own");
        }
        assert_eq!((victim.snapshot(), victim.path("canary").metadata().unwrap().nlink()), (before, 1));
        assert_eq!(Stored::of(sandbox).counts()[3], 0);
    });
}

#[test]
fn an_image_past_a_limit_is_refused_and_one_at_it_is_taken() {
    let sandbox = &Sandbox::new(None);
    let pull =
        |image: TestImage| sandbox.execctl(&["image", "pull", &image.layout(&sandbox.outside, "image")]);
    let deep = |depth| TestImage::of(Layer::new().file(&("d/".repeat(depth) + "file"), ""));
    let tall =
        |layers| TestImage::new((0..layers).map(|it| Layer::new().file(&format!("f{it}"), "")), json!({}));
    let [depth, layers, bytes, env] =
        ["depth", "layers", "bytes", "env_bytes"].map(|it| sandbox.limit(&format!("image_{it}")));
    for (image, why) in [
        (deep(depth + 1), "deep"),
        (tall(layers + 1), "layers"),
        (
            TestImage::of(Layer::new().attribute("size", &(bytes + 1).to_string()).file("huge", "")),
            "of files",
        ),
        (TestImage::of(Layer(vec![0; 17 << 20])), "belongs to no file"),
        (
            TestImage::of(Layer::new().attribute("comment", &"x".repeat(17 << 20)).file("a", "")),
            "belongs to no file",
        ),
        (TestImage::new([], json!({"Env": [format!("A={}", "x".repeat(env))]})), "variables"),
    ] {
        assert_has(pull(image).refused("too_large"), &[why]);
    }
    assert_eq!(names(sandbox), [""; 0]);
    pull(deep(depth)).ok();
    pull(tall(layers)).ok();
    assert_eq!(files(&Stored::of(sandbox).tree(&tall(layers).id()), ".").split(' ').count(), layers);
}

#[test]
fn layers_may_be_gzipped_zstd_plain_empty_repeated_or_unpadded() {
    let sandbox = &Sandbox::new(None);
    let (large, plain) = (noise(3 << 20), <[u8]>::to_vec);
    let image = TestImage::of(Layer::new().file("gzip", &large))
        .with(Layer::new().file("zstd", "z"), |tar| zstd::encode_all(tar, 1).unwrap())
        .with(Layer::new().file("plain", "first"), plain)
        .with(Layer::new().file("plain", "second"), |tar| [gzip(&tar[..700]), gzip(&tar[700..])].concat())
        .with(Layer::new().file("plain", "first"), plain)
        .with_tar(b"", plain)
        .with_tar(&Layer::new().file("unpadded", "u").0[..513], gzip);
    let tree = pulled(sandbox, &image.layout(&sandbox.outside, "image"));
    assert_eq!(["zstd", "plain", "unpadded"].map(|it| tree.read(it)), ["z", "first", "u"]);
    assert!(fs::read(tree.path("gzip")).unwrap() == large);

    let cut = image.with_tar(&Layer::new().file("cut", "whole").0[..514], gzip);
    sandbox.execctl(&["image", "pull", &cut.layout(&sandbox.outside, "cut")]).refused("invalid_request");
}
