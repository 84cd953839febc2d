//! Images that tests build, and a look into the host's store.
#![allow(dead_code, reason = "shared with the benchmarks")]

use tar::{EntryType, Header};

use crate::harness::*;

/// When each entry of a [`Layer`] was last changed.
pub const MTIME: u64 = 1_500_000_000;
pub const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const BUSYBOX: &str = "/bin/busybox";

pub fn digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    hash.as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).and_then(|()| packed.finish()).unwrap()
}

/// Bytes that do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&length.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// A tar file. Paths go in as they are, however hostile.
#[derive(Clone, Default)]
pub struct Layer(pub Vec<u8>);

impl Layer {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.file_with(path, 0o644, content)
    }

    pub fn file_with(self, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, mode, "", content.as_ref())
    }

    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, "", b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, 0o644, target, b"")
    }

    /// Gives the next entry a pax attribute.
    pub fn attribute(self, key: &str, value: &str) -> Self {
        let rest = format!(" {key}={value}\n");
        let length = (rest.len()..).find(|length| length.to_string().len() + rest.len() == *length).unwrap();
        self.entry(EntryType::XHeader, "pax", 0o644, "", format!("{length}{rest}").as_bytes())
    }

    pub fn entry(mut self, kind: EntryType, path: &str, mode: u32, target: &str, content: &[u8]) -> Self {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        let names = [
            (path, &mut fields.name, EntryType::GNULongName),
            (target, &mut fields.linkname, EntryType::GNULongLink),
        ];
        for (name, field, long) in names {
            match field.get_mut(..name.len()) {
                Some(field) => field.copy_from_slice(name.as_bytes()),
                None => self = self.entry(long, "long", 0, "", name.as_bytes()),
            }
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(MTIME);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.extend_from_slice(header.as_bytes());
        self.0.extend_from_slice(content);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }
}

/// An image in memory.
#[derive(Clone)]
pub struct TestImage {
    /// Each as it is shipped.
    pub layers: Vec<Vec<u8>>,
    pub config: Value,
}

impl TestImage {
    /// With gzipped layers. `settings` is the config's `config`: `Env`, `WorkingDir` and `User`.
    pub fn new(layers: impl IntoIterator<Item = Layer>, settings: Value) -> Self {
        let rootfs = json!({"type": "layers", "diff_ids": []});
        let config = json!({"os": "linux", "architecture": ARCH, "config": settings, "rootfs": rootfs});
        layers.into_iter().fold(Self { layers: Vec::new(), config }, |image, layer| image.with(layer, gzip))
    }

    /// One layer, and no settings.
    pub fn of(layer: Layer) -> Self {
        Self::new([layer], json!({}))
    }

    /// Adds a layer on top.
    pub fn with(self, layer: Layer, pack: fn(&[u8]) -> Vec<u8>) -> Self {
        self.with_tar(&[layer.0, vec![0; 1024]].concat(), pack)
    }

    pub fn with_tar(mut self, tar: &[u8], pack: fn(&[u8]) -> Vec<u8>) -> Self {
        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(tar).into());
        self.layers.push(pack(tar));
        self
    }

    pub fn id(&self) -> String {
        digest(self.config.to_string().as_bytes()).replace("sha256:", "")
    }

    pub fn manifest(&self) -> Vec<u8> {
        let kind = |layer: &[u8]| match layer {
            [0x1f, 0x8b, ..] => "application/vnd.oci.image.layer.v1.tar+gzip",
            [0x28, 0xb5, ..] => "application/vnd.oci.image.layer.v1.tar+zstd",
            _ => "application/vnd.oci.image.layer.v1.tar",
        };
        let config =
            descriptor("application/vnd.oci.image.config.v1+json", self.config.to_string().as_bytes());
        let layers = Vec::from_iter(self.layers.iter().map(|it| descriptor(kind(it), it)));
        json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers})
            .to_string()
            .into()
    }

    /// Its manifest, config and layers.
    pub fn blobs(&self) -> Vec<Vec<u8>> {
        [self.manifest(), self.config.to_string().into()].into_iter().chain(self.layers.clone()).collect()
    }

    /// Writes it as an OCI layout in `tree`, in place of any that was there, and gives its name.
    pub fn layout(&self, tree: &Tree, dir: &str) -> String {
        layout(tree, dir, &[("latest", self)])
    }
}

