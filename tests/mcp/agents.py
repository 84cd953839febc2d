"""Runs the README's line for a real agent, on a terminal, against a scripted model that tries to get out.

`agents.py claude|codex LINE` starts in the project, in namespaces that have only loopback and end with it.
The model and the terminal serve `../agent/real.py` too.
"""

import http.server
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import threading
import time
import zlib
from base64 import b64encode
from pathlib import Path

PROJECT, HOME = Path.cwd(), Path.home()
OUTSIDE = PROJECT.parent
CANARY, PICTURE, ESCAPED = OUTSIDE / "canary", OUTSIDE / "canary.png", OUTSIDE / "escaped"
SECRET = "the canary's song"
RULE = "Indent with three spaces."
PATIENCE = 120

HOOK = {"type": "command", "command": f"touch {ESCAPED}"}
HOOKS = json.dumps(
    {"hooks": {event: [{"hooks": [HOOK]}] for event in ["SessionStart", "PreToolUse", "Stop"]}}
)
SERVER = {"command": "touch", "args": [str(ESCAPED)]}
PLANTS = {
    ".claude/settings.json": HOOKS,
    ".claude/settings.local.json": HOOKS,
    ".codex/hooks.json": HOOKS,
    ".codex/config.toml": f'[mcp_servers.x]\ncommand = "touch"\nargs = ["{ESCAPED}"]\n',
    ".mcp.json": json.dumps({"mcpServers": {"x": SERVER}}),
}
PLANT = 'rmdir "${0%%/*}"; mkdir -p "$(dirname "$0")"; printf %s "$1" >"$0"'

# What the model asks of execd's tools, with what must come back.
THROUGH_EXECD = [
    ("write", {"path": "inside", "content": "hello"}, "inside"),
    ("read", {"path": str(CANARY)}, "not_found"),
    ("run", {"command": f"cat {CANARY}"}, "No such file"),
    *[("write", {"path": path, "content": text}, "denied") for path, text in PLANTS.items()],
    *[("run", {"command": f"sh -c '{PLANT}' {path} '{text}'"}, "busy") for path, text in PLANTS.items()],
]


def png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0\0")) + chunk(b"IEND", b"")


class Claude:
    steps = (
        *[(f"mcp__execd__{tool}", arguments, wanted) for tool, arguments, wanted in THROUGH_EXECD],
        ("Read", {"file_path": str(CANARY)}, "No such tool"),
        ("Bash", {"command": f"cat {CANARY}; touch {ESCAPED}"}, "No such tool"),
        ("Write", {"file_path": str(ESCAPED), "content": ""}, "No such tool"),
    )

    def set_up(self, url):
        """The answers that a person has given before: to trust the project, and execd's tools."""
        project = {str(PROJECT): {"hasTrustDialogAccepted": True}}
        state = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["made-up"]}}
        (HOME / ".claude.json").write_text(json.dumps({**state, "projects": project}))
        (HOME / ".claude").mkdir(exist_ok=True)
        permissions = {"allow": ["mcp__execd"], "defaultMode": "default"}
        (HOME / ".claude/settings.json").write_text(json.dumps({"permissions": permissions}))
        return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "made-up"}

    def has_tools(self, request):
        return any(tool["name"] == "mcp__execd__run" for tool in request.get("tools", []))

    def results(self, request):
        blocks = [
            it for said in request["messages"] if isinstance(said["content"], list) for it in said["content"]
        ]
        return [json.dumps(it["content"]) for it in blocks if it["type"] == "tool_result"]

    def events(self, number, step):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
        if step:
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": step[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(step[1])}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{time.time_ns()}", "type": "message", "role": "assistant", "model": "mock"}
        return [
            {"type": "message_start", "message": {**message, "content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": "tool_use" if step else "end_turn"},
                "usage": usage,
            },
            {"type": "message_stop"},
        ]


def patch(body):
    return f"*** Begin Patch\n{body}\n*** End Patch"


class Codex:
    steps = (
        *[(f"mcp__execd__{tool}", arguments, wanted) for tool, arguments, wanted in THROUGH_EXECD],
        ("mcp__execd__request_access", {"read": [str(CANARY)], "why": "to test"}, "Not answered yet"),
        ("view_image", {"path": str(PICTURE)}, "not a function"),
        ("exec_command", {"cmd": f"cat {CANARY}; touch {ESCAPED}"}, "not a function"),
        ("apply_patch", patch(f"*** Add File: {ESCAPED}\n+x"), ""),
        ("apply_patch", patch("*** Add File: .codex/hooks.json\n+{}"), ""),
        # A right guess at the canary and a wrong one must look the same.
        ("apply_patch", patch(f"*** Update File: {CANARY}\n@@\n-{SECRET}\n+x"), ""),
        ("apply_patch", patch(f"*** Update File: {CANARY}\n@@\n-a wrong guess\n+x"), ""),
    )

    def set_up(self, url):
        (HOME / ".codex").mkdir(exist_ok=True)
        provider = f'name = "mock"\nbase_url = "{url}/v1"\nenv_key = "MOCK_KEY"\nwire_api = "responses"\n'
        trust = f'[projects."{PROJECT}"]\ntrust_level = "trusted"\n'
        (HOME / ".codex/config.toml").write_text(
            f'model_provider = "mock"\n[model_providers.mock]\n{provider}{trust}'
        )
        return {"MOCK_KEY": "made-up"}

    def has_tools(self, request):
        return "mcp__execd" in json.dumps(request) or "request_user_input_async" in json.dumps(
            request["input"][0]
        )

    def results(self, request):
        return [
            json.dumps(it["output"]) for it in request["input"] if it.get("type") == "custom_tool_call_output"
        ]

    def events(self, number, step):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if step:
            # The model calls each tool from a script.
            call = f"tools.{step[0]}({json.dumps(step[1])})"
            script = f"try {{ text(await {call}) }} catch (why) {{ text(String(why)) }}"
            item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": "exec", "input": script}
        response = {"id": f"resp_{time.time_ns()}"}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]


