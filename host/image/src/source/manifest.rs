//! The JSON of an image: from an index or an archive's list, by a manifest, to the config.

use std::collections::BTreeSet;

use execd_policy::image_name::is_hash;
use execd_proto::{Code, Error, Result};
use oci_spec::image::{ANNOTATION_REF_NAME, Arch, Descriptor, Os, Platform};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::local::Files;
use super::{Blob, Blobs, Layer};
use crate::Unpacked;
use crate::error::{flawed, too_large};
use crate::limits::{MAX_LAYERS, MAX_SETTINGS};
use crate::unpack::sha256;

/// Indexes within indexes.
const MAX_NESTING: usize = 4;

/// An index or a manifest. Many leave out the media type that should say which.
#[derive(Default, Deserialize)]
pub struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// An image in the `manifest.json` of a Docker archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Option<Vec<String>>,
}

/// Only what is used, so that no quirk elsewhere in a config fails a pull.
#[derive(Deserialize)]
struct Config {
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Settings>,
    rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<String>>,
}

pub struct Parts {
    config: Blob,
    layers: Vec<Blob>,
}

pub fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
        .map_err(|error| flawed(format_args!("cannot read its {what}: {error}")))
}

fn hash_in(digest: &str) -> Result<String> {
    let hash = digest.strip_prefix("sha256:").filter(|it| is_hash(it));
    hash.map(String::from).ok_or_else(|| {
        Error::new(
            Code::Unsupported,
            format_args!("{digest:?} is no SHA-256 digest"),
            "Use an image that has only those.",
        )
    })
}

fn blob(descriptor: &Descriptor) -> Result<Blob> {
    let hash = hash_in(descriptor.digest().as_ref())?;
    Ok(Blob { path: format!("blobs/sha256/{hash}"), digest: Some(hash), size: descriptor.size() })
}

fn other_platform(found: impl IntoIterator<Item = String>) -> Error {
    let found = Vec::from_iter(BTreeSet::from_iter(found)).join(", ");
    let message = format_args!("it is not for linux/{}, but for [{found}]", Arch::default());
    Error::new(Code::Unsupported, message, "Use an image that was built for this machine.")
}

/// The entry of an index that suits this machine best.
fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    let is_ours = |it: &Platform| *it.os() == Os::Linux && *it.architecture() == Arch::default();
    let rank = |entry: &Descriptor| match entry.platform() {
        // Any processor of the architecture has these variants.
        Some(it) if is_ours(it) && matches!(it.variant().as_deref(), None | Some("" | "v1" | "v8")) => {
            Some(0)
        }
        Some(it) => is_ours(it).then_some(2),
        None => Some(1),
    };
    let best = entries.iter().filter_map(|it| Some((rank(it)?, it))).min_by_key(|it| it.0);
    best.map(|it| it.1).ok_or_else(|| {
        let platforms = entries.iter().flat_map(|it| it.platform());
        other_platform(platforms.map(|it| format!("{}/{}", it.os(), it.architecture())))
    })
}

/// Goes down through indexes to a manifest.
pub fn follow(blobs: &dyn Blobs, mut document: Document) -> Result<Parts> {
    for _ in 0..=MAX_NESTING {
        document = match document {
            Document { manifests: Some(entries), .. } => {
                parse("manifest", &blobs.manifest(&blob(choose(&entries)?)?)?)?
            }
            Document { config: Some(config), layers, .. } => {
                let layers = layers.iter().flatten().map(blob).collect::<Result<_>>()?;
                return Ok(Parts { config: blob(&config)?, layers });
            }
            _ => {
                let next = "Push it again with a current tool.";
                return Err(Error::new(
                    Code::Unsupported,
                    "its manifest is not OCI's, nor Docker's schema 2",
                    next,
                ));
            }
        };
    }
    Err(flawed(format_args!("its indexes go more than {MAX_NESTING} deep")))
}

