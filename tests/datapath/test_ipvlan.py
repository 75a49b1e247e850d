"""The ipvlan datapath, and IPVS. One guest runs all the scenarios of `in_guest.py`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ipamd.errors import Problem
from tests.datapath.in_guest import SCENARIOS

ROOT = Path(__file__).parents[2]
GUEST = [str(Path(sys.executable).with_name("ipamctl")), "lab", "guest", "--"]


@pytest.fixture(scope="module")
def outcome_of():
    # The guest would compile whatever is not yet, slowly, and again for each process.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "cni", "ipamd"], cwd=ROOT, check=True)
    command = [*GUEST, sys.executable, "-m", "tests.datapath.in_guest"]
    outcomes = {}
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as guest:

        def outcome_of(name):
            while name not in outcomes:
                line = guest.stdout.readline()
                assert line, "the guest ended before it came to this"
                outcomes.update([json.loads(line)])
            return outcomes[name]

        yield outcome_of
        guest.kill()


@pytest.mark.xdist_group("ipvlan")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_in_the_guest(outcome_of, name):
    failure = outcome_of(name)
    assert failure is None, failure


def test_the_daemon_starts_with_ipvlan_only_if_the_kernel_has_it(launch):
    node = launch(start=False, IPAMD_DATAPATH="ipvlan")
    if node.run("ip", "link", "add", "probe", "link", "ens5", "type", "ipvlan").returncode:
        with pytest.raises(Problem, match=r"this kernel has no ipvlan .*set it to veth"):
            node.start()
        assert not node.path("/etc/cni/net.d/10-aws.conflist").exists()
        assert [link["ifname"] for link in node.ip("link")] == ["lo", "ens5"]
    else:
        node.sh("ip link delete probe")
        node.start()


def test_ipvlan_is_refused_with_the_bandwidth_plugin(launch):
    node = launch(start=False, IPAMD_DATAPATH="ipvlan", ENABLE_BANDWIDTH_PLUGIN="true")
    with pytest.raises(Problem, match="the bandwidth plugin cannot shape"):
        node.start()
