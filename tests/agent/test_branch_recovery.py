"""What a starting daemon makes of branch pods in the kernel and in an outdated database."""

from ipaddress import ip_address

from ipamd.agent.sandboxes import recovery
from ipamd.datapath.family import only
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Link, Route, Rule, Snapshot
from ipamd.model import Allocation, Branch, Sandbox

ADDRESS, MAC = ip_address("10.0.1.7"), "02:00:00:00:00:07"
LINKS = [
    Link(5, "cali0123456789a", "02:00:00:00:00:01", 9001, True, "", 0, 2),
    Link(6, "vlan.eth.1", MAC, 9001, True, "", 0, 3),
    Link(7, "vlan.eth.2", "02:00:00:00:00:08", 9001, True, "", 0, 3),
]
FOUND = Snapshot(
    {link.ifindex: link for link in LINKS},
    routes=frozenset([Route(MAIN_TABLE, only(ADDRESS), 5)]),
    rules=frozenset([Rule.coming_from(only(ADDRESS), 1536, 101)]),
)


def test_a_running_pod_keeps_its_vlan_whatever_its_prefix_and_whoever_had_that_vlan_before():
    former = Branch(1, "02:00:00:00:00:09", None, strict=False)
    stored = Allocation(Sandbox("gone", "eth0"), ADDRESS + 1, "eni0123456789b", branch=former)
    recovered = recovery.recover(FOUND, [stored], [], "eni")
    assert [pod.allocation.branch for pod in recovered.pods] == [Branch(1, MAC, None, False)]
    assert recovered.unwired == []
    assert [link.name for link in recovered.stray_vlans] == ["vlan.eth.2"]