pub fn descriptor(kind: &str, blob: &[u8]) -> Value {
    json!({"mediaType": kind, "digest": digest(blob), "size": blob.len()})
}

pub fn blob_path(blob: &[u8]) -> String {
    format!("blobs/{}", digest(blob).replace(':', "/"))
}

/// Writes an OCI layout with these tags, and gives its name.
pub fn layout(tree: &Tree, dir: &str, images: &[(&str, &TestImage)]) -> String {
    let (dir, mut manifests) = (tree.mkdir(dir), Vec::new());
    for (tag, image) in images {
        image.blobs().iter().for_each(|blob| dir.write(blob_path(blob), blob));
        let mut entry = descriptor(MANIFEST, &image.manifest());
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        manifests.push(entry);
    }
    dir.write("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
    dir.write("index.json", json!({"schemaVersion": 2, "manifests": manifests}).to_string());
    format!("oci:{}", dir.root.display())
}

/// A whole system with no C library: Debian's static busybox in /bin. Without that, the test is reported as skipped.
pub fn busybox() -> Option<Layer> {
    let program = fs::read(BUSYBOX).ok().filter(|it| !it[..4096].windows(8).any(|it| it == b"ld-linux"));
    let Some(program) = program else {
        skip("busybox-static is not installed");
        return None;
    };
    let base = Layer::new().file_with("bin/busybox", 0o755, program);
    let base = base.file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\n").file("etc/group", "root:x:0:\n");
    let applets = Command::new(BUSYBOX).arg("--list").run().ok();
    let applets = applets.lines().filter(|it| *it != "busybox");
    Some(applets.fold(base, |layer, name| layer.symlink(&format!("bin/{name}"), "busybox")))
}

/// The name of Debian 12 with apt, git and pip, for this user to pull. `.ci/run setup` makes it; without that, the test
/// is reported as skipped.
pub fn debian(sandbox: &Sandbox) -> Option<String> {
    let (made, own) = (source("target/images/debian"), sandbox.outside.path("debian"));
    if !made.exists() {
        skip("there is no Debian image; `.ci/run setup` makes it");
        return None;
    }
    // The build directory may be private.
    let copy = r#"[ -e "$1" ] || cp -rl "$0/." "$1" || cp -rf "$0/." "$1""#;
    Command::new("sh").args(["-c", copy]).args([&made, &own]).run().ok();
    Some(format!("oci:{}", own.display()))
}

/// One user's images in a sandbox's own host.
pub struct Stored(pub Tree);

impl Stored {
    /// Those of the sandbox's user.
    pub fn of(sandbox: &Sandbox) -> Self {
        Self::of_user(sandbox, sandbox.outside.root.metadata().unwrap().uid())
    }

    pub fn of_user(sandbox: &Sandbox, uid: u32) -> Self {
        Self(Tree { root: sandbox.state().join(format!("images/{uid}")), owner: None })
    }

    pub fn tree(&self, id: &str) -> Tree {
        Tree { root: self.0.path("trees").join(id), owner: None }
    }

    /// How many names, trees, layers and scraps there are.
    pub fn counts(&self) -> [usize; 4] {
        let count = |dir| self.0.path(dir).read_dir().into_iter().flatten().flatten();
        ["names", "trees", "layers", "scraps"]
            .map(|dir| count(dir).filter(|it| it.path().extension().is_none()).count())
    }
}

/// Pulls an image, and gives its files in the store.
#[track_caller]
pub fn pulled(sandbox: &Sandbox, name: &str) -> Tree {
    let ran = sandbox.execctl(&["--json", "image", "pull", name]);
    ran.ok();
    Stored::of(sandbox).tree(ran.json()["pull_image"]["id"].as_str().unwrap())
}

/// The names of a user's images.
pub fn names(user: &impl Execctl) -> Vec<String> {
    user.ctl("image list").ok().lines().map(|line| line.split(' ').next().unwrap().into()).collect()
}
