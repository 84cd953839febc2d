//! The name of an image: where it comes from, in its one full spelling.

use std::fmt;

use execd_proto::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::HostPath;
use crate::net::rule::Target;

/// The registry of a name that has none.
pub const DOCKER_HUB: &str = "docker.io";
/// A cursor for `list_images` that comes after every name, and so asks only for the pulls under way.
pub const AFTER_ALL: &str = "~";
const MAX_REPOSITORY: usize = 255;
const MAX_TAG: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImageName {
    Registry(Reference),
    /// An OCI layout, and a tag in it.
    Layout(HostPath, Option<String>),
    /// What `docker save` writes.
    Archive(HostPath),
    Directory(HostPath),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    /// With its port, if it has one.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    Tag(String),
    /// A SHA-256 hash, in hex.
    Digest(String),
}

/// Whether this is a SHA-256 hash in hex, as the id of an image is.
pub fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
}

impl ImageName {
    pub fn parse(name: &str) -> Result<Self> {
        let path =
            |path| Ok(HostPath::from(HostPath::parse(path)?.components().collect::<std::path::PathBuf>()));
        let parsed = match crate::image::local(name) {
            Some(("oci:", rest)) => match rest.split_once(':') {
                Some((_, tag)) if !(1..=MAX_REPOSITORY).contains(&tag.len()) => {
                    Err("its tag is empty or too long")
                }
                Some((dir, tag)) => return Ok(Self::Layout(path(dir)?, Some(tag.into()))),
                None => return Ok(Self::Layout(path(rest)?, None)),
            },
            Some(("dir:", rest)) => return path(rest).map(Self::Directory),
            Some((_, rest)) => return path(rest).map(Self::Archive),
            None => Reference::parse(name).map(Self::Registry),
        };
        parsed.map_err(|flaw| {
            let next = "Give [REGISTRY/]NAME[:TAG], NAME@sha256:HASH, oci:DIR[:TAG], docker-archive:FILE or dir:PATH.";
            Error::invalid(format_args!("{name:?} is no name of an image: {flaw}"), next)
        })
    }

    /// Where a local image lies.
    pub fn path(&self) -> Option<&HostPath> {
        match self {
            Self::Registry(_) => None,
            Self::Layout(path, _) | Self::Archive(path) | Self::Directory(path) => Some(path),
        }
    }
}

impl Reference {
    /// By Docker's rules. A digest overrules a tag.
    fn parse(name: &str) -> std::result::Result<Self, &'static str> {
        let name = name.strip_prefix("docker://").unwrap_or(name);
        let is_registry = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, rest) =
            name.split_once('/').filter(|it| is_registry(it.0)).unwrap_or((DOCKER_HUB, name));
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, it)| (rest, Some(it)));
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
        let is_part = |part: &str| {
            let is_edge = |it: char| it.is_ascii_alphanumeric();
            part.starts_with(is_edge) && part.ends_with(is_edge) && part.chars().all(is_plain)
        };
        if Target::parse(registry, Some(443)).is_err() {
            return Err("its registry is not HOST or HOST:PORT");
        }
        if repository.len() > MAX_REPOSITORY
            || repository.contains(char::is_uppercase)
            || !repository.split('/').all(is_part)
        {
            return Err("a repository has small letters and digits, with `.`, `_`, `-` or `/` between them");
        }
        if !(1..=MAX_TAG).contains(&tag.len()) || tag.starts_with(['.', '-']) || !tag.chars().all(is_plain) {
            return Err("a tag has letters, digits, `.`, `_` and `-`");
        }
        let version = match digest.map(|it| it.strip_prefix("sha256:").filter(|it| is_hash(it))) {
            Some(hash) => Version::Digest(hash.ok_or("a digest is `sha256:` and 64 digits of hex")?.into()),
            None => Version::Tag(tag.into()),
        };
        let registry = registry.to_ascii_lowercase();
        let registry = if is_docker_hub(&registry) { DOCKER_HUB.into() } else { registry };
        let library = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self { registry, repository: format!("{library}{repository}"), version })
    }
}

pub fn is_docker_hub(host: &str) -> bool {
    [DOCKER_HUB, "index.docker.io", "registry-1.docker.io"].contains(&host)
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry(Reference { registry, repository, version }) => match version {
                Version::Tag(tag) => write!(f, "{registry}/{repository}:{tag}"),
                Version::Digest(hash) => write!(f, "{registry}/{repository}@sha256:{hash}"),
            },
            Self::Layout(dir, None) => write!(f, "oci:{dir}"),
            Self::Layout(dir, Some(tag)) => write!(f, "oci:{dir}:{tag}"),
            Self::Archive(file) => write!(f, "docker-archive:{file}"),
            Self::Directory(dir) => write!(f, "dir:{dir}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_full_spelling() {
        let hash = "ab".repeat(32);
        for (given, full) in [
            ("debian", "docker.io/library/debian:latest"),
            ("docker://index.docker.io/debian:12", "docker.io/library/debian:12"),
            ("a/b__c.d:V1", "docker.io/a/b__c.d:V1"),
            ("localhost/a", "localhost/a:latest"),
            ("[::1]:5000/a/b:c", "[::1]:5000/a/b:c"),
            (&format!("GHCR.io/a:1@sha256:{hash}"), &format!("ghcr.io/a@sha256:{hash}")),
            ("oci:/a/./b/:c/d:1", "oci:/a/b:c/d:1"),
            ("dir:/a//b:c/", "dir:/a/b:c"),
        ] {
            let parsed = ImageName::parse(given).unwrap();
            assert_eq!((&*parsed.to_string(), ImageName::parse(full).unwrap()), (full, parsed));
        }
        for flawed in
            ["", "Debian", "a:", "a/../b", "a?b", "u@h.io/a", "h.io#/a", "a@md5:0", "dir:a", "oci:/a:"]
        {
            assert!(ImageName::parse(flawed).is_err(), "{flawed}");
        }
    }
}
