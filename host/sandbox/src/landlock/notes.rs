//! What `hello` says of this backend: the walls that this kernel gives, and where they fall short.

use execd_policy::ResolvedPolicy;
use landlock::ABI;

use super::dirs::Dirs;
use crate::user::User;

/// The protections, and the notes.
pub fn describe(abi: ABI, policy: &ResolvedPolicy, user: &User, dirs: &Dirs) -> (Vec<String>, Vec<String>) {
    let mut protections = vec!["no_capabilities".into(), "seccomp".into()];
    protections.extend(crate::restrict::landlock::protections(abi));
    let notes = [
        (true, "There is no network, not even loopback."),
        (true, "/tmp is closed: use $TMPDIR. /dev/shm is shared with the machine, and cannot be listed."),
        (true, "Toolchains are read-only, and $HOME is not at the real home's path."),
        (true, "Commands can see that any file or process of the machine exists, and its command line."),
        (true, "Commands cannot set extended attributes, use System V IPC or make user namespaces."),
        (true, "Changes of mode, owner and times go through execd, and can fail with EINTR."),
        (!policy.writable_git_config, "Git's hooks and config are not protected from commands."),
        (!dirs.home_lasts(), "The home lasts only until the workspace stops."),
        (scopes_signals(abi), "One command cannot signal another: use the `kill` or `signal` action."),
        (
            !scopes_signals(abi),
            "Landlock before version 6 cannot confine signals, so execd checks each, and kill(2) can fail with EINTR.",
        ),
        (
            !scopes_sockets(abi),
            "Landlock before version 9 cannot confine Unix sockets, so commands get none but connected pairs.",
        ),
        (
            user.is_root(),
            "Commands run as uid 0 without capabilities, and can read root's private files in /usr, /opt and /proc.",
        ),
    ];
    (protections, notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into()).collect())
}

/// Whether the kernel keeps signals inside a domain.
pub fn scopes_signals(abi: ABI) -> bool {
    abi >= ABI::V6
}

/// Whether the kernel keeps a domain from the Unix sockets of outside servers.
pub fn scopes_sockets(abi: ABI) -> bool {
    abi >= ABI::V9
}
