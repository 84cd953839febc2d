//! The walls of an execd without a host. Only Landlock's are its own, and it can see what is behind those.

use std::path::Path;

use execd_proto::suspect::Cause;
use execd_proto::text::{shell_word, show_path};
use execd_proto::{Suspect, Wall, WallKind};
use rustix::fs::{Access, access};

pub(super) fn wall(suspect: &Suspect) -> Option<Wall> {
    let (subject, path) = (&suspect.subject, Path::new(&suspect.subject));
    let closed = |verb: &str, first: &str| {
        let (shown, word) = (show_path(subject), shell_word(subject));
        (
            WallKind::Protected,
            format!("commands may not {verb} {shown}; {first}start execd with --allow-{verb} {word}."),
        )
    };
    let (kind, message) = match suspect.cause() {
        Cause::Variable if suspect.withheld => (
            WallKind::Variable,
            format!("your variable {subject} is not passed to commands; set it in `env`."),
        ),
        _ if suspect.guess => return None,
        Cause::Unreadable => closed("read", ""),
        Cause::Unwritable if !may_change(path) => return None,
        Cause::Unwritable => closed("write", if path.exists() { "" } else { "create it, and " }),
        _ => return None,
    };
    Some(Wall { kind: kind.into(), subject: subject.clone(), message, grant: None })
}

/// Whether only Landlock is in the way, which access(2) does not ask.
fn may_change(path: &Path) -> bool {
    path.ancestors().find(|it| it.exists()).is_some_and(|it| access(it, Access::WRITE_OK).is_ok())
}
