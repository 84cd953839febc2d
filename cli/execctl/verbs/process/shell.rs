//! How to start the caller's shell with a prompt that says where it is.

use std::ffi::OsString;
use std::path::PathBuf;

use execd_proto::text::is_name_char;

use crate::target;

/// Runs after bash's own files have set their prompt.
const BASH_PROMPT: &str = r#"[[ $PS1 == *EXECD_PROMPT* ]] || PS1='${EXECD_PROMPT}'$PS1"#;
const FISH_PROMPT: &str =
    "functions -c fish_prompt plain_prompt; function fish_prompt; echo -n $EXECD_PROMPT; plain_prompt; end";
/// An image may lack the caller's shell.
const IMAGES_OWN: &str = "SHELL=$(command -v bash || echo /bin/sh); export SHELL; exec $SHELL";

/// The command and its variables.
pub fn command(workspace: &str, branch: &str, in_image: bool) -> (Vec<OsString>, Vec<(String, String)>) {
    let path =
        PathBuf::from(std::env::var_os("SHELL").filter(|it| !it.is_empty()).unwrap_or("/bin/sh".into()));
    let name = path.file_name().unwrap_or_default();
    // A shell expands its prompt, so that holds nothing but a name's characters. An unnamed workspace's hash is left out.
    let workspace = workspace.split('+').next().unwrap_or_default();
    let plain = |name: &str| name.replace(|it| !is_name_char(it) && it != '/', "?");
    let at = if branch.is_empty() { "" } else { "@" };
    let label = format!("(execd {}{at}{}) ", plain(workspace), plain(branch));
    if in_image {
        let env =
            [("PS1", format!("{label}# ")), ("PROMPT_COMMAND", BASH_PROMPT.into()), ("EXECD_PROMPT", label)];
        return (
            ["/bin/sh", "-c", IMAGES_OWN].map(OsString::from).into(),
            env.map(|(name, it)| (name.into(), it)).into(),
        );
    }
    let (flags, prompt): (&[&str], _) = match name.to_str() {
        Some("bash") => (&[], Some(("PROMPT_COMMAND", BASH_PROMPT.into()))),
        // The private home has no .zshrc, so zsh would start its wizard for new users.
        Some("zsh") => (&["-f"], Some(("PS1", format!("{label}%~ %# ")))),
        Some("fish") => (&["-C", FISH_PROMPT], None),
        _ => (&[], Some(("PS1", format!("{label}$ ")))),
    };
    // Another machine may keep the same shell elsewhere.
    let program = if target::is_remote() { name } else { path.as_os_str() };
    let env =
        [("SHELL", program.to_string_lossy().into()), ("EXECD_PROMPT", label)].into_iter().chain(prompt);
    let words = [program.into()].into_iter().chain(flags.iter().map(OsString::from));
    (words.collect(), env.map(|(name, value)| (name.into(), value)).collect())
}
