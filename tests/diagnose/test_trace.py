"""What trace says, against what real packets do."""

import json
import random
import socket
import subprocess
from collections import Counter
from functools import partial

import pytest

from ipamd.lab.client import INTERNET_ADDRESS, PEER_ADDRESS
from tests import seeds
from tests.ctl.on_node import as_json, besides_daemon, check, doctor, fits, ipamctl, populated
from tests.diagnose import damage
from tests.nodes import LabNode
from tests.thorough import THOROUGH
from tests.vpc import permission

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
    match = '-d 172.20.0.10/32 -p udp -m comment --comment "kube-system/dns cluster IP"'
    rule = f"PREROUTING {match} -m udp --dport 53 -j DNAT --to-destination 10.0.0.2"
    place.node.sh(f"iptables -t nat -A {rule}")
    status, found = as_json(place.node, "trace", place.on[0], "172.20.0.10")
    assert (status, found["verdict"], found["undecided"]) == (0, "translated", [f"-A {rule}"])
    _, found = as_json(place.node, "trace", place.on[0], "172.20.0.10", "53/tcp")
    assert (found["verdict"], "not on 53/TCP" in found["reason"]) == ("dropped", True)


@pytest.mark.parametrize(
    ("match", "verdict"),
    [("", "passes"), ("-d 10.0.0.0/8", "passes"), (f"-d {PEER_ADDRESS}", "unknown")],
    ids=["any address", "a network", "this address"],
)
def test_a_host_is_not_called_unreachable_because_another_port_is_translated(place, match, verdict):
    node, pod = place.node, place.on[0]
    rule = f"PREROUTING {match} -p tcp --dport 30081 -j DNAT --to {place.addresses[place.on[1]]}"
    node.sh(f"iptables -t nat -A {rule}")
    try:
        assert as_json(node, "trace", pod, PEER_ADDRESS, 8080)[1]["verdict"] == verdict
        assert node.lab.connect(f"{node.name}/{pod}", "peer", PEER_ADDRESS, port=8080)
    finally:
        node.sh(f"iptables -t nat -D {rule}")


def test_a_firewall_in_a_table_of_its_own_is_named_by_doctor_trace_and_the_kernel(place):
    node, pod, other = place.node, place.on[1], place.on[2]
    chain = "add table inet host; add chain inet host fw { type filter hook forward priority 10; }"
    named = "rule 'tcp dport != 22 reject' (nftables table inet host, chain fw, handle 2)"
    node.sh(f"nft '{chain}; add rule inet host fw tcp dport != 22 reject'")
    try:
        assert any(named in finding["cause"] for finding in doctor(node)["findings"])
        done = ipamctl(node, "trace", pod, other, "--live")
        assert (done.returncode, fits(done.stdout)) == (1, True)
        assert f"Dropped: {named} dropped the probe" in " ".join(done.stdout.split())
        assert as_json(node, "trace", pod, other)[1]["verdict"] == "unknown"
        node.sh("nft 'flush chain inet host fw; add rule inet host fw limit rate over 9/day drop'")
        assert check(doctor(node), "paths")["state"] == "unknown"
    finally:
        node.sh("nft delete table inet host")
    assert "routed-eni-trace" not in node.sh("nft list tables")


@pytest.mark.parametrize("hook", ["input", "forward"], ids=["in the pod", "on the node"])
def test_a_rule_that_drops_only_the_servers_later_packets_is_found(place, hook):
    node, pod = place.node, place.on[0]
    nft = f"ip netns exec {pod} nft" if hook == "input" else "nft"
    rule = f"ip daddr {place.addresses[pod]} tcp flags & (syn | ack) == ack drop"
    node.sh(
        f"{nft} 'table ip late {{ chain c {{ type filter hook {hook} priority 9; {rule}; }}; }}'"
    )
    try:
        assert as_json(node, "trace", pod, INTERNET_ADDRESS, 80)[1]["verdict"] == "dropped"
        assert node.seen_by_internet(pod, 0.4) is None
    finally:
        node.sh(f"{nft} delete table ip late")


def test_a_service_with_one_failing_endpoint_never_passes_even_if_the_probe_connects(place):
    node, good, bad = place.node, place.addresses[place.on[1]], place.addresses[place.on[2]]
    node.sh(f"""nft 'table ip two {{
        chain pre {{ type nat hook prerouting priority -100;
            ip daddr 172.20.9.9 dnat to numgen inc mod 2 map {{ 0 : {good}, 1 : {bad} }}; }}
        chain fw {{ type filter hook forward priority 10; ip daddr {bad} drop; }}
    }}'""")
    try:
        with node.lab.socket(f"{node.name}/{place.on[1]}") as listener:
            listener.bind(("", 80))
            listener.listen()
            status, found = as_json(node, "trace", place.on[0], "172.20.9.9", "--live")
    finally:
        node.sh("nft delete table ip two")
    assert (status, found["verdict"], found["live"]["result"]) == (0, "unknown", "connected")
    assert f"1 of 2 endpoints fail, such as {bad}" in found["reason"]


