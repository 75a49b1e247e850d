"""Doctor on a node whose daemon is down, so that nothing else repairs the damage."""

import select
import socket
from typing import NamedTuple

import pytest

from tests.ctl.on_node import (
    besides_daemon,
    check,
    doctor,
    fits,
    ipamctl,
    kernel_state,
    named,
    populated,
)
from tests.nodes import eventually


@pytest.fixture(scope="module")
def place(lab):
    # The peer sees a pod's own address, so traffic to it takes the pod's own ENI.
    with populated(lab, AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS="10.1.0.0/16") as found:
        found.node.stop()
        yield found


def fill(place, text):
    """`pod` is on the first secondary ENI."""
    pod = place.on[1]
    return text.format(
        pod=pod,
        name=f"default/{pod}",
        address=place.addresses[pod],
        veth=place.veths[pod],
        eni=place.enis[1],
        link=place.links[1],
        primary_eni=place.enis[0],
        primary=place.links[0],
    )


def flows(place, traffic, timeout=0.4):
    node, pod = place.node, place.on[1]
    match traffic:
        case "vpc":
            return node.seen_by_peer(pod, timeout) == place.addresses[pod]
        case "internet":
            return node.seen_by_internet(pod, timeout) == node.address
        case "node":
            return node.lab.connect(node.name, "peer", "10.1.0.10", timeout=timeout) == node.address
        case "jumbo":
            with (
                node.lab.socket("peer", type=socket.SOCK_DGRAM) as sender,
                node.lab.socket(f"{node.name}/{pod}", type=socket.SOCK_DGRAM) as receiver,
            ):
                receiver.bind((str(place.addresses[pod]), 0))
                sender.sendto(bytes(8900), receiver.getsockname())
                return bool(select.select([receiver], [], [], timeout)[0])


class Damage(NamedTuple):
    script: str
    subject: str
    cause: str
    lost: str


NODE = "the node"
FIXABLE = {
    "rule from a pod": Damage(
        "ip rule del from {address} priority 1536", "{name}", "1536: from {address}", "vpc"
    ),
    "all rules": Damage("ip rule flush", NODE, "32766", "vpc"),
    "rule for marks": Damage("ip rule del priority 1024", NODE, "fwmark 0x80", "internet"),
    "route to a pod": Damage("ip route del {address}", "{name}", "route '{address}/32'", "vpc"),
    "table of an ENI": Damage("ip route flush table 2", "{eni}", "in table 2 is missing", "vpc"),
    "ENI down": Damage("ip link set {link} down", "{eni}", "{link} is down", "vpc"),
    "veth down": Damage("ip link set {veth} down", "{name}", "{veth} is down", "vpc"),
    "veth deleted": Damage("ip link del {veth}", "{name}", "{veth} is gone", "vpc"),
    "MTU of an ENI": Damage("ip link set {link} mtu 1500", "{eni}", "MTU 1500, not 9001", "jumbo"),
    "main-table route by a secondary ENI": Damage(
        "ip route add 10.1.0.0/16 via 10.0.0.1 dev {link} onlink src $(ip -4 -o address show "
        "{primary} | grep -o '10[0-9.]*' | head -1)",
        "{eni}",
        "sends the node's traffic out by this secondary ENI",
        "node",
    ),
    "alias on the host": Damage(
        "ip address add {address}/20 dev {link} noprefixroute", "{name}", "also the host's", "vpc"
    ),
    "ip_forward": Damage("echo 0 > /proc/sys/net/ipv4/ip_forward", NODE, "ip_forward is 0", "vpc"),
    "forwarding on one link": Damage(
        "echo 0 > /proc/sys/net/ipv4/conf/{link}/forwarding", "{eni}", "forwarding is 0", "vpc"
    ),
    "strict rp_filter": Damage(
        "echo 1 > /proc/sys/net/ipv4/conf/{primary}/rp_filter",
        "{primary_eni}",
        "rp_filter is 1",
        "internet",
    ),
    "NAT flushed": Damage("iptables -t nat -F", NODE, "AWS-SNAT-CHAIN-0", "internet"),
    "FORWARD DROP": Damage(
        "iptables -F FORWARD; iptables -P FORWARD DROP", NODE, "FORWARD policy", "vpc"
    ),
    "route in the pod": Damage(
        "ip -n {pod} route del default", "{name}", "in the pod, route 'default", "vpc"
    ),
    "neighbour in the pod": Damage(
        "ip -n {pod} neigh replace 169.254.1.1 dev eth0 lladdr 02:00:00:00:00:01",
        "{name}",
        "in the pod, neighbour",
        "vpc",
    ),
    "address in the pod": Damage(
        "ip -n {pod} address flush dev eth0", "{name}", "in the pod, address {address}", "vpc"
    ),
    "MTU in the pod": Damage(
        "ip -n {pod} link set eth0 mtu 1400", "{name}", "eth0 has MTU 1400", "jumbo"
    ),
    "link in the pod": Damage(
        "ip -n {pod} link set eth0 down name x0", "{name}", "eth0 is down or renamed", "vpc"
    ),
    "default route": Damage("ip route del default", NODE, "route 'default", "internet"),
}


