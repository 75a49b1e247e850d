"""How the answers of many nodes are joined. tests/kubernetes asks real nodes."""

import random

from ipamd.ctl.cluster import doctor_lines, status_lines
from ipamd.diagnose.cluster import doctor, status
from ipamd.diagnose.cluster.nodes import Node
from ipamd.errors import Problem
from tests import seeds

ERROR = {"seconds_ago": 3, "code": "AuthFailure", "cause": "no\033[2J " * 90, "remedy": "renew"}
TROUBLES = {
    "not ready": {"ready": False, "last_ec2_error": ERROR},
    "waiting": {"waiting": [{"pod": "a/b", "seconds": 20}]},
    "EC2 error": {"last_ec2_error": ERROR},
    "full": {"pool": {"capacity": 1, "used": 1}},
    "ready": {"last_ec2_error": ERROR | {"seconds_ago": 9000}},
}


def report(subnet, free, age, **changes):
    """In the form of the first release, which a cluster still has during an upgrade."""
    node = {"id": f"subnet-{subnet}", "cidr": "10.0.0.0/24", "free": free, "free_seconds_ago": age}
    return {
        "version": "0.1.0",
        "ready": True,
        "node": {f"subnet_{key}": value for key, value in node.items()},
        "pool": {"capacity": 9, "used": 1},
        "pools": [],
        "pods": [{"eni": "eni-1"}],
        "waiting": [],
        "last_ec2_error": None,
    } | changes


def test_a_thousand_nodes_fit_one_screen_with_the_worst_first():
    chance = random.Random(seeds.SEED)
    states = {f"node-{n}": chance.choice(["no answer", *TROUBLES]) for n in range(1000)}
    answers = [
        Problem("it is silent", "look")
        if state == "no answer"
        else status.digest(report(n % 40, 200, 50, **TROUBLES[state]))
        for n, state in enumerate(states.values())
    ]
    states["last"], answers = "ready", [*answers, status.digest(report(17, 3, 1))]
    found = status.document(list(map(Node, states)), answers)
    assert {row["name"]: row["state"] for row in found["nodes"]} == states
    assert [s["id"] for s in found["subnets"] if s["nearly_full"]] == ["subnet-17"]

    lines = status_lines(found, 23)
    assert len(lines) <= 23
    assert max(map(len, lines)) <= 80
    assert all(map(str.isprintable, lines))
    assert "no answer" in lines[1]
    assert any(line.startswith("subnet-17 ") for line in lines)
    assert len(status_lines(found, 10**6)) > 1041


def test_findings_that_differ_only_in_ids_and_addresses_are_one_cause():
    def answer(*causes):
        more = {"check": "routing", "subject": "the node", "remedy": "fix it"}
        return {"findings": [{"cause": cause} | more for cause in causes], "unexamined": []}

    answers = {
        "a": answer("link ens6 is down", "subnet-0a has no free address"),
        "b": answer("link ens7 is down", "subnet-0b has no free address"),
        "c": answer("link eni0a1b2c3d4e5 is gone", "route 'fd00::a/128' is missing"),
        "d": answer("link enifa1b2c3d4ef is gone", "route '2001:db8::1:b/128' is missing"),
        "e": answer(),
        "f": Problem("it has no aws-node pod", "look"),
    }
    found = doctor.document(list(map(Node, answers)), list(answers.values()))
    groups = ["".join(cause["nodes"]) for cause in found["causes"]]
    assert groups == ["ab", "cd", "cd", "a", "b", "f"]
    assert "6 causes, on 5 of 6 nodes." in doctor_lines(found)