def test_security_groups_are_examined_if_the_credentials_allow_it(place, neighbour, vpc):
    lab, node, pod, closed = place.node.lab, place.node, place.on[1], vpc.group()
    rules = [permission(["10.0.0.0/16"], "tcp", (80, 90))]
    lab.ec2("AuthorizeSecurityGroupIngress", GroupId=closed, IpPermissions=rules)
    before = [each["GroupId"] for each in node.enis()[1]["Groups"]]
    modify = partial(lab.ec2, "ModifyNetworkInterfaceAttribute", NetworkInterfaceId=place.enis[1])
    inward = "trace", neighbour.address, pod
    modify(Groups=[closed])
    try:
        for port, verdict, seconds in ((85, "passes", 10), (91, "dropped", 0.3)):
            assert as_json(node, *inward, port)[1]["verdict"] == verdict
            target = f"{node.name}/{pod}", place.addresses[pod]
            seen = lab.connect(neighbour.name, *target, port=port, timeout=seconds)
            assert bool(seen) == (verdict == "passes")
        lab.ec2("RevokeSecurityGroupIngress", GroupId=closed, IpPermissions=rules)
        assert any(each["check"] == "groups" for each in doctor(node)["findings"])
        node.fault("deny", action="DescribeSecurityGroups")
        assert "security groups" in as_json(node, *inward, 91)[1]["not_examined"]
    finally:
        lab.clear_faults()
        modify(Groups=before)


def test_a_configuration_ahead_of_ours_that_calls_a_missing_plugin_is_found(place):
    folder = place.node.path("/etc/cni/net.d")
    copy = json.loads((folder / "10-aws.conflist").read_text())
    copy["plugins"].append({"type": "cilium-cni"})
    (folder / "05-cilium.conflist").write_text(json.dumps(copy))
    try:
        [finding] = besides_daemon(doctor(place.node))
    finally:
        (folder / "05-cilium.conflist").unlink()
    assert "calls /opt/cni/bin/cilium-cni, which is missing" in finding["cause"]


def test_an_eni_without_carrier_is_named_and_nothing_passes_through_it(launch):
    node = launch(WARM_ENI_TARGET=0)
    _, far = node.on_both_enis()
    node.settle()
    eni = node.enis()[1]
    name = node.link_of(eni)
    [link] = node.ip(f"link show {name}")
    in_router = ["nsenter", f"--target={node.lab.pid}", "--net"]
    subprocess.run(
        [*in_router, "ip", "link", "set", f"port{link['link_index']}", "down"], check=True
    )
    assert not node.reachable("far", far, 0.3)
    for ends in (("far", "10.0.0.2"), ("10.0.0.2", "far")):
        found = as_json(node, "trace", *ends, 80)[1]
        assert found["verdict"] == "dropped"
        assert f"link {name} has no carrier" in found["reason"]
    causes = {(each["subject"], each["cause"]) for each in doctor(node)["findings"]}
    assert (eni["NetworkInterfaceId"], f"link {name} has no carrier") in causes


def test_trace_follows_a_host_port_inward_and_back(launch):
    node = launch()
    address = node.add("web", host_ports=[(9001, 8080)])["web"]
    status, found = as_json(node, "trace", "outside", node.address, 9001)
    [path] = found["paths"]
    assert (status, path["destination"], path["port"]) == (0, str(address), 8080)
    assert found["back"]["leaves_by_eni"] == node.primary_eni
    via = {"port": 8080, "via": (node.address, 9001), "timeout": 20}
    assert node.lab.connect("internet", f"{node.name}/web", address, **via) == INTERNET_ADDRESS


@pytest.mark.timeout(seeds.scaled(300))
def test_after_random_damage_the_verdict_agrees_with_a_real_connection(place):
    chance, verdicts = random.Random(seeds.SEED), Counter()
    with damage.site(place) as site:
        for number in range(seeds.scaled(45 if THOROUGH else 20)):
            flow = chance.choice(site.flows)
            with site.damaged(chance, flow) as script:
                found = site.trace(flow, live=False)
                verdict = found["verdict"]
                verdicts[verdict] += 1
                if verdict == "unknown":
                    continue
                connects = site.connects(flow, 20 if verdict == "passes" else 0.2)
                assert connects == (verdict == "passes"), (script, flow, found["reason"])
                # A probe that no rule of nftables drops has to wait for its timeout.
                is_quick = verdict == "passes" or "nft" in found["reason"]
                if flow.client != "peer" and is_quick and number % 2:
                    live = site.trace(flow, live=True)
                    assert live["verdict"] == verdict, (script, flow, live["reason"])
    assert min(verdicts["passes"], verdicts["dropped"]) > verdicts["unknown"], verdicts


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
