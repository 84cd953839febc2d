//! Refs by value, whether they are loose or packed. Each is named by the path that it has when it is loose.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use execd_proto::Result;
use execd_tree::path::{as_path, show};

use super::layout::{Part, place};
use super::sides::{NAME_COST, Sides, Three};
use super::{BY_HAND, Repository};
use crate::git::{MAX_POINTER, is_object_id};

const PACKED: &str = "packed-refs";
/// As many as git follows.
const MAX_SYMBOLIC_DEPTH: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Id(String),
    /// The name of another ref, from `refs/` on.
    Symbolic(PathBuf),
    Broken,
}

impl Value {
    pub fn parse(text: &[u8]) -> Self {
        match text.trim_ascii_end() {
            _ if text.len() as u64 > MAX_POINTER => Self::Broken,
            [b'r', b'e', b'f', b':', name @ ..] => Self::Symbolic(as_path(name.trim_ascii_start()).into()),
            id => object_id(id).map_or(Self::Broken, Self::Id),
        }
    }

    pub fn id(&self) -> Option<&str> {
        if let Self::Id(id) = self { Some(id) } else { None }
    }

    pub fn text(&self) -> Vec<u8> {
        match self {
            Self::Id(id) => format!("{id}\n").into(),
            Self::Symbolic(name) => [b"ref: ", name.as_os_str().as_encoded_bytes(), b"\n"].concat(),
            Self::Broken => Vec::new(),
        }
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Id(id) => f.write_str(short(id)),
            Self::Symbolic(name) => f.write_str(&show(name.strip_prefix("refs/heads").unwrap_or(name))),
            Self::Broken => f.write_str("no valid value"),
        }
    }
}

pub(super) fn object_id(hex: &[u8]) -> Option<String> {
    is_object_id(hex).then(|| String::from_utf8_lossy(hex).to_ascii_lowercase())
}

