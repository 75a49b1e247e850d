"""EKS has an admission webhook that refuses nearly every change that aws-node makes to a Node."""

import base64
import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
DENIAL = {"code": 403, "message": "aws-node can only update limited fields on the Node Object"}


@contextlib.contextmanager
def webhook(member, folder):
    """Refuses every update of the member's Node. Yields the users who have asked."""
    api, users = member.api, []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            users.append(request["userInfo"]["username"])
            review["response"] = {"uid": request["uid"], "allowed": False, "status": DENIAL}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body := json.dumps(review).encode())))
            self.end_headers()
            self.wfile.write(body)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*api.authority.issue("webhook").write(folder, "webhook"))
    listener = member.node.lab.socket(api._host.name)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    server = HTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = tls.wrap_socket(listener, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    hook = {
        "name": "vnode.vpc.k8s.aws",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "rules": [rule | {"resources": ["nodes"]}],
        "matchConditions": [{"name": "ours", "expression": f"request.name == '{member.name}'"}],
        "clientConfig": {
            "url": f"https://127.0.0.1:{server.socket.getsockname()[1]}/",
            "caBundle": base64.b64encode(api.authority.pem.encode()).decode(),
        },
    }
    api.call("POST", WEBHOOKS, {"metadata": {"name": member.name}, "webhooks": [hook]})
    try:
        change = {"metadata": {"labels": {"a": "b"}}}
        eventually(lambda: api.ask("PATCH", f"{member.path}?dryRun=All", change)[0] == 403)
        users.clear()
        yield users
    finally:
        api.call("DELETE", f"{WEBHOOKS}/{member.name}")
        server.shutdown()
        server.server_close()


def test_a_refused_taint_is_reported_once_and_the_condition_goes_on(join, tmp_path):
    member = join(MAX_ENI=1, IP_COOLDOWN_PERIOD=0, IPAMD_TAINT_WHEN_FULL=True)
    with webhook(member, tmp_path) as users:
        member.node.add("a", "b")
        for _ in range(2):
            member.node.add("last")
            eventually(lambda: users and member.condition().get("status") == "True")
            member.node.delete("last")
            eventually(lambda: member.condition()["status"] == "False")
        assert (len(users), member.taints()) == (1, set())
    [warning] = (line for line in member.warnings() if "webhook" in line)
    assert "turn IPAMD_TAINT_WHEN_FULL off" in warning
    assert "ClusterRole" not in warning
    [event] = eventually(lambda: [e for e in member.events(member.name) if "webhook" in str(e)])
    assert (event["reason"], event["count"]) == ("TaintRefused", 1)
