"""IPv6, dual stack and egress, with real packets whose source the far side checks."""

import json
import socket
import tarfile
from ipaddress import ip_address

from ipamd.model import V4_EGRESS
from tests.ctl.on_node import as_json, besides_daemon, doctor, ipamctl, named
from tests.nodes import INTERNET, PEER, Sandbox, eventually

IPV6_ONLY = {"ENABLE_IPv4": "false", "ENABLE_IPv6": "true"}
DUAL = {"ENABLE_IPv6": "true"}


def state(node):
    listed = node.sh("ip -6 rule; ip -6 route show table all; sysctl net.ipv6.conf.all.forwarding")
    return sorted(line for line in listed.splitlines() if "table local" not in line)


def trace(node, *words):
    return as_json(node, "trace", *words)[1]


def works_in_both(node, pod):
    addresses = node.addresses(pod)
    assert node.seen_by_internet(pod, family=6) == addresses[6]
    assert node.seen_by_internet(pod) == node.address
    assert all(node.reachable(pod, address) for address in addresses.values())


def test_an_ipv6_pod_has_its_own_address_and_reaches_ipv4_as_the_node(launch):
    node = launch(**IPV6_ONLY, AWS_VPC_K8S_CNI_EXTERNALSNAT="true")
    other = launch(start=False)
    node.add("web")
    [address] = node.addresses("web").values()
    assert [address in prefix for prefix in node.prefixes6()] == [True]
    assert not node.held()
    works_in_both(node, "web")
    assert node.lab.connect(f"{node.name}/web", other.name, other.address) == node.address
    assert node.lab.connect(node.name, f"{node.name}/web", address) == node.address6

    assert not doctor(node)["findings"]
    found = trace(node, address, INTERNET[6])
    assert (found["verdict"], found["source"], found["pool"]) == ("passes", str(address), "")
    assert found["eni"] == node.primary_eni
    found = trace(node, "web", other.address)
    assert (found["verdict"], found["source"]) == ("passes", str(node.address))
    assert ip_address(found["address"]) in V4_EGRESS


def test_without_egress_an_ipv6_pod_has_no_ipv4_and_is_usable_at_once(launch):
    node = launch(**IPV6_ONLY, ENABLE_V4_EGRESS="false")
    for number in range(5):
        sandbox = Sandbox(node, f"p{number}")
        with (
            node.lab.socket(sandbox.target, socket.AF_INET6, socket.SOCK_DGRAM) as pod,
            node.lab.socket("peer", socket.AF_INET6, socket.SOCK_DGRAM) as peer,
        ):
            pod.bind(("::", 0))
            pod.settimeout(5)
            peer.settimeout(5)
            [address] = sandbox.call("ADD").addresses
            peer.sendto(b"x", (str(address), pod.getsockname()[1]))  # sent once, and never again
            pod.sendto(*pod.recvfrom(1))
            assert ip_address(peer.recvfrom(1)[1][0]) == address
    assert node.lab.connect(sandbox.target, "peer", PEER[4]) is None
    assert "default/p0 has none" in ipamctl(node, "trace", "p0", PEER[4]).stderr


def test_an_ipv4_pod_reaches_ipv6_as_the_node(launch):
    node = launch(ENABLE_V6_EGRESS="true")
    _, far = node.on_both_enis()
    assert node.addresses("far") == {4: far}
    assert not node.prefixes6()
    assert node.seen_by_internet("far", family=6) == node.address6
    assert node.seen_by_internet("far") == node.address
    assert trace(node, "far", INTERNET[6])["source"] == str(node.address6)
    assert not doctor(node)["findings"]


def test_dual_stack_pods_meet_across_nodes_and_take_host_ports_in_both_families(launch):
    one, two = launch(**DUAL), launch(**DUAL)
    one.on_both_enis()
    one.add("web", host_ports=[(8080, 80)])
    two.add("db")
    web, db = f"{one.name}/web", f"{two.name}/db"
    for family, host in (4, one.address), (6, one.address6):
        here, there = one.addresses("web")[family], two.addresses("db")[family]
        assert one.lab.connect(web, db, there) == here
        assert one.lab.connect(db, web, here) == there
        assert one.lab.connect(web, f"{one.name}/near", one.addresses("near")[family]) == here
        assert one.lab.connect("peer", web, here, port=80, via=(host, 8080)) == PEER[family]
        found = trace(one, here, "near")
        assert (found["verdict"], found["source"]) == ("passes", str(here))
    assert not doctor(one)["findings"]
    assert one.metric("ipamd_repairs_total") == 0


