"""`ipamctl verify-ec2` against the lab, which must keep the contract that it checks."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from ipamd.aws.contract.assumptions import ALL
from ipamd.aws.contract.trial import DESCRIPTION
from tests.ctl.on_node import as_json, fits, ipamctl
from tests.nodes import eventually


def footprint(node):
    """The instance's ENIs, and the ID of all that a run could leave. Other nodes may be busy."""
    enis = node.lab.ec2("DescribeNetworkInterfaces")["NetworkInterfaces"]
    return (
        node.enis(),
        [eni["NetworkInterfaceId"] for eni in enis if eni["Description"] == DESCRIPTION],
        [each["GroupId"] for each in node.lab.ec2("DescribeSecurityGroups")["SecurityGroups"]],
        [each["SubnetId"] for each in node.lab.ec2("DescribeSubnets")["Subnets"]],
    )


def verify(node, *words):
    status, document = as_json(node, "verify-ec2", "--instance", node.instance_id, *words)
    return (
        status,
        document,
        {e["name"]: e["verdict"] for e in document.get("assumptions", ()) if "verdict" in e},
    )


def begin_endless_run(node):
    """Returns when the run has a subnet, a group and an attached ENI, whose link it waits for."""
    node.fault("late-link", seconds=600)
    argv = ["ipamctl", "verify-ec2", "--instance", node.instance_id, "--yes", "-o", "json"]
    script = 'echo $$; exec "$@" --only link'
    process = node.lab.popen(node.name, ["sh", "-c", script, "sh", *argv], stdout=subprocess.PIPE)
    pid = int(process.stdout.readline())
    eventually(lambda: len(node.enis()) == 2, 60)
    return process, pid


@pytest.fixture
def node(launch):
    """Whatever a test does, the account must end as it began."""
    node = launch(start=False)
    before = footprint(node)
    yield node
    assert footprint(node) == before


def test_every_assumption_holds_in_the_lab(node):
    status, document, verdicts = verify(node, "--yes")
    assert verdicts == {each.name: "holds" for each in ALL}, document["assumptions"]
    assert (status, document["left"], document["stopped"]) == (0, {}, None)
    steps = {each["step"] for each in document["latencies"]}
    assert {"AttachNetworkInterface", "detach, until the delete works"} <= steps


def test_without_yes_it_only_lists(node):
    done = ipamctl(node, "verify-ec2", "--instance", f" {node.instance_id.upper()} ")
    assert (done.returncode, fits(done.stdout)) == (0, True)
    assert all(part in done.stdout for part in ("a subnet in vpc-", "routed-eni/verify-ec2"))
    assert node.calls() == node.calls("Describe")
    assert ipamctl(node, "verify-ec2", "--instance", "node-1").returncode == 2
    assert "has no instance" in ipamctl(node, "verify-ec2", "--instance", "i-00000000").stderr


def test_it_tells_what_differs_from_what_could_not_be_checked(node):
    node.fault("error", action="UnassignPrivateIpAddresses", code="Novel", message="No.")
    node.fault("deny", action="AssignIpv6Addresses")
    node.fault("count-reserved")
    node.fault("lose-reply", action="CreateNetworkInterface", count=1)
    node.fault("hide-new-enis", seconds=0.3)
    node.fault("lose-reply", action="AttachNetworkInterface", count=1)
    only = "reserved-count,address-not-assigned,ipv6-prefix,assign-reply,attach"
    words = ["verify-ec2", "--instance", node.instance_id, "--yes", "--wait", 3, "--only", only]
    done = ipamctl(node, *words)
    assert dict(map(reversed, re.findall(r"^(\w+) +([\w-]+): ", done.stdout, re.M))) == {
        "reserved-count": "differs",
        "assign-reply": "holds",
        "address-not-assigned": "differs",
        "ipv6-prefix": "failed",
        "attach": "failed",
    }
    assert (done.returncode, fits(done.stdout), "Novel" in done.stdout) == (1, True, True)


def test_without_a_subnet_it_skips_what_would_use_up_the_instances(node):
    status, _, verdicts = verify(node, "--yes", "--no-subnet", "--only", "full-subnet,create")
    assert (status, verdicts) == (0, {"full-subnet": "skipped", "create": "holds"})
    assert not node.calls("CreateSubnet")


def test_it_cleans_up_after_interrupts(node):
    process, pid = begin_endless_run(node)
    node.fault("slow", action="DeleteSubnet", seconds=0.5)
    node.sh(f"kill -INT {pid}")
    eventually(lambda: node.calls("DetachNetworkInterface"))
    node.run("sh", "-c", f"kill -INT {pid}")  # during the clean-up, unless that has just ended
    document = json.loads(process.stdout.read())
    assert (document["stopped"], document["left"]) == ("interrupted", {})
    assert process.wait() != 0


def test_clean_deletes_what_a_killed_run_left(node):
    process, pid = begin_endless_run(node)
    node.sh(f"kill -KILL {pid}")
    process.communicate()
    status, listed, _ = verify(node, "--clean")
    assert (status, len(listed["left"])) == (1, 3)
    status, done, _ = verify(node, "--clean", "--yes")
    assert (status, done) == (0, {"deleted": list(listed["left"]), "left": {}})


def test_the_manual_gives_each_assumption_a_source():
    manual = (Path(__file__).parents[2] / "docs/lab-ec2.md").read_text()
    section = manual.partition("## The assumptions")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([\w-]+)` \|", section, re.M) == [each.name for each in ALL]
