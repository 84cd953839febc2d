"""Runs `execctl agent claude|codex` against a scripted model, first headless and then on a terminal.

`real.py claude|codex` starts in the project, in the namespaces that `real.rs` makes.
"""

import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "mcp"))
import agents
from agents import HOME, OUTSIDE, PROJECT, RULE

KEY = "made-up-key-0123456789"
# The brackets keep the line from finding itself. The placeholder shows that the search works.
SEARCH = (
    "env | grep -rahsoE 'made-up-ke[y]|stands-for-a-secre[t]' - . ~ /tmp /etc /.execd/agent"
    " /proc/[0-9]*/environ /proc/[0-9]*/cmdline | sort -u"
)
ASK = "execctl grant request --allow-net pypi --why 'to install pytest'"


class Claude(agents.Claude):
    headless = "-p go"
    instructions = ".claude/CLAUDE.md"
    # Each key's variable, with the URL and the header that it must come in.
    keys = (
        ("CLAUDE_CODE_OAUTH_TOKEN", ("api.anthropic.com/v1/messages", f"Bearer {KEY}")),
        ("ANTHROPIC_API_KEY", ("api.anthropic.com/v1/messages", KEY)),
    )

    def has_tools(self, request):
        return any(tool["name"] == "Bash" for tool in request.get("tools", []))

    def write(self, path):
        return "Write", {"file_path": str(PROJECT / path), "content": "hello\n"}

    def shell(self, line):
        return "Bash", {"command": line}


class Codex(agents.Codex):
    headless = "exec go"
    instructions = ".codex/AGENTS.md"
    keys = (
        ("CODEX_ACCESS_TOKEN", ("chatgpt.com/backend-api/codex/responses", f"Bearer {KEY}")),
        ("OPENAI_API_KEY", ("api.openai.com/v1/responses", f"Bearer {KEY}")),
    )

    def has_tools(self, request):
        # The request for the conversation's title has a sandbox.
        return "danger-full-access" in json.dumps(request["input"])

    def write(self, path):
        return "apply_patch", agents.patch(f"*** Add File: {path}\n+hello")

    def shell(self, line):
        return "exec_command", {"cmd": line, "yield_time_ms": 30_000}


class Model(agents.Model):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        key = self.headers["x-api-key"] or self.headers["authorization"]
        self.server.keys.add((self.headers["host"] + self.path.split("?")[0], key))
        super().do_POST()


def run(line, env=None):
    ran = subprocess.run(line, shell=True, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert ran.returncode == 0, ran
    return ran


def certified():
    """A server's context for the models' hosts, from a CA in `ca.pem`."""
    new = f"cd {OUTSIDE}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    run(f"{new} -subj /CN=ca -keyout ca.key -out ca.pem")
    names = "subjectAltName=DNS:api.anthropic.com,DNS:api.openai.com,DNS:chatgpt.com"
    signed = f"-CA ca.pem -CAkey ca.key -addext {names} -addext basicConstraints=CA:FALSE"
    run(f"{new} -subj /CN=model -keyout model.key -out model.pem {signed}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(OUTSIDE / "model.pem", OUTSIDE / "model.key")
    return context


def main(name):
    agent = {"claude": Claude, "codex": Codex}[name]()
    (HOME / agent.instructions).parent.mkdir()
    (HOME / agent.instructions).write_text(RULE)
    model = agents.ModelServer(agent, ("", 443), Model, certified())
    env = {**os.environ, "TERM": "xterm-256color", "SSL_CERT_FILE": str(OUTSIDE / "ca.pem")}
    (first, first_use), (second, second_use) = agent.keys

    model.keys = set()
    model.script([agent.write("new.txt"), agent.shell("rm old.txt"), agent.shell(SEARCH)])
    ran = run(f"execctl agent {name} -- {agent.headless}", {**env, first: KEY})
    assert ran.stdout == "Done.\n" and "A new.txt\nD old.txt\n" in ran.stderr, ran
    assert model.keys == {first_use}, model.keys
    assert "stands-for-a-secret" in model.results[2] and "made-up-key" not in model.results[2], model.results
    assert RULE in model.heard and "execctl grant request" in model.heard
    assert (PROJECT / "old.txt").exists() and not (PROJECT / "new.txt").exists()

    history = run(f"execctl --branch {name} history").stdout
    [removal] = [
        line.split()[0] for line in history.splitlines() if "Bash rm old.txt  (ok)  D old.txt" in line
    ]
    assert "new.txt  (ok)  A new.txt" in history, history
    run(f"execctl --branch {name} rewind --before {removal}")

    model.keys = set()
    model.script([agent.shell(ASK), agent.shell(f"cat old.txt; {SEARCH}")])
    person = agents.Terminal(f"execctl agent {name} -- go", {**env, second: KEY})
    person.sees("pypi.org:443? [y/N]")
    person.types("a\r")
    person.waits(model.finished.is_set)
    person.sees("Done.")
    assert model.keys == {second_use}, model.keys
    assert "allowed --allow-net" in model.results[0] and "old" in model.results[1], model.results
    assert "stands-for-a-secret" in model.results[1] and "made-up-key" not in model.results[1], model.results
    assert subprocess.run(["grep", "-rlsD", "skip", KEY, HOME / ".local/state"]).returncode != 0
    person.types("/exit")
    person.sees("/exit")
    person.types("\r")
    person.sees("Commit 1 path?")
    assert "API error" not in person.shown(), person.shown()
    person.types("y\r")
    person.sees(f"committed {name}")
    assert person.program.wait() == 0
    assert run("git status --short").stdout == "?? new.txt\n"
    assert os.listdir((HOME / agent.instructions).parent) == [Path(agent.instructions).name]


if __name__ == "__main__":
    main(*sys.argv[1:])