def test_ipv6_leaves_by_the_secondary_eni_that_holds_it_and_is_repaired(launch, group):
    node = launch(**DUAL, IPAMD_SECURITY_GROUPS=group(admits=["0.0.0.0/0", "::/0"]))
    node.add("web", host_ports=[(8080, 80)])
    address, web = node.addresses("web")[6], f"{node.name}/web"
    [device] = (device for prefix, device in node.prefixes6().items() if address in prefix)
    assert device > 0
    works_in_both(node, "web")
    assert node.lab.connect("peer", web, address, port=80, via=(node.address6, 8080)) == PEER[6]
    assert trace(node, "web", INTERNET[6])["out"]["priority"] == 1536

    node.settle()
    [veth], link, healthy = node.veths(), node.link_of(node.enis()[device]), state(node)
    for damage in (
        "ip -6 rule delete priority 512; ip -6 rule delete priority 1536",
        f"ip -6 route flush table {device + 1}",
        f"ip route delete {address}",
        f"ip address delete fe80::1/64 dev {veth}",
        f"ip link set {veth} down; ip link set {veth} up",
        f"ip link set {link} down",
        f"ip route add {PEER[6]} via fe80:ec2::1 dev {link}",
        "sysctl -w net.ipv6.conf.all.forwarding=0",
    ):
        before = node.metric("ipamd_repairs_total")
        node.sh(damage)
        eventually(lambda before=before: node.metric("ipamd_repairs_total") > before, 10)
        eventually(lambda: state(node) == healthy, 10)
        assert node.reachable("web", address), damage
    node.sh("ip -6 rule flush; ip -6 route delete default")
    eventually(lambda: node.lab.connect(node.name, "internet", INTERNET[6], timeout=0.3))


def test_both_addresses_outlast_a_lost_database_and_a_change_of_settings(launch):
    node = launch(start=False)
    node.start(**IPV6_ONLY)
    sandbox = Sandbox(node)
    added = sandbox.call("ADD")
    previous = {"prevResult": added.document}

    def holds():
        assert node.lab.connect(sandbox.target, "internet", INTERNET[6]) == added.address
        assert node.lab.connect(sandbox.target, "internet", INTERNET[4]) == node.address
        assert sandbox.call("CHECK", previous).status == 0

    node.kill()
    node.sh("rm -f /var/run/aws-node/ipamd.db* /var/run/aws-node/ipam.json")
    node.start(**IPV6_ONLY)
    node.add("next")
    works_in_both(node, "next")
    holds()
    node.delete("next")

    node.restart()
    node.add("plain")
    assert list(node.addresses("plain")) == [4]
    holds()
    node.sh(f"ip -n {sandbox.name} -6 route delete default")
    assert "default via fe80::1" in sandbox.call("CHECK", previous).text
    assert sandbox.call("DEL").status == 0
    node.delete("plain")
    eventually(lambda: not node.pod_state())
    eventually(
        lambda: "AWS" not in node.sh("ip6tables-save") and "172.0" not in node.sh("iptables-save")
    )
    eventually(lambda: "fwmark" not in node.sh("ip -6 rule"))


def test_doctor_repairs_ipv6_and_bundle_and_uninstall_cover_it(launch):
    node = launch(**DUAL)
    node.add("web")
    address = node.addresses("web")[6]
    node.stop()
    node.sh(f"ip route delete {address}; ip6tables -t mangle -F PREROUTING")
    node.sh("sysctl -w net.ipv6.conf.all.forwarding=0")
    node.lab.run(f"{node.name}/web", ["ip", "-6", "route", "delete", "default"])
    findings = doctor(node)["findings"]
    assert named(findings, "default/web", address, "is missing")
    assert named(findings, "default/web", "in the pod", "fe80::1")
    assert named(findings, "the node", "ipv6.conf.all.forwarding")
    assert named(findings, "the node", "ip6tables")
    assert not besides_daemon(doctor(node, "--fix"))
    works_in_both(node, "web")

    assert ipamctl(node, "bundle", "/run/b.tar.gz").returncode == 0
    with tarfile.open(node.path("/run/b.tar.gz")) as archive:
        files = {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}
    assert f"to {address} lookup main" in files["kernel.txt"]
    assert "# ip6tables" in files["iptables.txt"]
    assert "database.json" not in json.loads(files["about.json"])["missing"]

    assert ipamctl(node, "uninstall", "--force").returncode == 0
    assert not node.pod_state()
    assert "AWS" not in node.sh("ip6tables-save")
    assert "fwmark" not in node.sh("ip -6 rule")