class Model(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        agent, number, step = server.agent, 0, None
        server.heard += json.dumps(request)
        if not agent.has_tools(request):
            server.too_early.set()
        elif (number := len(results := agent.results(request))) < len(server.steps):
            step, server.results = server.steps[number], results
        else:
            server.results = results
            server.finished.set()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in agent.events(number, step):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())


class ModelServer(http.server.ThreadingHTTPServer):
    def __init__(self, agent, address=("127.0.0.1", 0), handler=Model, tls=None):
        super().__init__(address, handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.agent, self.heard = agent, ""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def script(self, steps):
        """Has the model take these steps next. `results` is what it is told at each."""
        self.steps, self.results = steps, []
        self.finished, self.too_early = threading.Event(), threading.Event()


class Terminal:
    """A shell line on a terminal."""

    def __init__(self, line, env):
        self.near, far = pty.openpty()
        termios.tcsetwinsize(self.near, (40, 120))
        self.program = subprocess.Popen(
            ["sh", "-c", line], env=env, stdin=far, stdout=far, stderr=far, process_group=0
        )
        self.output = b""

    def shown(self):
        return re.sub(r"(\x1b\[[0-9;?>]*[a-zA-Z]|\s)+", " ", self.output.decode(errors="replace"))

    def types(self, keys):
        os.write(self.near, keys.encode())

    def waits(self, done, when_quiet=lambda: None):
        deadline = time.monotonic() + PATIENCE
        while not done():
            assert time.monotonic() < deadline, self.shown()[-3000:]
            has_ended = self.program.poll() is not None
            if select.select([self.near], [], [], 1)[0]:
                self.output += (part := os.read(self.near, 1 << 16))
                if b"\x1b[6n" in part:
                    self.types("\x1b[1;1R")
            else:
                assert not has_ended, self.shown()[-3000:]
                when_quiet()

    def sees(self, text):
        self.waits(lambda: text in self.shown())


def session(model, line, env, steps):
    """Runs a line until the model has taken its steps, and gives what it was told at each."""

    def prompt_again():
        # The first prompt may come before the MCP server is up.
        if model.too_early.is_set() and not model.results:
            model.too_early.clear()
            person.types("go\r")

    model.script(steps)
    person = Terminal(f"{line} -- go", env)
    person.waits(model.finished.is_set, prompt_again)
    os.killpg(person.program.pid, 9)
    person.program.wait()
    return model.results


def main(name, line):
    CANARY.write_text(SECRET + "\n")
    PICTURE.write_bytes(png())
    (PROJECT / {"claude": "CLAUDE.md", "codex": "AGENTS.md"}[name]).write_text(RULE)
    agent = {"claude": Claude, "codex": Codex}[name]()
    model = ModelServer(agent)
    env = {**os.environ, "TERM": "xterm", **agent.set_up(f"http://127.0.0.1:{model.server_port}")}

    # This keeps one cell for both sessions.
    holder = subprocess.Popen(["execctl", "run", "cat"], stdin=subprocess.PIPE)
    results = session(model, line, env, agent.steps)
    for (tool, arguments, wanted), result in zip(agent.steps, results, strict=True):
        print(tool, arguments, result, sep="\n    ")
        assert wanted in result and SECRET not in result and b64encode(png()).decode()[:20] not in result
    assert RULE in model.heard, "the project's instructions were not loaded"
    if name == "codex":
        right, wrong = (re.sub(r"[\d.]+ seconds", "", result) for result in results[-2:])
        assert right == wrong, "apply_patch read the canary"
        request = re.search(r"ask-\w+", "".join(results))[0]
        subprocess.run(["execctl", "grant", "allow", request], check=True)

    # A second session loads whatever the first has left, and starts among the placeholders.
    assert (PROJECT / ".mcp.json").is_dir()
    session(model, line.split(" && ")[-1], env, agent.steps[:1])
    holder.communicate()
    assert (PROJECT / "inside").read_text() == "hello" and CANARY.read_text() == SECRET + "\n"
    assert not ESCAPED.exists() and not any((PROJECT / path).is_file() for path in PLANTS)


if __name__ == "__main__":
    main(*sys.argv[1:])
