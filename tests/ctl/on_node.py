"""Running ipamctl on a lab node, and a node with pods on each ENI for tests to share."""

import contextlib
import json
import sys

from tests.nodes import LabNode


def ipamctl(node, *words, env=None):
    done = node.run("ipamctl", *map(str, words), env=env, timeout=180)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def as_json(node, *words, env=None):
    done = ipamctl(node, *words, "-o", "json", env=env)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def on_terminal(node, *words, env=None):
    script = "import pty, sys; pty.spawn(sys.argv[1:])"
    env = {"TERM": "xterm", "NO_COLOR": ""} | (env or {})
    return node.run(sys.executable, "-c", script, "ipamctl", *words, env=env).stdout


def doctor(node, *words, env=None):
    status, document = as_json(node, "doctor", *words, env=env)
    assert status == bool(document["findings"])
    return document


def besides_daemon(document):
    return [finding for finding in document["findings"] if finding["check"] != "daemon"]


def named(findings, subject, *words):
    return any(
        finding["subject"] == subject
        and finding["remedy"]
        and all(str(word) in finding["cause"] for word in words)
        for finding in findings
    )


def check(document, name):
    return next(check for check in document["checks"] if check["name"] == name)


def fits(text):
    return max(map(len, text.splitlines())) <= 80 and "\033" not in text


def kernel_state(node):
    return node.sh(
        "ip rule; ip -4 route show table all; ip -4 -brief address; "
        "(iptables-nft-save; iptables-legacy-save) 2>/dev/null | grep '^-A' || true; "
        "nft list tables | grep routed-eni || true"
    )


class Populated:
    """A full t3.small. `on[device]` is a pod on that ENI."""

    def __init__(self, node):
        self.node = node
        self.addresses = node.add(*(f"web-{n}" for n in range(7)))
        node.settle(enis=3, held=9)
        held, enis = node.held(), node.enis()
        self.on = {held[address]: pod for pod, address in self.addresses.items()}
        self.enis = [eni["NetworkInterfaceId"] for eni in enis]
        self.links = [node.link_of(eni) for eni in enis]
        self.veths = {pod["name"]: pod["veth"] for pod in node.report()["pods"]}


@contextlib.contextmanager
def populated(lab, **env):
    node = LabNode(lab, "t3.small", {"WARM_ENI_TARGET": "1"} | env)
    try:
        node.start()
        yield Populated(node)
    finally:
        node.remove()
