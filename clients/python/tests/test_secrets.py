import http.server
import threading

import pytest
from conftest import refused

import execd
from execd import v1


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.keys.append(self.headers["X-Key"])
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.2", 0), Handler) as server:
        server.keys, server.address = [], f"127.0.0.2:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_secret_has_the_value_of_its_variable_in_a_policy_and_in_a_grant(host, tree, server, monkeypatch):
    policy = v1.Policy(secrets=[f"KEY@{server.address}"])
    refused("not_found", execd.open, tree, policy=policy)
    monkeypatch.setenv("KEY", "made-up-key")
    monkeypatch.setenv("MORE", "made-up-too")
    with execd.open(tree, policy=policy) as workspace:
        asked = workspace.call(v1.RequestGrant(wanted=v1.Policy(secrets=["MORE"]), why="x", detach=True))
        host.allow(asked, term=v1.GRANT_TERM_COMMAND, secrets=[f"MORE@{server.address}"])
        for _ in range(2):
            assert workspace.run(f'curl -fsS -H "X-Key: $KEY,$MORE" http://{server.address}/').ok
    assert server.keys == ["made-up-key,made-up-too", "made-up-key,"]