pub(super) fn short(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

pub(super) fn describe(value: &Option<Value>) -> String {
    value.as_ref().map_or("nothing".into(), Value::to_string)
}

/// The rules of git-check-ref-format(1). They also keep a name from leading out of `refs/`.
pub(super) fn is_ref_name(name: &Path) -> bool {
    let name = name.as_os_str().as_encoded_bytes();
    let is_part = |part: &[u8]| !part.is_empty() && !part.starts_with(b".") && !part.ends_with(b".lock");
    name.starts_with(b"refs/")
        && !name.ends_with(b".")
        && name.split(|byte| *byte == b'/').all(is_part)
        && !name.windows(2).any(|pair| pair == b".." || pair == b"@{")
        && !name.iter().any(|byte| byte.is_ascii_control() || b" ~^:?*[\\".contains(byte))
}

/// The name and id on a line of `packed-refs`.
fn packed_ref(line: &[u8]) -> Option<(&Path, &[u8])> {
    let (id, name) = line.trim_ascii_end().split_at(memchr::memchr(b' ', line.trim_ascii_end())?);
    Some((as_path(&name[1..]), id)).filter(|(name, id)| is_object_id(id) && is_ref_name(name))
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

/// One repository's refs, on all three sides.
pub(super) struct Refs<'a> {
    sides: &'a Sides<'a>,
    common: &'a Path,
    packed: OnceCell<Three<BTreeMap<PathBuf, Value>>>,
}

impl<'a> Refs<'a> {
    pub fn new(sides: &'a Sides<'a>, common: &'a Path) -> Self {
        Self { sides, common, packed: OnceCell::new() }
    }

    pub fn get(&self, path: &Path) -> Result<Three<Option<Value>>> {
        let is_changed = self.sides.is_changed(path) || self.sides.is_changed(&self.common.join(PACKED));
        let mut value = self.sides.read(path)?.map(|text| text.as_deref().map(Value::parse));
        let is_loose = value.source.is_some() && value.target.is_some() && value.base != Some(None);
        if let Some(name) =
            path.strip_prefix(self.common).ok().filter(|it| !is_loose && it.starts_with("refs"))
        {
            let packed = self.packed()?.map(|refs| refs.get(name).cloned());
            value.source = value.source.or(packed.source);
            value.target = value.target.or(packed.target);
            if value.base == Some(None) {
                value.base = if is_changed { packed.base } else { Some(value.source.clone()) };
            }
        }
        Ok(value)
    }

    /// The ref that a symbolic value names.
    pub fn named_by(&self, value: &Option<Value>) -> Option<PathBuf> {
        match value {
            Some(Value::Symbolic(name)) if is_ref_name(name) => Some(self.common.join(name)),
            _ => None,
        }
    }

    /// The object that `value` leads to, where `lookup` gives the value of each ref on the way.
    pub fn resolve(
        &self,
        mut value: Option<Value>,
        mut lookup: impl FnMut(&Path) -> Result<Option<Value>>,
    ) -> Result<Option<String>> {
        for _ in 0..MAX_SYMBOLIC_DEPTH {
            let Some(next) = self.named_by(&value) else { break };
            value = lookup(&next)?;
        }
        Ok(value.as_ref().and_then(Value::id).map(String::from))
    }

    /// The refs whose entries in `packed-refs` the source may have changed.
    pub fn repacked(&self) -> Result<BTreeSet<PathBuf>> {
        if !self.sides.is_changed(&self.common.join(PACKED)) {
            return Ok(BTreeSet::new());
        }
        let Three { base, source, target } = self.packed()?;
        let base = base.as_ref().unwrap_or(target);
        let names = base.keys().chain(source.keys()).filter(|name| base.get(*name) != source.get(*name));
        Ok(names.map(|name| self.common.join(name)).collect())
    }

    fn packed(&self) -> Result<&Three<BTreeMap<PathBuf, Value>>> {
        if let Some(packed) = self.packed.get() {
            return Ok(packed);
        }
        // Always from the base itself. A source that lies on the live workspace shows what the owner has packed since.
        let texts = self.sides.read_with(&self.common.join(PACKED), true)?;
        let counts = texts.map(|text| lines(text.as_deref().unwrap_or_default()).count());
        self.sides.spend((counts.base.unwrap_or(0) + counts.source + counts.target) * NAME_COST)?;
        let packed = texts.map(|text| {
            let refs = lines(text.as_deref().unwrap_or_default()).filter_map(packed_ref);
            refs.map(|(name, id)| (name.into(), Value::parse(id))).collect()
        });
        Ok(self.packed.get_or_init(|| packed))
    }
}

impl Repository<'_> {
    /// What a ref will be in the target.
    pub(super) fn merged_ref(&self, path: &Path) -> Result<Option<Value>> {
        self.decided.get(path).map_or_else(|| Ok(self.refs.get(path)?.target), |it| Ok(it.clone()))
    }

    /// Writes the decided values as loose refs, which outrank packed ones.
    pub(super) fn write_refs(&mut self) -> Result<()> {
        let mut unpacked = BTreeSet::new();
        for (path, value) in self.decided.clone() {
            let target = self.refs.get(&path)?.target;
            if value == target {
                continue;
            }
            if value == Some(Value::Broken) {
                self.refuse(
                    &path,
                    "it would hold no valid value",
                    "Set it with `git update-ref`, or remove it.",
                );
            } else if let Some(value) = value {
                if let Some(other) = target.is_none().then(|| self.clash(&path)).transpose()?.flatten() {
                    self.refuse(&path, format_args!("it cannot exist beside {}", show(&other)), BY_HAND);
                }
                self.writes.insert(path, Some(value.text()));
            } else {
                if self.sides.file(self.sides.merge.target, &path)?.is_some() {
                    self.writes.insert(path.clone(), None);
                }
                unpacked.extend(path.strip_prefix(self.common).map(PathBuf::from));
            }
        }
        if unpacked.is_empty() {
            return Ok(());
        }
        // Read even if it holds none of them, so that the caller notices if one is packed before the locks are taken.
        let path = self.common.join(PACKED);
        let old = self.sides.file(self.sides.merge.target, &path)?.unwrap_or_default();
        let mut is_kept = true;
        let kept = lines(&old).filter(|line| {
            // A line with `^` belongs to the tag before it.
            if !line.starts_with(b"^") {
                is_kept = packed_ref(line).is_none_or(|(name, _)| !unpacked.contains(name));
            }
            is_kept
        });
        let new = kept.collect::<Vec<_>>().concat();
        self.writes.extend((new != old).then_some((path, Some(new))));
        Ok(())
    }

    /// A ref above or beneath `path`. Git allows neither, since a name cannot be both a file and a directory.
    pub(super) fn clash(&self, path: &Path) -> Result<Option<PathBuf>> {
        let is_ref = |it: &Path| place(it).is_some_and(|it| it.part == Some(Part::Ref));
        let above = path.ancestors().skip(1).take_while(|it| is_ref(it)).map(PathBuf::from);
        let loose = self.sides.walk(self.sides.merge.target, path, is_ref)?.into_iter().map(|(path, _)| path);
        let name = path.strip_prefix(self.common).unwrap_or(path);
        let packed = self.refs.packed()?.target.range(name.to_owned()..).map(|(it, _)| it);
        let packed = packed.take_while(|it| it.starts_with(name)).map(|it| self.common.join(it));
        for other in above.chain(loose).chain(packed) {
            if self.merged_ref(&other)?.is_some() {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }
}
