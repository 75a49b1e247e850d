"""Scenarios for the datapath alone, each run as a program on a lab node that has no daemon."""

import socket
import subprocess
import sys
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ipamd import config
from ipamd.agent.sandboxes.recovery import recover
from ipamd.datapath import conntrack
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.nat import iptables
from ipamd.datapath.netlink import queries
from ipamd.datapath.netlink.monitor import Monitor, Watched
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import naming, veth
from ipamd.datapath.routing import declared, drift
from ipamd.datapath.routing.declared import Node, WiredPod
from ipamd.errors import KernelError
from ipamd.model import V4_EGRESS, V6_EGRESS, Allocation, Instance, Sandbox, Subnet
from tests.nodes import eventually

HOST = IPv6Address("2001:db8::1")
PODS = IPv6Network("2001:db8:0:0:1::/80")
host = Netlink()


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True).stdout


def namespace_for(number):
    sh(f"ip netns add n{number}; ip -n n{number} link set lo up")
    return PodNamespace(f"/var/run/netns/n{number}")


def wire(number, namespace, ifname="eth0"):
    sandbox = Sandbox(f"c{number}", ifname)
    name = naming.spare_name("eni", sandbox)
    allocation = Allocation(sandbox, PODS[number], name, mtu=1500, second=V4_EGRESS[number])
    pod = WiredPod(allocation, 0, None)
    return pod._replace(ifindex=veth.wire(host, namespace, pod, True).host_ifindex)


def udp():
    made = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    made.settimeout(0.9)  # a lost neighbour solicitation is repeated after a second
    made.bind(("::", 0))
    return made


def first_packets():
    sh(f"ip address add {HOST} dev lo")
    for number in range(1, 21):
        with namespace_for(number) as namespace, udp() as outside:
            with namespace.entered():
                inside = udp()
            pod = wire(number, namespace)
            eventually(lambda n=number: queries.is_local(namespace.netlink, PODS[n]), every=0)
            outside.sendto(b"x", (str(PODS[number]), inside.getsockname()[1]))
            inside.sendto(*inside.recvfrom(1))
            assert outside.recvfrom(1)[1][0] == str(PODS[number])
            assert not list(veth.faults(queries.snapshot(host), namespace, pod))


def second_interface():
    with namespace_for(1) as namespace:
        pods = wire(1, namespace), wire(2, namespace, "net1")
        for pod in pods:
            assert not list(veth.faults(queries.snapshot(host), namespace, pod))
    assert "nexthop" not in sh("ip -n n1 -6 route")
    assert "dev eth0" in sh(f"ip -n n1 route get {HOST}")


def all_or_nothing():
    before = queries.snapshot(host, [4])
    with namespace_for(1) as namespace:
        sandbox = Sandbox("c", "eth0")
        refused = IPv6Address("ff02::5")
        allocation = Allocation(sandbox, IPv4Address("198.18.0.1"), "v", mtu=1500, second=refused)
        try:
            veth.wire(host, namespace, WiredPod(allocation, 0, None), True)
        except KernelError:
            veth.delete_pending(host)
            assert queries.snapshot(host, [4]) == before
        else:
            raise AssertionError("it was wired")


def notices():
    monitor = Monitor(host.port, (4, 6))
    monitor.watch(Watched((), {}, ["eni"], "routed-eni/", (), declared.PRIORITIES, None))
    with namespace_for(1) as namespace:
        pod = wire(1, namespace)
        name = pod.allocation.veth
        sh(f"ip -6 route add default via fe80::2 dev {name} proto ra metric 9")
        seen = monitor.read()
        assert not seen.routing
        assert not seen.stripped
        sh(f"ip -6 route delete default dev {name} metric 9")
        assert monitor.read().routing
        sh(f"ip address delete fe80::1/64 dev {name}")
        assert monitor.read().stripped == {pod.ifindex}
        veth.cut(host, pod)
        veth.delete_pending(host)
        assert not monitor.read().routing


