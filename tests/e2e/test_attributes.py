"""Each attribute that a pod's traffic rests on is changed from outside, in turn.

Either the daemon puts it right, or `doctor` names the cause. docs/network.md has the same list.
"""

import json

import pytest

from tests.nodes import eventually
from tests.thorough import thorough

BRIDGE = "ip link add br0 up type bridge 2>/dev/null || true; "
WRONG_MAC = "02:00:00:00:00:99"
# $VETH is the host's end of a pod on a secondary ENI, whose link is $ENI. ens5 is the primary's.
REPAIRED = [
    *(
        f"ip link set {link} {change}"
        for link in ("$VETH", "$ENI", "ens5")
        for change in ("down", "mtu 1300", "arp off")
    ),
    "ip link set $VETH name renamed",
    "ip link set $VETH down; ip link set $VETH name renamed; ip link set renamed up || true",
    f"ip link set $VETH address {WRONG_MAC}",
    "ip link set $VETH alias ''",
    "ip link set $VETH group 7",
    BRIDGE + "ip link set $VETH master br0",
    BRIDGE + "ip link set $ENI master br0",
    "ip link set $ENI name other0",
    "ip address flush dev $VETH",
    "ip address flush dev $ENI",
    *(
        f"sysctl -w net.{setting.format(link)}"
        for link in ("$VETH", "$ENI", "ens5", "all")
        for setting in ("ipv4.conf.{}.forwarding=0", "ipv4.conf.{}.rp_filter=1")
    ),
    "sysctl -w net.ipv6.conf.all.forwarding=0",
    "sysctl -w net.ipv6.conf.$VETH.disable_ipv6=1",
    "sysctl -w net.ipv6.conf.$ENI.disable_ipv6=1",
    "ip route replace blackhole $POD",
    "ip route replace $POD dev ens5",
    "ip -6 route delete $POD6",
    "ip route replace unreachable default table $TABLE",
    "ip route flush table $TABLE",
    "ip route add 10.1.0.0/16 dev $ENI",
    "ip rule delete from $POD",
    "ip rule delete to $POD",
    "ip rule delete priority 32766",
    "ip neighbour flush all",
    "ip link delete $VETH",
]
# The change, what doctor says of it, and what undoes it.
NAMED = [
    (
        "tc qdisc add dev $VETH root pfifo limit 0",
        "qdisc pfifo on",
        "tc qdisc delete dev $VETH root",
    ),
    (
        "tc qdisc add dev $ENI root tbf rate 1kbit burst 10 limit 1",
        "qdisc tbf on",
        "tc qdisc delete dev $ENI root",
    ),
    (
        "tc qdisc add dev $VETH ingress; tc filter add dev $VETH ingress u32 match u32 0 0 "
        "action mirred egress redirect dev lo",
        "filter on",
        "tc qdisc delete dev $VETH ingress",
    ),
    (
        f"ip neighbour replace $POD lladdr {WRONG_MAC} dev $VETH",
        f"permanent neighbour {{POD}} at {WRONG_MAC}",
        "ipamctl doctor --fix",
    ),
    (
        f"ip neighbour replace 10.0.0.1 lladdr {WRONG_MAC} dev $ENI",
        "permanent neighbour 10.0.0.1",
        "ip neighbour delete 10.0.0.1 dev $ENI",
    ),
    (
        f"ip link set $ENI address {WRONG_MAC}",
        "no link has its MAC",
        "ip link set $ENI address $MAC",
    ),
    (
        BRIDGE + "ip link set ens5 master br0",
        "ens5 is a port",
        "ip link set ens5 nomaster",
    ),
    ("ip rule delete priority 0", "the local table", "ip rule add priority 0 lookup local"),
    ("ip rule add priority 9 from $POD prohibit", "priority 9", "ip rule delete priority 9"),
    (
        "ip route add blackhole 10.0.0.0/8 table $TABLE",
        "the kernel drops it",
        "ip route delete 10.0.0.0/8 table $TABLE",
    ),
    (
        "ip netns add away; ip link set $VETH netns away",
        "is gone, and it keeps",
        "ip -n away link delete $VETH",
    ),
]


class Scene:
    def __init__(self, node):
        self.node = node
        node.add_in_turn(3)
        node.add("far")
        node.settle()
        self.addresses = node.addresses("far")

    def variables(self):
        node, pod = self.node, self.addresses[4]
        [eni] = (e for e in node.enis() if e["Attachment"]["DeviceIndex"] == node.held()[pod])
        assert eni["Attachment"]["DeviceIndex"]
        return {
            "POD": pod,
            "POD6": self.addresses[6],
            "VETH": node.ip(f"route get {pod}")[0]["dev"],
            "ENI": node.link_of(eni),
            "MAC": eni["MacAddress"],
            "TABLE": eni["Attachment"]["DeviceIndex"] + 1,
        }

    def sh(self, script, variables):
        self.node.sh("".join(f"{k}={v}; " for k, v in variables.items()) + script)

    def works(self):
        node = self.node
        inward = (node.reachable("far", address, 0.3) for address in self.addresses.values())
        return all(inward) and node.seen_by_internet("far", 0.3) == node.address

    def links(self):
        keys = "ifname", "address", "mtu", "ifalias", "master"
        return [
            [*map(link.get, keys), "UP" in link["flags"], "NOARP" in link["flags"]]
            for link in self.node.veths().values()
        ]


@pytest.fixture
def scene(launch):
    return Scene(launch(ENABLE_IPv6="true", WARM_IP_TARGET=1))


def test_what_is_ours_is_put_right(scene):
    for change in REPAIRED:
        print(change)
        before = scene.links()
        scene.sh(change, scene.variables())
        eventually(lambda: "delete $VETH" in change or scene.links() == before, 10)  # noqa: B023
        eventually(scene.works, 10)
        with scene.node.connection("far", "peer") as exchange:  # with full packets
            exchange()
    assert scene.node.run("ipamctl", "doctor").returncode == 0


@pytest.mark.parametrize(
    "half",
    [NAMED[:5], pytest.param(NAMED[5:], marks=thorough)],
    ids=["queues", "links and routing"],
)
def test_doctor_names_the_rest(scene, half):
    for change, named, undo in half:
        print(change)
        variables = scene.variables()
        scene.sh(change, variables)
        for _ in range(4):  # a qdisc shows itself by the packets that it drops
            scene.works()
        findings = json.loads(scene.node.run("ipamctl", "doctor", "-o", "json").stdout)["findings"]
        assert any(named.format(**variables) in each["cause"] for each in findings), findings
        scene.sh(undo, variables)
        eventually(scene.works, 20)