@pytest.mark.parametrize("damage", FIXABLE.values(), ids=list(FIXABLE))
def test_damage_is_named_and_traffic_returns_after_fix(place, damage):
    eventually(lambda: flows(place, damage.lost, 2))
    place.node.sh(fill(place, damage.script))
    lost = not flows(place, damage.lost)
    found = doctor(place.node, "--fix")
    assert lost
    assert named(found["fixed"], fill(place, damage.subject), fill(place, damage.cause)), found
    assert besides_daemon(found) == []
    eventually(lambda: flows(place, damage.lost, 2))


@pytest.mark.parametrize(
    ("make", "undo", "cause"),
    [
        (
            "ip rule add from {address} lookup main priority 900",
            "ip rule del priority 900",
            "900: from {address}",
        ),
        (
            "ip rule add from {address} blackhole priority 900",
            "ip rule del priority 900",
            "priority 900",
        ),
        (
            "iptables -I FORWARD -s {address} -j REJECT",
            "iptables -D FORWARD -s {address} -j REJECT",
            "-j REJECT",
        ),
    ],
    ids=["a rule to the wrong ENI", "a blackhole", "a firewall rule"],
)
def test_what_others_put_in_the_way_is_named_and_left_alone(place, make, undo, cause):
    place.node.sh(fill(place, make))
    try:
        [finding] = besides_daemon(doctor(place.node, "--fix"))
        assert named([finding], fill(place, "{name}"), fill(place, cause)), finding
        assert not flows(place, "vpc")
    finally:
        place.node.sh(fill(place, undo))


def test_a_plain_doctor_reports_by_the_daemons_settings_and_changes_nothing(place):
    node = place.node
    files = "cd /run/aws-node; ls -a; sha256sum ipam*.db* ipam.json"
    node.sh(fill(place, "ip route flush table 2; echo garbage > /run/aws-node/ipam.json"))
    before = kernel_state(node), node.sh(files), node.enis()
    done = ipamctl(node, "doctor", env={"AWS_VPC_ENI_MTU": "1500", "WARM_IP_TARGET": "x"})
    assert (kernel_state(node), node.sh(files), node.enis()) == before
    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert fits(done.stdout)
    assert fill(place, "{eni} Cause route") in text
    assert fill(place, "{name}") in text
    assert "ipamd does not answer" in text
    assert "ipam.json is damaged" in text
    assert "MTU 9001" not in text
    assert besides_daemon(doctor(node, "--fix")) == []


def test_fix_keeps_off_a_node_whose_daemon_is_starting(place):
    node = place.node
    node.sh("ip route flush table 2")
    done = node.run("flock", "/run/aws-node", "ipamctl", "doctor", "--fix")
    assert (done.returncode, node.ip("route show table 2")) == (1, [])
    assert "starting or stuck" in done.stderr
    assert besides_daemon(doctor(node, "--fix")) == []


def test_fix_leaves_a_node_that_another_plugin_runs_alone(place):
    node, plugin = place.node, "/opt/cni/bin/aws-cni"
    node.sh(f"mv {plugin} {plugin}.ours; echo theirs > {plugin}; ip route flush table 2")
    try:
        before = kernel_state(node)
        found = doctor(node, "--fix")
        assert (kernel_state(node), node.sh(f"cat {plugin}").strip()) == (before, "theirs")
        [finding] = found["findings"]
        assert named([finding], NODE, "is another plugin's")
    finally:
        node.sh(f"mv {plugin}.ours {plugin}")
        doctor(node, "--fix")


def test_fix_changes_no_network_by_settings_that_it_would_have_to_guess(place):
    node, settings = place.node, "/run/aws-node/settings.json"
    node.sh(f"mv {settings} {settings}.away")
    try:
        before = kernel_state(node)
        found = doctor(node, "--fix", env={"AWS_VPC_K8S_CNI_EXTERNALSNAT": "true"})
        assert (kernel_state(node), found["fixed"]) == (before, [])
        nat = [finding for finding in found["findings"] if finding["check"] == "iptables"]
        assert nat
        assert all("settings are unknown" in f["remedy"] and not f["fixable"] for f in nat)
    finally:
        node.sh(f"mv {settings}.away {settings}")


def test_rules_move_to_the_kubelets_iptables_mode(launch):
    node = launch()
    node.add("web")
    node.stop()
    node.sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
    found = doctor(node, "--fix")
    assert named(found["fixed"], NODE, "are in iptables-nft", "kubelet uses iptables-legacy")
    assert "AWS" not in node.sh("iptables-nft-save")
    assert node.seen_by_internet("web") == node.address


def test_without_its_database_a_node_is_judged_by_the_kernel_and_ec2(launch):
    node = launch()
    addresses = node.add("web", "db")
    node.stop()
    node.sh("cd /run/aws-node; rm ipamd.db-*; echo garbage > ipamd.db; ip -n db route del default")
    found = doctor(node, "--fix")
    assert named(found["fixed"], NODE, "ipamd.db is damaged")
    assert named(found["fixed"], "default/db", "in the pod")
    assert (besides_daemon(found), check(found, "routing")["state"]) == ([], "ok")
    assert node.seen_by_internet("db") == node.address
    node.start()
    assert {p["name"]: p["address"] for p in node.report()["pods"]} == {
        name: str(address) for name, address in addresses.items()
    }
