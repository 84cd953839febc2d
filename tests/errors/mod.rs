//! Errors are produced through the real programs, and each one's `next` advice is followed until the call succeeds.
//!
//! The cases are in `cases/`, a paragraph each. A paragraph is one shell, in a new workspace of an ordinary user:
//!
//! | line | meaning |
//! | --- | --- |
//! | `$ COMMAND` | It must succeed. |
//! | `! COMMAND` | It must fail. If it says that it had no effect, the workspace must be as it was. |
//! | `> CODE: WORDS` | That failure's code, and words of its next move. A `$` or `~` must follow. |
//! | `> hint: WORDS` | The last success gave this advice. |
//! | `~` | The failure says that retrying is futile, and a retry fails in the same way. |
//! | `root` | The paragraph runs as root, with mounts of its own. |
//! | `needs PROGRAM` | The paragraph is skipped without that program. |
//!
//! `prelude.sh` has the shell's helpers.

mod script;

use crate::harness::*;

macro_rules! topics {
    ($($topic:ident)*) => {
        $(#[test]
        fn $topic() {
            script::follow(include_str!(concat!("cases/", stringify!($topic), ".txt")));
        })*
    };
}

topics!(
    backends branches clients commands editing files find grants history host lifecycle limits network policy protocol
);
