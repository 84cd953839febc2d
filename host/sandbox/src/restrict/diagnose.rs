//! Why this machine refuses namespaces, and the exact ways out.

use std::io;

use execd_proto::{Code, Error, Retry};

// Through a link, which `cargo package` replaces with the file.
const PROFILE: &str = include_str!("../apparmor.profile");
/// The program that the shipped profile names.
const PACKAGED: &str = "/usr/bin/execctl";
const OR_LANDLOCK: &str = "or pass `--backend landlock`, which needs no namespaces but offers less.";

/// What the machine's sysctls and this process's status say.
#[derive(Default)]
struct Settings {
    none_allowed: bool,
    only_privileged: bool,
    needs_profile: bool,
    filtered: bool,
}

impl Settings {
    fn read() -> Self {
        let says = |path, line| std::fs::read_to_string(path).is_ok_and(|it| it.lines().any(|it| it == line));
        Self {
            none_allowed: says("/proc/sys/user/max_user_namespaces", "0"),
            only_privileged: says("/proc/sys/kernel/unprivileged_userns_clone", "0"),
            needs_profile: says("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1"),
            filtered: says("/proc/self/status", "Seccomp:\t2"),
        }
    }

    /// The likely cause of `error`, and its cure.
    fn explain(&self, error: &io::Error, program: &str) -> (&'static str, String) {
        let sysctl = |setting| format!("Have root run `sysctl {setting}`");
        match error.raw_os_error() {
            _ if self.none_allowed => {
                ("user.max_user_namespaces is 0", sysctl("user.max_user_namespaces=15000"))
            }
            Some(libc::ENOSPC | libc::EUSERS) => (
                "a limit on namespaces is reached",
                "Have root raise the lowest limit that `sysctl user` lists, also outside any container"
                    .into(),
            ),
            Some(libc::EINVAL) => ("the kernel lacks them", "Boot a kernel with CONFIG_USER_NS".into()),
            _ if self.only_privileged => {
                ("kernel.unprivileged_userns_clone is 0", sysctl("kernel.unprivileged_userns_clone=1"))
            }
            _ if self.filtered => ("a seccomp filter, such as a container's, forbids them", container()),
            _ if self.needs_profile => (
                "AppArmor gives their capabilities only to programs with a profile",
                format!("Run `{}`", install_profile(program)),
            ),
            _ => (
                "a security module or a chroot forbids them",
                "Use a host that root runs with `execctl serve`".into(),
            ),
        }
    }
}

fn container() -> String {
    let options = ["seccomp", "apparmor", "systempaths"].map(|it| format!("--security-opt {it}=unconfined"));
    format!("Start the container with `{}`, which weakens its own walls", options.join(" "))
}

/// One shell command that installs and loads the profile, for the program at this path.
fn install_profile(program: &str) -> String {
    // To AppArmor the path is a pattern. `?` stands for any byte that could mean more, there or to the shell.
    let plain =
        |byte: u8| if byte.is_ascii_alphanumeric() || b"/._-+ ".contains(&byte) { byte.into() } else { '?' };
    let pattern: String = program.bytes().map(plain).collect();
    // Each place has a profile of its own, so that none replaces another.
    let name = match program {
        PACKAGED => "execctl".into(),
        _ => format!("execctl-{}", &blake3::hash(program.as_bytes()).to_hex()[..8]),
    };
    let lines = PROFILE.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines = lines.map(|it| it.replace(&format!("execctl {PACKAGED}"), &format!("{name} \"{pattern}\"")));
    let (words, file) =
        (lines.map(|it| format!("'{it}'")).collect::<Vec<_>>(), format!("/etc/apparmor.d/{name}"));
    format!(
        "printf '%s\\n' {} | sudo tee {file} >/dev/null && sudo apparmor_parser -r {file}",
        words.join(" ")
    )
}

pub fn no_namespaces(error: io::Error) -> Error {
    let program = std::env::current_exe().map_or(PACKAGED.into(), |it| it.to_string_lossy().into_owned());
    let (cause, cure) = Settings::read().explain(&error, &program);
    refusal(format!("this machine does not let execd make namespaces: {cause} ({error})"), cure)
}

/// The kernel mounts a new /proc only where all of the old one can be seen.
pub fn no_proc(error: io::Error) -> Error {
    if error.raw_os_error() != Some(libc::EPERM) {
        return no_namespaces(error);
    }
    let cause = "parts of the machine's are covered, as they are in a container";
    refusal(format!("this machine does not let execd mount a /proc: {cause} ({error})"), container())
}

fn refusal(message: String, cure: String) -> Error {
    Error::new(Code::Unsupported, message, format_args!("{cure}; {OR_LANDLOCK}"))
        .with_retry(Retry::AfterChange)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_has_its_own_cure() {
        let none = Settings::default;
        for (settings, errno, cure) in [
            (Settings { none_allowed: true, ..none() }, libc::ENOSPC, "user.max_user_namespaces=15000"),
            (Settings { needs_profile: true, ..none() }, libc::ENOSPC, "raise the lowest limit"),
            (Settings { only_privileged: true, ..none() }, libc::EPERM, "unprivileged_userns_clone=1"),
            (
                Settings { needs_profile: true, ..none() },
                libc::EACCES,
                "apparmor_parser -r /etc/apparmor.d/execctl`",
            ),
            (Settings { needs_profile: true, filtered: true, ..none() }, libc::EPERM, "seccomp=unconfined"),
            (none(), libc::EPERM, "execctl serve"),
        ] {
            let (_, said) = settings.explain(&io::Error::from_raw_os_error(errno), PACKAGED);
            assert!(said.contains(cure), "{said}");
        }
    }

    #[test]
    fn the_profile_names_the_program_wherever_it_is() {
        let command = install_profile("/home/o'b $(x)/bin/{execctl}");
        let (print, _) = command.split_once(" | sudo").unwrap();
        let printed = std::process::Command::new("sh").args(["-c", print]).output().unwrap().stdout;
        let printed = String::from_utf8(printed).unwrap();
        let profile = " \"/home/o?b ??x?/bin/?execctl?\" flags=(unconfined) {\nuserns,\n";
        assert!(printed.contains(profile), "{printed}");
        assert!(printed.starts_with("abi <abi/4.0>,\n") && !printed.contains(PACKAGED));
    }
}
