//! `execctl agent`. The agents are shell lines, except in `real`.

mod asking;
mod branches;
mod profiles;
mod real;
mod steps;

use crate::harness::*;

/// An agent that runs each line that it is told, and then prints one line: what that printed. `tool NAME LINE` runs a line
/// between its hooks.
const PUPPET: &str = r#"
command = ["sh", "-c", '''
hook() { printf '{"tool_name": "%s", "tool_use_id": "toolu_1", "tool_input": {"command": "%s"}}' "$2" "$3" | execctl hook $1; }
tool() { hook before "$@"; if sh -c "$2"; then hook after "$@"; else hook failed "$@"; fi; }
echo ready
while read -r line; do echo $(eval "$line" 2>&1); done
''']
hooks = { before_tools = true, shell_tools = ["Bash"] }
"#;

fn install(sandbox: &Sandbox, name: &str, profile: &str) {
    sandbox.home.write(format!(".config/execd/agents/{name}.toml"), profile);
}

struct Puppet(Child);

impl Puppet {
    #[track_caller]
    fn start(sandbox: &Sandbox, flags: &str) -> Self {
        install(sandbox, "puppet", PUPPET);
        Self(first_line(sandbox.client().words("agent puppet").words(flags).stdin(Stdio::piped())).0)
    }

    #[track_caller]
    fn does(&mut self, line: &str) -> String {
        self.0.tell(line);
        self.0.line()
    }

    /// Lets it exit, and gives what execctl said.
    #[track_caller]
    fn ends(self) -> String {
        let ran = finish(self.0);
        ran.ok();
        ran.stderr
    }
}

/// The names of the undecided branches.
fn kept(sandbox: &Sandbox) -> String {
    let list = sandbox.ctl("branch list").ok();
    Vec::from_iter(list.lines().filter_map(|line| line.split(' ').next())).join(" ")
}
