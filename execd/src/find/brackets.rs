//! Brackets in a request's glob. Web frameworks name directories `[id]`, which a glob reads as an `i` or a `d`.

use execd_policy::globs::{Globs, Malformed};

/// The longest name in a directory.
const MAX_NAME: usize = 255;

/// The glob with each `[…]` that could be part of a name matching that text too.
pub(super) fn also_as_text(mut glob: &str) -> String {
    let mut both = String::new();
    while let Some(at) = glob.find(['[', '\\']) {
        both += &glob[..at];
        let rest = &glob[at..];
        let part;
        (part, glob) = rest.split_at(part_length(rest));
        if !part.starts_with('[')
            || !part.ends_with(']')
            || part.contains(['/', '\\', '*', '?', '{', '}', ','])
        {
            both += part;
            continue;
        }
        let text = part.replace('[', "\\[").replace(']', "\\]");
        // `[user-id]` is no class, since its range runs backwards.
        let is_class =
            !part.contains('-') || Globs::new([part].into_iter(), Malformed::StrictlyRefused).is_ok();
        both += &if is_class { format!("{{{part},{text}}}") } else { text };
    }
    both + glob
}

/// The length of the escape or the brackets that `glob` starts with. Brackets may nest, as in `[[...slug]]`.
fn part_length(glob: &str) -> usize {
    if let Some(escaped) = glob.strip_prefix('\\') {
        return 1 + escaped.chars().next().map_or(0, char::len_utf8);
    }
    // A `]` that comes first in a class does not end it.
    let first = if glob[1..].starts_with(['!', '^']) { 2 } else { 1 };
    let inside = first + usize::from(glob[first..].starts_with(']'));
    let mut depth = 1;
    let closes = |byte| {
        depth += i32::from(byte == b'[') - i32::from(byte == b']');
        depth == 0
    };
    let end = glob[inside..].bytes().take(MAX_NAME).position(closes).or_else(|| glob[inside..].find(']'));
    end.map_or(glob.len(), |end| inside + end + 1)
}
