"""One cluster for all the tests here. Each module sets `pytestmark = ON_THE_CLUSTER`."""

import pytest

from ipamd.lab.client import Lab, LabSpec
from tests.kubernetes.workloads import Space

# A t3.small has room for 9 pods, 3 on each ENI. A short rest lets each test have them all.
SPEC = LabSpec(
    instance_type="t3.small",
    ec2_latency="realistic",
    env={"IP_COOLDOWN_PERIOD": "1"},
    kubernetes=True,
)


@pytest.fixture(scope="session")
def running_cluster():
    with Lab.up(SPEC) as lab:
        yield lab.cluster


@pytest.fixture
def cluster(running_cluster):
    """A test that changes the release calls `install()` and `wait_for_daemons()` before it ends."""
    yield running_cluster
    lab = running_cluster.lab
    lab.clear_faults()
    logs = {node: lab.daemon_log(node) for node in lab.nodes}
    for node, log in logs.items():
        print(f"--- {node}\n{log}")
    assert not any("Traceback" in log or "forbidden" in log for log in logs.values())
    refused = {
        call["action"] for call in lab.call_log() if call["error"] == "UnauthorizedOperation"
    }
    assert refused <= {"DescribeSecurityGroups"}  # doctor and trace try it, and do without


@pytest.fixture
def space(cluster):
    """A namespace of the test's own."""
    made = Space(cluster)
    yield made
    made.remove()
