//! The three-way merge of one path. It is a pure function, and the same whichever way the changes go.

use super::FileState;

/// What a path held when two trees parted.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// Nothing.
    Absent,
    /// This.
    Was(FileState),
    /// It changed before it was recorded.
    Unknown,
}

/// What becomes of a path in the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It stays: the source has not changed it, or has the same.
    Keep,
    /// It becomes the source's.
    Take,
    /// It becomes a regular file that has something of each side.
    Combine {
        /// Its mode.
        mode: u32,
        /// Its content.
        content: Pick,
    },
    /// It cannot be merged, for this reason.
    Conflict(&'static str),
}

/// Where a combined file's content comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    /// The target.
    Target,
    /// The source.
    Source,
    /// A merge of their lines, which may yet conflict.
    Lines,
}

impl Origin {
    /// The entry, if there was one and it is known.
    pub fn state(&self) -> Option<&FileState> {
        if let Self::Was(state) = self { Some(state) } else { None }
    }

    /// Whether `now` is known to be the same.
    pub fn is_like(&self, now: Option<&FileState>) -> bool {
        *self != Self::Unknown && are_alike(self.state(), now)
    }
}

impl From<Option<FileState>> for Origin {
    fn from(state: Option<FileState>) -> Self {
        state.map_or(Self::Absent, Self::Was)
    }
}

fn are_alike(one: Option<&FileState>, other: Option<&FileState>) -> bool {
    one.zip(other).map_or(one.is_none() && other.is_none(), |(one, other)| one.is_like(other))
}

/// Merges the source's change of a path into the target.
pub fn merge(base: &Origin, target: Option<&FileState>, source: Option<&FileState>) -> Verdict {
    match (base, target, source) {
        _ if are_alike(target, source) || base.is_like(source) => Verdict::Keep,
        _ if base.is_like(target) => Verdict::Take,
        (Origin::Unknown, ..) => Verdict::Conflict("both sides changed it at about the same time"),
        (Origin::Absent, ..) => Verdict::Conflict("both sides added it"),
        (_, None, _) | (.., None) => Verdict::Conflict("one side deleted it, and the other changed it"),
        (Origin::Was(base), Some(target), Some(source)) => combine(base, target, source),
    }
}

fn combine(base: &FileState, target: &FileState, source: &FileState) -> Verdict {
    if ![base, target, source].iter().all(|it| it.is_file()) {
        return Verdict::Conflict("both sides changed it");
    }
    // Each bit that either side has flipped is flipped.
    let mode = base.mode ^ ((base.mode ^ target.mode) | (base.mode ^ source.mode));
    if ![target.mode, source.mode].contains(&mode) {
        return Verdict::Conflict("both sides changed its mode");
    }
    let content = match () {
        () if source.has_content_of(base) || source.has_content_of(target) => Pick::Target,
        () if target.has_content_of(base) => Pick::Source,
        () => Pick::Lines,
    };
    Verdict::Combine { mode, content }
}

#[cfg(test)]
mod tests {
    use execd_proto::FileKind;

    use super::*;

    #[test]
    fn a_path_is_judged_by_all_three_sides() {
        // A digit is a file's content, and a letter that content with another mode. `?` and `!` are two files that
        // were not read, `/` is a directory, and `-` is nothing.
        let file = |mode, content: &[u8], inode| {
            let kind = FileKind::File.into();
            Some(FileState { kind, mode, content: content.into(), inode, ..FileState::default() })
        };
        let state = |it: u8| match it {
            b'-' => None,
            b'/' => Some(FileState { kind: FileKind::Directory.into(), ..FileState::default() }),
            b'?' | b'!' => file(0o644, &[], it.into()),
            b'a'..=b'c' => file(0o755, &[it - b'a' + b'1'], 0),
            b'A' => file(0o600, b"1", 0),
            _ => file(0o644, &[it], 0),
        };
        let combine = |mode, content| Some(Verdict::Combine { mode, content });
        for (wanted, rows) in [
            (Some(Verdict::Keep), "111 122 1-- -22 --- u22 u-- 121 1-1 -2- ///"),
            (Some(Verdict::Take), "112 11- --2 ??2 ??- 11a 11/ //1"),
            (combine(0o644, Pick::Lines), "132 ?!2"),
            (combine(0o755, Pick::Lines), "1c2 13b"),
            (combine(0o755, Pick::Source), "1a2"),
            (combine(0o755, Pick::Target), "12a 12b"),
            (None, "13- 1-2 -32 u12 u1- u-2 ?!- 1/2 /12 1Aa"),
        ] {
            for row in rows.split(' ') {
                let [base, target, source] = *row.as_bytes() else { panic!("{row}") };
                let base = if base == b'u' { Origin::Unknown } else { state(base).into() };
                let verdict = merge(&base, state(target).as_ref(), state(source).as_ref());
                assert_eq!(Some(verdict).filter(|it| !matches!(it, Verdict::Conflict(_))), wanted, "{row}");
            }
        }
    }
}