def adoption():
    with namespace_for(1) as namespace:
        pod = wire(1, namespace)
    sh(f"ip link set {pod.allocation.veth} alias ''")
    sh("ip link add veth0a1b2c3d up type veth peer name v4if0")
    sh(f"ip route add {V4_EGRESS[9]} dev veth0a1b2c3d")
    entry = Allocation(pod.allocation.sandbox, PODS[1], "")
    gone = Allocation(Sandbox("gone", "eth0"), PODS[2], "", second=V4_EGRESS[2])
    recovered = recover(queries.snapshot(host), [gone], [entry], "eni")
    assert recovered.pods == recovered.unlabelled == [pod]
    assert recovered.freed == set(gone.addresses)
    assert recovered.foreign_egress == {V4_EGRESS[9]}


def scrubbing():
    for one, other, stranger in (PODS[1], PODS[2], HOST), (V4_EGRESS[1], V4_EGRESS[2], "10.9.9.9"):
        for port, address in enumerate((one, other), 1):
            entry = f"conntrack -I -p udp -t 100 --sport {port} --dport 53"
            sh(f"{entry} -s {address} -d {stranger}; {entry} -s {stranger} -d {address}")
    conntrack.forget([PODS[1], V4_EGRESS[1]])
    left = sh("conntrack -L -f ipv6 -p udp; conntrack -L -f ipv4 -p udp")
    assert (left.count("sport=1 "), left.count("sport=2 ")) == (0, 4), left


def instance_with(mac):
    cidr, peered = IPv4Network("10.0.0.0/16"), (IPv4Network("10.7.0.0/16"),)
    return Instance("i", "", "", "", "", (cidr,), Subnet("s", cidr), cidr[9], mac, (), HOST, peered)


def advertise(namespace, number):
    """From the far end of a link, as a router whose address is fe80::2."""
    sh(f"ip -n n{number} address add fe80::2/64 dev eth0 nodad")
    with namespace.entered():
        router = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
        scope = socket.if_nametoindex("eth0")
    with router:
        router.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        router.bind(("fe80::2", 0, 0, scope))
        router.sendto(bytes([134, 0, 0, 0, 64, 0, 7, 8]) + bytes(8), ("ff02::1", 0, 0, scope))


def advertisements():
    sh("ip -6 route flush default")
    mac = "02:00:00:00:00:01"
    with namespace_for(1) as namespace:
        pod = wire(1, namespace)
        advertise(namespace, 1)
    with namespace_for(2) as namespace:
        sh(f"ip link add uplink up address {mac} type veth peer name eth0 netns n2")
        sh("ip -n n2 link set eth0 up")
        eventually(lambda: "fe80" in sh("ip -6 address show dev uplink"))
        advertise(namespace, 2)
    eventually(lambda: "uplink" in sh("ip -6 route show default"))
    assert pod.allocation.veth not in sh("ip -6 route show default")
    node = Node(config.load({"ENABLE_IPv6": "1"}), instance_with(mac), [], [pod])
    assert not drift.repair(host, drift.compare(node, queries.snapshot(host)))[1]
    assert sh("sysctl -n net.ipv6.conf.all.forwarding") == "1\n"
    assert "uplink" in sh("ip -6 route show default")


def nat_in_the_kubelets_mode():
    instance = instance_with(sh("cat /sys/class/net/ens5/address").strip())
    old = Allocation(Sandbox("c", "eth0"), PODS[1], "eni0123456789a", second=V4_EGRESS[1])
    node = Node(config.load({"ENABLE_V6_EGRESS": "1"}), instance, [], [WiredPod(old, 0, None)])
    wanted = nat.declare(node, queries.snapshot(host))
    for mode, other in ("nft", "legacy"), ("legacy", "nft"):
        sh(f"iptables-{mode} -t mangle -N KUBE-IPTABLES-HINT")
        assert [change.apply() for change in iptables.compare(wanted)]
        assert not iptables.compare(wanted)
        assert f"-s {V6_EGRESS} " in sh(f"ip6tables-{mode}-save")
        assert f"-d {instance.peered_cidrs[0]} " in sh(f"iptables-{mode}-save")
        assert "AWS" not in sh(f"ip6tables-{other}-save")
        sh(f"iptables-{mode} -t mangle -X KUBE-IPTABLES-HINT")


if __name__ == "__main__":
    sh("sysctl -qw net.ipv4.ip_forward=1")  # as a daemon would have
    globals()[sys.argv[1]]()
