"""Conntrack's fill and the ENA driver's counters, in metrics, doctor and trace."""

import json
import socket
import sys

from prometheus_client import generate_latest

from ipamd.datapath.allowances import Allowances
from ipamd.diagnose.doctor.finding import Finding
from ipamd.diagnose.doctor.packet_limits import judge
from ipamd.server.packet_limits import PacketLimits
from tests.ctl.on_node import as_json, check, doctor, named
from tests.nodes import PEER, eventually

FLOWS = 400
LIMIT = "/proc/sys/net/netfilter/nf_conntrack_max"
READ = """
import json, sys
from ipamd.datapath.allowances import statistics
print(json.dumps([statistics(link) for link in sys.argv[1:]]))
"""


def ena(**counters):
    """With the names that the driver gives in ena_ethtool.c."""
    kinds = "bw_in", "bw_out", "pps", "conntrack", "linklocal"
    exceeded = {f"{kind}_allowance_exceeded": counters.get(kind, 0) for kind in kinds}
    others = {"tx_timeout": 3, "conntrack_allowance_available": 136812, "queue_0_tx_cnt": 99}
    return {"eni-1": Allowances.among(exceeded | others)}


def test_a_nearly_full_conntrack_is_reported_and_a_link_without_allowances_is_no_error(launch):
    node = launch()
    node.add("web")
    node.sh("sysctl -qw net.netfilter.nf_conntrack_udp_timeout=600")
    with node.lab.socket(f"{node.name}/web", type=socket.SOCK_DGRAM) as client:
        for port in range(FLOWS):
            client.sendto(b"", (str(PEER[4]), 20000 + port))
    eventually(lambda: node.metric("ipamd_conntrack_entries") >= FLOWS)
    assert node.metric("ipamd_conntrack_limit") == int(node.sh(f"cat {LIMIT}"))

    # The limit is the whole machine's. So only this node's view of it is replaced.
    node.sh(f"echo {FLOWS} >/run/limit; mount --bind /run/limit {LIMIT}")
    found = doctor(node)
    assert named(found["findings"], "the node", "the conntrack table has over 90%")
    assert "no link has the ENA" in check(found, "limits")["notes"][-1]
    assert as_json(node, "trace", "web", PEER[4])[1]["verdict"] == "unknown"
    assert node.metric("awscni_ipamd_error_count", fn="allowances") == 0

    node.sh("ip link add one type veth peer name two")
    veth, *others = json.loads(node.run(sys.executable, "-c", READ, "one", "lo", "gone").stdout)
    assert (veth["peer_ifindex"], others) == (node.ip("link show two")[0]["ifindex"], [{}, {}])


def test_only_an_allowance_counter_that_still_rises_is_a_finding():
    results = list(judge(ena(bw_in=70, linklocal=5), ena(bw_in=70, linklocal=9)))
    [finding] = (each for each in results if isinstance(each, Finding))
    assert (finding.subject, finding.cause.split()[0]) == ("eni-1", "linklocal_allowance_exceeded")
    assert "DNS" in finding.remedy
    assert results[-1].endswith("earlier, not now: bw_in")
    after_reset = judge(ena(pps=70), ena(pps=2))
    assert not any(isinstance(each, Finding) for each in (*after_reset, *judge({}, ena(pps=2))))


def test_each_allowance_counter_becomes_a_series():
    limits = PacketLimits()
    limits.readings = ena(pps=7)
    lines = generate_latest(limits).decode().splitlines()
    assert sum(line.startswith("ipamd_ena_allowance_exceeded_total{") for line in lines) == 5
    assert 'ipamd_ena_allowance_exceeded_total{allowance="pps",eni="eni-1"} 7.0' in lines
    assert 'ipamd_ena_conntrack_allowance_available{eni="eni-1"} 136812.0' in lines