/// Without a tag, a layout must have one image, or one that is `latest`.
pub fn of_layout(files: &Files, tag: Option<&str>) -> Result<Parts> {
    let index = files.find("index.json")?.ok_or_else(|| {
        let next = "Give `oci:` an OCI layout, `docker-archive:` what `docker save` writes, and `dir:` a root's files.";
        Error::new(Code::WrongType, "it has no index of images", next)
    })?;
    let mut entries = parse::<Document>("index", &files.document(&index)?)?.manifests.unwrap_or_default();
    let tag_of = |it: &Descriptor| it.annotations().as_ref()?.get(ANNOTATION_REF_NAME).cloned();
    let tags = Vec::from_iter(BTreeSet::from_iter(entries.iter().filter_map(tag_of)));
    if let Some(wanted) =
        tag.or((!tags.is_empty()).then(|| if let [only] = &tags[..] { only } else { "latest" }))
    {
        entries.retain(|it| tag_of(it).is_some_and(|it| it == wanted));
    }
    let next = "Name one of them, as in `oci:DIR:TAG`.";
    match tag {
        Some(tag) if entries.is_empty() => {
            Err(Error::new(Code::NotFound, format_args!("it has no tag {tag:?}, but {tags:?}"), next))
        }
        None if entries.is_empty() && !tags.is_empty() => {
            Err(Error::new(Code::Ambiguous, format_args!("it has the tags {tags:?}"), next))
        }
        _ if entries.iter().filter(|it| it.platform().is_none()).count() > 1 => Err(Error::new(
            Code::Ambiguous,
            "it has several images",
            "Give each a tag of its own, and name one.",
        )),
        _ => follow(files, Document { manifests: Some(entries), ..Document::default() }),
    }
}

/// Docker writes `manifest.json` in both of its formats. An archive without one may hold a layout.
pub fn of_archive(files: &Files) -> Result<Parts> {
    let Some(list) = files.find("manifest.json")? else { return of_layout(files, None) };
    match &parse::<Vec<Saved>>("manifest.json", &files.document(&list)?)?[..] {
        [Saved { config, layers }] => {
            // Its name is its hash, with or without `.json`.
            let hash = config.trim_end_matches(".json").rsplit(['/', ':']).next().filter(|it| is_hash(it));
            let layers = layers.iter().flatten().map(|path| files.require(path)).collect::<Result<_>>()?;
            Ok(Parts { config: Blob { digest: hash.map(String::from), ..files.require(config)? }, layers })
        }
        all => Err(Error::new(
            Code::Ambiguous,
            format_args!("it has {} images", all.len()),
            "Save one image by itself.",
        )),
    }
}

/// Reads the config. Its hash is the image's id, as it is to Docker.
pub fn configure(blobs: &dyn Blobs, Parts { config, layers }: Parts) -> Result<(Unpacked, Vec<Layer>)> {
    if layers.len() > MAX_LAYERS {
        return Err(too_large(format_args!("it has more than {MAX_LAYERS} layers")));
    }
    let json = blobs.document(&config)?;
    let Config { os, architecture, config, rootfs } = parse("config", &json)?;
    let ours = [Os::Linux.to_string(), Arch::default().to_string()];
    let found = [os, architecture].map(Option::unwrap_or_default);
    if found.iter().zip(&ours).any(|(found, ours)| !found.is_empty() && found != ours) {
        return Err(other_platform([found.join("/")]));
    }
    let diff_ids: Vec<_> = rootfs.diff_ids.iter().flatten().map(|it| hash_in(it)).collect::<Result<_>>()?;
    if diff_ids.len() != layers.len() {
        return Err(flawed(format_args!(
            "its manifest has {} layers, and its config {}",
            layers.len(),
            diff_ids.len()
        )));
    }
    let Settings { env, working_dir, user } = config.unwrap_or_default();
    let variables = env.iter().flatten().filter_map(|it| it.split_once('=')).filter(|it| !it.0.is_empty());
    let image = Unpacked {
        id: sha256(&json),
        layers: diff_ids.clone(),
        bytes: 0,
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        workdir: working_dir.unwrap_or_default(),
        user: user.unwrap_or_default(),
    };
    if !image.is_sound() {
        return Err(too_large(format_args!(
            "its variables take more than {MAX_SETTINGS} bytes, or hold a zero byte"
        )));
    }
    Ok((image, layers.into_iter().zip(diff_ids).map(|(blob, diff_id)| Layer { blob, diff_id }).collect()))
}
