"""A pod's further interfaces, as Multus adds them."""

import socket
from ipaddress import ip_address

import pytest

from tests.ctl.on_node import besides_daemon, doctor, named
from tests.nodes import PEER, Sandbox, eventually

SETTINGS = {"ENABLE_IPv6": "true", "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS": "10.1.0.0/16"}


@pytest.fixture
def pod(launch):
    """eth0 is on the primary ENI, and net1 and net2 on another."""
    node = launch(**SETTINGS)
    pod = Sandbox(node)
    pod.at = {"eth0": pod.call("ADD").addresses}
    node.add("a", "b")
    pod.at |= {name: pod.call("ADD", CNI_IFNAME=name).addresses for name in ("net1", "net2")}
    assert [node.held()[addresses[0]] > 0 for addresses in pod.at.values()] == [False, True, True]
    return pod


def seen_by_peer(pod, version, source=None, link=None):
    lab, family = pod.node.lab, socket.AF_INET if version == 4 else socket.AF_INET6
    with lab.socket("peer", family) as listener, lab.socket(pod.target, family) as client:
        listener.listen()
        client.settimeout(3)
        if source:
            client.bind((str(source), 0))
        if link:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())
        client.connect((str(PEER[version]), listener.getsockname()[1]))
        connection, (seen, *_) = listener.accept()
        connection.close()
    return ip_address(seen)


def each_answers_by_itself(pod):
    for name, addresses in pod.at.items():
        for address in addresses:
            assert pod.node.reachable(pod.name, address), address
            assert seen_by_peer(pod, address.version, source=address) == address
            assert seen_by_peer(pod, address.version, link=name) == address
    for address in pod.at["eth0"]:
        assert {seen_by_peer(pod, address.version) for _ in range(8)} == {address}


def test_each_interface_answers_by_itself_under_any_rp_filter(pod):
    for mode in (0, 1, 2):
        setting = f"sysctl -qw net.ipv4.conf.all.rp_filter={mode}"
        pod.node.sh(f"{setting}; ip netns exec {pod.name} {setting}")
        each_answers_by_itself(pod)
    assert doctor(pod.node)["findings"] == []


def test_eth0_stays_first_when_it_is_made_again_and_a_del_leaves_no_rule(pod):
    node = pod.node
    node.sh(f"ip -n {pod.name} link delete eth0")
    eventually(lambda: node.reachable(pod.name, pod.at["eth0"][0], 0.3))
    each_answers_by_itself(pod)
    for name in ("net1", "net2"):
        assert pod.call("DEL", CNI_IFNAME=name).status == 0
        del pod.at[name]
        each_answers_by_itself(pod)
    assert "1536:" not in node.sh(f"ip -n {pod.name} rule; ip -n {pod.name} -6 rule")


def test_doctor_repairs_an_interface_whose_default_route_rivals_eth0s(pod):
    node, inside = pod.node, f"ip -n {pod.name}"
    node.stop()
    node.sh(f"""{inside} rule delete from {pod.at["net1"][0]}
        {inside} route append default via 169.254.1.1 dev net1""")
    found = doctor(node, "--fix")
    assert named(found["fixed"], "default/pod", "in the pod", "1536: from")
    assert besides_daemon(found) == []
    assert [
        r["dev"] for r in node.ip(f"-n {pod.name} route show default") if "metric" not in r
    ] == ["eth0"]
    each_answers_by_itself(pod)
