//! The variables that a command missed.

use execd_proto::Suspect;
use execd_proto::suspect::Cause;

use super::{Evidence, suspect};

pub(super) const SSH_AGENT: &str = "SSH_AUTH_SOCK";

/// What follows a name that is surely a variable's.
const UNSET: [&str; 5] =
    [": unbound variable", ": parameter not set", ": parameter null", " is not set", " must be set"];
/// In lower case: a line that speaks of the environment.
const ENVIRONMENT: [&str; 7] =
    ["environment", "env var", "envvar", "env_var", "process.env", "getenv", "environ["];
/// In lower case: a line that speaks of a lack. A compiler's `undefined` and `not defined` are not among them.
const LACK: [&str; 14] = [
    "not set",
    "unset",
    "unbound",
    "parameter null",
    "be set",
    "please set",
    "missing",
    "required",
    "is empty",
    "not provided",
    "not configured",
    "not specified",
    "keyerror",
    "notpresent",
];
/// The same, but only beside a word of the environment.
const VAGUE_LACK: [&str; 7] =
    ["not defined", "undefined", "not found", "no value", "set the ", "setting the ", "provide "];
/// A shell sets these by itself.
const SHELLS: [&str; 6] = ["PWD", "OLDPWD", "SHLVL", "SHELL", "HOSTNAME", "COLUMNS"];
const MAX_NAMES: usize = 16;

pub(super) fn suspects(Evidence { started, text, .. }: &Evidence) -> Vec<Suspect> {
    let arguments = started.arguments.join(" ");
    let is_withheld = |name: &str| started.withheld.iter().any(|it| it == name);
    let is_unset = |name: &str| {
        // A proxy's variables are the cell's own.
        let is_managed = SHELLS.contains(&name) || name.ends_with("_PROXY");
        !started.variables.contains(name) && !is_managed && !arguments.contains(&format!("{name}="))
    };
    // Python's KeyError says nothing of where the key was missing, but its traceback does.
    let in_environ = ["<frozen os>", "/os.py"].iter().any(|it| text.contains(it));
    let mut found = Vec::new();
    for line in text.lines().rev() {
        let lower = line.to_ascii_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|it| lower.contains(it));
        let of_environment = says(&ENVIRONMENT) || (in_environ && line.starts_with("KeyError"));
        let is_of_a_lack = says(&LACK) || (of_environment && says(&VAGUE_LACK));
        if !is_of_a_lack {
            continue;
        }
        for (before, name, after) in names(line).filter(|(_, name, _)| is_unset(name)) {
            let is_marked = name.contains('_')
                || before.ends_with(['\'', '"', '`', '$'])
                || before.ends_with("variable ");
            let is_sure = (of_environment && is_marked) || UNSET.iter().any(|it| after.starts_with(it));
            // A guess counts for nothing unless the caller has the variable.
            if is_sure || (is_withheld(name) && !lower.contains("keyerror") && !lower.contains("assert")) {
                found.push((name, !is_sure));
            }
        }
    }
    for (before, name, after) in names(&arguments) {
        let is_expanded =
            before.ends_with('$') || (before.ends_with("${") && !after.starts_with([':', '-', '+']));
        let is_asked = before.ends_with("printenv ") || before.ends_with("process.env.");
        found.extend(
            ((is_expanded || is_asked) && is_unset(name) && is_withheld(name)).then_some((name, true)),
        );
    }
    found.sort_by_key(|(_, guess)| *guess);
    let variable = |(name, guess): (&str, bool)| Suspect {
        withheld: is_withheld(name),
        ..suspect(Cause::Variable, name, guess)
    };
    let mut suspects: Vec<_> = found.into_iter().take(MAX_NAMES).map(variable).collect();

    // ssh names neither the variable nor its socket.
    let misses_agent = ["connection to your authentication agent", "Error connecting to agent"]
        .iter()
        .any(|it| text.contains(it));
    if (misses_agent || text.contains("Permission denied (publickey"))
        && !started.ssh_agent.as_ref().is_some_and(|it| it.exists())
    {
        let withheld = started.ssh_agent.is_some() || is_withheld(SSH_AGENT);
        suspects.push(Suspect { withheld, ..suspect(Cause::Variable, SSH_AGENT, !misses_agent) });
    }
    suspects
}

/// The words in upper case, each with the text before and after it.
fn names(text: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    let mut at = 0;
    text.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter_map(move |piece| {
        let (start, name) = (at, piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
        at += piece.len();
        let is_upper =
            name.starts_with(|c: char| c.is_ascii_uppercase()) && !name.contains(char::is_lowercase);
        (is_upper && name.len() > 1).then(|| (&text[..start], name, &text[start + name.len()..]))
    })
}
