"""What trace says, against what real packets do."""

import socket

import pytest

from ipamd.lab.client import INTERNET_ADDRESS
from tests.ctl.on_node import as_json, fits, ipamctl, populated
from tests.nodes import LabNode

BURST = 200


@pytest.fixture(scope="module")
def place(lab):
    with populated(lab) as found:
        found.node.stop()
        yield found


@pytest.fixture(scope="module")
def neighbour(lab):
    node = LabNode(lab, "t3.small", {})
    yield node
    node.remove()


def links_taken(node, pod, target, address):
    """The links by which a burst leaves the node, and by which its replies come in."""

    def counters():
        return {link["ifname"]: link["stats64"] for link in node.ip("-stats link")}

    kind = socket.SOCK_DGRAM
    with (
        node.lab.socket(f"{node.name}/{pod}", type=kind) as client,
        node.lab.socket(target, type=kind) as server,
    ):
        server.bind((str(address), 0))
        server.settimeout(10)
        client.settimeout(10)
        first = counters()
        for _ in range(BURST):
            client.sendto(b"out", server.getsockname())
            _, seen = server.recvfrom(16)
        second = counters()
        for _ in range(BURST):
            server.sendto(b"back", seen)
            client.recv(16)
        third = counters()

    def busy(before, after, way):
        return [n for n in after if after[n][way]["packets"] - before[n][way]["packets"] >= BURST]

    return seen[0], busy(first, second, "tx"), busy(second, third, "rx")


@pytest.mark.parametrize("to", ["pod", "vpc", "internet"])
@pytest.mark.parametrize("device", [0, 1, 2])
def test_trace_agrees_with_real_packets(place, neighbour, device, to):
    node, pod, other = place.node, place.on[device], place.on[(device + 1) % 3]
    target, address, eni, priority = {
        "pod": (f"{node.name}/{other}", place.addresses[other], None, 512),
        "vpc": (neighbour.name, neighbour.address, place.enis[device], 1536 if device else 32766),
        "internet": ("internet", INTERNET_ADDRESS, place.enis[0], 1024),
    }[to]
    name = (pod, f"default/{pod}", place.addresses[pod])[device]
    status, found = as_json(node, "trace", name, address)
    assert (status, found["verdict"]) == (0, "passes")
    assert links_taken(node, pod, target, address) == (
        found["source"],
        [found["out"]["leaves_by"]],
        [found["back"]["arrives_on"]],
    )
    assert (found["eni"], found["out"]["priority"]) == (eni, priority)
    assert found["out"]["table"] == (str(device + 1) if priority == 1536 else "main")
    assert found["back"]["leaves_by"] == place.veths[pod]


def test_a_packet_to_the_node_itself_stays_on_it(place):
    node, pod = place.node, place.on[1]
    done = ipamctl(node, "trace", pod, node.address)
    assert (done.returncode, fits(done.stdout)) == (0, True)
    assert "to      the host" in done.stdout
    assert node.lab.connect(f"{node.name}/{pod}", node.name, node.address) == place.addresses[pod]


@pytest.mark.parametrize(
    ("make", "undo", "reason"),
    [
        (
            "iptables -t mangle -I ROUTED-ENI-SET-MARKS -j RETURN",
            "iptables -t mangle -D ROUTED-ENI-SET-MARKS 1",
            "the packets after the first",
        ),
        (
            "ip rule add priority 1000 fwmark 0x80/0x80 lookup 2",
            "ip rule del priority 1000",
            "the VPC drops it",
        ),
        (
            "iptables -t nat -I AWS-SNAT-CHAIN-0 -j RETURN; "
            "ip rule add priority 1000 fwmark 0x80/0x80 lookup 2",
            "iptables -t nat -D AWS-SNAT-CHAIN-0 1; ip rule del priority 1000",
            "without SNAT",
        ),
        (
            "echo 1 > /proc/sys/net/ipv4/conf/{primary}/rp_filter",
            "echo 2 > /proc/sys/net/ipv4/conf/{primary}/rp_filter",
            "rp_filter",
        ),
    ],
    ids=["no marks", "wrong ENI", "no SNAT", "strict rp_filter"],
)
def test_a_packet_that_is_lost_is_said_to_be(place, make, undo, reason):
    node, pod = place.node, place.on[1]
    node.sh(make.format(primary=place.links[0]))
    try:
        status, found = as_json(node, "trace", pod, INTERNET_ADDRESS)
        assert (status, found["verdict"]) == (1, "dropped")
        assert reason in found["reason"]
        assert node.seen_by_internet(pod, 0.4) is None
    finally:
        node.sh(undo.format(primary=place.links[0]))


def test_a_rule_that_needs_a_port_is_named_and_not_guessed_at(place):
    rule = "PREROUTING -d 172.20.0.10/32 -p udp -m udp --dport 53 -j DNAT --to-destination 10.0.0.2"
    place.node.sh(f"iptables -t nat -A {rule}")
    _, found = as_json(place.node, "trace", place.on[0], "172.20.0.10")
    assert found["undecided"] == [f"-A {rule}"]


@pytest.mark.parametrize(
    ("pod", "to", "message"),
    [
        ("wbe-1", "10.0.0.2", "did you mean web-1?"),
        ("\033[2J", "10.0.0.2", r"'\x1b[2J' is not a pod"),
        ("web-1", "10.0.0.256", "is not an address or a pod"),
    ],
)
def test_a_mistyped_argument_is_explained(place, pod, to, message):
    done = ipamctl(place.node, "trace", pod, to)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
