"""Every setting that touches the kernel, changed and changed back under open connections."""

import contextlib
import json
import re
from ipaddress import ip_address

import pytest

from tests.ctl.on_node import doctor
from tests.nodes import eventually
from tests.thorough import THOROUGH

EXTERNAL_SNAT = {"AWS_VPC_K8S_CNI_EXTERNALSNAT": "true"}
NO_NODE_PORTS = {"AWS_VPC_CNI_NODE_PORT_SUPPORT": "false"}
SPARE_PEER = {"AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS": "10.1.0.0/16"}
OTHER_MARK = {"AWS_VPC_K8S_CNI_CONNMARK": "0x100"}
OTHER_PREFIX = {"AWS_VPC_K8S_CNI_VETHPREFIX": "cali"}
NFTABLES = {"IPAMD_NAT_BACKEND": "nftables"}
IPV6 = {"ENABLE_IPv6": "true"}
LOW_MTU = {"AWS_VPC_ENI_MTU": "1500"}
# NetworkPolicy needs an API server, and ipvlan another kernel: tests/agent and tests/datapath turn
# those on and off.
CHANGES = [
    EXTERNAL_SNAT,
    NO_NODE_PORTS,
    SPARE_PEER,
    OTHER_MARK,
    OTHER_PREFIX,
    NFTABLES,
    IPV6,
    LOW_MTU,
    {"AWS_VPC_K8S_CNI_CONNMARK": "0x41"},  # among the bits that the other marks use
    {"AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS": "0.0.0.0/0"},
    {"AWS_VPC_K8S_CNI_RANDOMIZESNAT": "none"},
    {"AWS_EXTERNAL_SERVICE_CIDRS": "10.1.0.0/16"},
    {"AWS_EXTERNAL_SERVICE_CIDRS": "0.0.0.0/0"},
    {"IPAMD_EXCLUDE_SNAT_PEERED_VPCS": "true"},
    {"POD_MTU": "1400"},
    {"DISABLE_POD_V6": "true"},
    {"ENABLE_V6_EGRESS": "true"},
    {"ENABLE_BANDWIDTH_PLUGIN": "true"},
    {"ENABLE_PREFIX_DELEGATION": "true"},
    IPV6 | {"ENABLE_IPv4": "false"},
    IPV6 | {"ENABLE_IPv4": "false", "ENABLE_V4_EGRESS": "false"},
    EXTERNAL_SNAT | NO_NODE_PORTS,
    EXTERNAL_SNAT | NO_NODE_PORTS | NFTABLES | OTHER_MARK,
    EXTERNAL_SNAT | NO_NODE_PORTS | IPV6,
    EXTERNAL_SNAT | {"AWS_EXTERNAL_SERVICE_CIDRS": "10.0.0.0/8"},
    SPARE_PEER | OTHER_MARK | OTHER_PREFIX | NFTABLES,
    IPV6 | LOW_MTU | NFTABLES,
]
STATE = """ip rule; ip -6 rule; ip -4 route show table all
ip -6 route show table all | grep -v 'fe80::[/0-9a-f]\\|ff00::'
ip -o link | cut -d' ' -f2-5; iptables-save; ip6tables-save; nft list tables | grep routed || :
cd /proc/sys/net; grep -H . ipv4/conf/*/rp_filter
grep -H . ipv6/conf/*/forwarding ipv6/conf/*/accept_ra ipv6/conf/*/accept_dad"""


def state(node):
    lines = node.sh(STATE).splitlines()
    # iptables keeps its built-in chains, and a rule's place among those of its priority may change.
    return sorted(line for line in lines if not re.match(r"[#*]|COMMIT|:[A-Z]+ ACCEPT", line))


class Walk:
    def __init__(self, launch):
        self.node = node = launch(
            "t3.medium", MINIMUM_IP_TARGET=10, MAX_ENI=2, IP_COOLDOWN_PERIOD=0
        )
        self.neighbour = launch(start=False)
        node.settle(enis=2, held=10)
        self.ports = iter(range(30000, 32000))
        self.secondary = ip_address(node.enis()[1]["PrivateIpAddress"])
        node.add(*"abcde")  # the primary ENI is now full

    @contextlib.contextmanager
    def pod_with_connections(self, name, env):
        """A pod on a secondary ENI, with every kind of connection that works under the settings."""
        node = self.node
        node.add(name, annotations={"kubernetes.io/egress-bandwidth": "10G"})
        addresses = node.addresses(name)
        with contextlib.ExitStack() as stack:
            ways = []
            for family, address in addresses.items():
                ways += [(name, "peer", {"family": family}), ("peer", name, {"address": address})]
            if 4 in addresses or env.get("ENABLE_V4_EGRESS") != "false":
                ways += [(name, self.neighbour.name, {"address": self.neighbour.address})]
            if "ENABLE_V6_EGRESS" in env:
                ways += [(name, "internet", {"family": 6})]
            if 4 in addresses and not NO_NODE_PORTS.items() <= env.items():
                ways += [self._node_port(name, addresses[4], node.address)]
                ways += [self._node_port("a", node.addresses("a")[4], self.secondary)]
            exchanges = [stack.enter_context(node.connection(*w[:2], **w[2])) for w in ways]
            # Its hook would keep NAT on, whatever the daemon did.
            node.sh("nft 'add table ip proxy; delete table ip proxy'")

            def carry_on():
                for exchange in exchanges:
                    exchange()
                assert all(node.reachable(name, address) for address in addresses.values())

            yield carry_on
        node.delete(name)

    def _node_port(self, pod, address, entrance):
        port = next(self.ports)
        self.node.sh(f"""nft 'add table ip proxy
            add chain ip proxy dnat1 {{ type nat hook prerouting priority -100; }}
            add rule ip proxy dnat1 tcp dport {port} dnat to {address}:{port}'""")
        return "peer", pod, {"via": (entrance, port), "port": port}


@pytest.mark.timeout(900)
def test_any_setting_may_change_and_change_back_under_open_connections(launch):
    walk = Walk(launch)
    node = walk.node
    usual = state(node)
    for change in CHANGES if THOROUGH else CHANGES[-6:]:  # those that change several settings
        print(change)
        with walk.pod_with_connections("old", {}) as old:
            node.restart(**change)
            old()
            with walk.pod_with_connections("new", change) as new:
                old(), new()
                assert doctor(node)["findings"] == []
                node.restart()
                old(), new()
        with contextlib.suppress(AssertionError):  # the next line shows the difference
            eventually(lambda: state(node) == usual, 20)
        assert state(node) == usual
        assert node.metric("ipamd_repairs_total") == 0
    assert node.seen_by_peer("a") == node.address


def test_the_bandwidth_plugin_is_still_called_for_the_del_of_a_pod_that_it_limits(launch):
    def chained():
        return json.loads(node.path("/etc/cni/net.d/10-aws.conflist").read_text())["plugins"][1]

    node = launch(start=False)
    node.start(ENABLE_BANDWIDTH_PLUGIN="true")
    node.add("limited", annotations={"kubernetes.io/egress-bandwidth": "10M"})
    node.restart()
    assert chained() == {"type": "bandwidth"}
    node.delete("limited")
    node.restart()
    assert chained()["type"] == "portmap"
