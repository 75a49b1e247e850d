"""Which packets get SNAT, which are dropped, and by which ENI a reply leaves. On each back end."""

import contextlib
import socket
import struct
from ipaddress import ip_address

import pytest

from ipamd.lab.client import INTERNET_ADDRESS, PEER_ADDRESS
from ipamd.model import NO_MANAGE_TAG, is_egress
from tests.ctl.on_node import as_json, doctor, named
from tests.nodes import INTERNET, eventually

IPV6_ONLY = {"ENABLE_IPv4": "false", "ENABLE_IPv6": "true"}


@pytest.fixture(params=["iptables", "nftables"])
def launch(launch, request):
    return lambda *words, **env: launch(*words, IPAMD_NAT_BACKEND=request.param, **env)


def attach_unmanaged(node, device, selector="from {}"):
    """As a host's network manager would set it up. Returns its address."""
    node.attach_by_hand(device, 1, {NO_MANAGE_TAG: "true"})
    eni = node.enis()[-1]
    link, address = node.link_of(eni), ip_address(eni["PrivateIpAddress"])
    node.sh(f"""ip link set {link} up mtu 9001; ip address add {address}/32 dev {link}
        ip route add default via 10.0.0.1 dev {link} onlink table 10002
        ip rule add {selector.format(address)} table 10002 priority 10002""")
    return address


def seen_by_peer(node, target, source):
    with node.lab.socket("peer") as listener, node.lab.socket(target) as client:
        listener.listen()
        client.settimeout(3)
        client.bind((str(source), 0))
        client.connect((str(PEER_ADDRESS), listener.getsockname()[1]))
        connection, (seen, _) = listener.accept()
        connection.close()
    return ip_address(seen)


@contextlib.contextmanager
def segments_at(lab, target):
    """A function that gives the (source, destination port) of the TCP segments that have come."""
    with lab.socket(target, type=socket.SOCK_RAW, proto=socket.IPPROTO_TCP) as raw:
        raw.settimeout(0.5)

        def arrived():
            with contextlib.suppress(TimeoutError):
                while packet := raw.recv(100):
                    yield ip_address(packet[12:16]), int.from_bytes(packet[22:24])

        yield lambda: list(arrived())


def send_stray(lab, target, destination, port, flags):
    """A TCP segment of a connection that conntrack does not know."""
    with lab.socket(target, type=socket.SOCK_RAW, proto=socket.IPPROTO_TCP) as raw:
        raw.connect((destination, 0))
        header = struct.pack("!HHIIBBH", 999, port, 1, 1, 0x50, flags, 99)
        ends = b"".join(ip_address(each).packed for each in (raw.getsockname()[0], destination))
        total = sum(struct.unpack("!12H", ends + header)) + socket.IPPROTO_TCP + 20
        raw.send(header + struct.pack("!HH", -total % 0xFFFF, 0))


def egress_address(node, pod):
    links = node.ip(f"-n {pod} address")
    found = (ip_address(each["local"]) for link in links for each in link["addr_info"])
    return next(filter(is_egress, found))


def test_a_host_program_keeps_its_source_on_any_eni(launch):
    node = launch(WARM_ENI_TARGET=0)
    node.on_both_enis()
    secondary = ip_address(node.enis()[1]["PrivateIpAddress"])
    for address in (attach_unmanaged(node, 2), secondary, node.address):
        assert seen_by_peer(node, node.name, address) == address
    assert node.seen_by_peer("far") == node.address


def test_what_else_leaves_by_the_primary_eni_or_from_a_pod_by_a_tunnel_gets_snat(launch):
    node = launch()
    node.on_both_enis()
    beyond = add_bridge(node)
    node.sh("ip address add 10.0.15.200/32 dev lo")
    assert seen_by_peer(node, node.name, "10.0.15.200") == node.address
    assert node.lab.connect(f"{node.name}/far", beyond, "172.17.0.2") == node.address
    assert node.lab.connect(beyond, "internet", INTERNET_ADDRESS) == node.address


def add_bridge(node):
    """Returns a host behind it, at 172.17.0.2."""
    node.sh("""ip netns add beyond; ip link add tunnel up type veth peer name eth0 netns beyond
        ip address add 172.17.0.1/24 dev tunnel; ip -n beyond link set eth0 up
        ip -n beyond address add 172.17.0.2/24 dev eth0
        ip -n beyond route add default via 172.17.0.1""")
    return f"{node.name}/beyond"


def node_ports(node):
    """Returns a function that gives the source which each pod sees, by a NodePort at an address."""
    pods = dict(zip(("near", "far"), node.on_both_enis(), strict=True))
    ports = {"near": 30080, "far": 30081}
    for pod, port in ports.items():
        node.sh(f"iptables -t nat -I PREROUTING -p tcp --dport {port} -j DNAT --to {pods[pod]}:80")

    def seen(client, address):
        return {
            node.lab.connect(
                client, f"{node.name}/{pod}", pods[pod], port=80, via=(address, port), timeout=0.5
            )
            for pod, port in ports.items()
        }

    return seen


@pytest.mark.parametrize("selector", ["from {}", "from {} iif lo"])
def test_a_reply_leaves_by_an_unmanaged_eni_if_its_connection_came_in_there(launch, selector):
    node = launch(WARM_ENI_TARGET=0)
    seen = node_ports(node)
    attach_unmanaged(node, 2, selector)
    # The second is on no link, like a Service's external address.
    for address in node.enis()[-1]["PrivateIpAddresses"]:
        eventually(lambda a=address: seen("peer", a["PrivateIpAddress"]) == {PEER_ADDRESS})
    assert node.metric("ipamd_repairs_total") == 0
    assert doctor(node)["findings"] == []
    node.sh("sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.ens7.rp_filter=1")
    assert seen("peer", address["PrivateIpAddress"]) == {None}
    assert named(doctor(node)["findings"], node.enis()[-1]["NetworkInterfaceId"], "rp_filter")


def test_a_client_behind_a_bridge_gets_replies_from_any_address_of_the_node(launch):
    node = launch(WARM_ENI_TARGET=0)
    seen, client = node_ports(node), add_bridge(node)
    for eni in node.enis():
        eventually(lambda e=eni: seen(client, e["PrivateIpAddress"]) == {ip_address("172.17.0.2")})
        assert seen("peer", eni["PrivateIpAddress"]) == {PEER_ADDRESS}
    node.sh("ip link delete tunnel")
    eventually(lambda: "172.17." not in node.sh("ip rule"))
    assert node.metric("ipamd_repairs_total") == 0


def test_pods_get_snat_beside_software_that_restores_the_whole_mark(launch):
    node = launch(WARM_ENI_TARGET=0)
    _, far = node.on_both_enis()
    restore = "iptables -t mangle -{} PREROUTING -j CONNMARK --restore-mark"
    vpn = """nft 'add table ip vpn
        add chain ip vpn c { type filter hook prerouting priority -150; }
        add rule ip vpn c meta mark set ct mark'"""
    for software in restore.format("I"), restore.format("A"), vpn:
        node.sh(software)
        assert node.seen_by_peer("near") == node.seen_by_peer("far") == node.address, software
        assert node.reachable("far", far)


def test_routing_rules_of_other_software_stay_at_our_priorities(launch):
    node = launch(start=False)
    rules = [(1020, "0x1/0xff"), (1021, "0x100/0xff00"), (1021, "0x1/0xff"), (1021, "0x7")]
    for priority, mark in rules:
        node.sh(f"ip rule add priority {priority} fwmark {mark} table 77")
    node.start()
    assert node.sh("ip rule").count("lookup 77") == len(rules)


def test_a_chain_of_upstream_that_other_software_jumps_to_is_emptied(launch):
    node = launch(start=False)
    node.sh("""iptables -t nat -N AWS-CONNMARK-CHAIN-0
        iptables -t nat -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
        iptables -t nat -A PREROUTING -i docker0 -j AWS-CONNMARK-CHAIN-0
        iptables -P FORWARD DROP""")
    node.start()
    node.add("web")
    assert node.seen_by_internet("web") == node.address
    assert node.sh("iptables -t nat -S AWS-CONNMARK-CHAIN-0") == "-N AWS-CONNMARK-CHAIN-0"
    assert doctor(node)["findings"] == []


def test_the_marks_of_other_software_change_no_route_and_are_kept(launch):
    node = launch(start=False)
    node.sh("""iptables -t raw -A PREROUTING -i eni+ -j MARK --set-mark 0x10001
        iptables -A FORWARD -i eni+ -m mark ! --mark 0x10001/0x1003f -j DROP""")
    node.start()
    _, far = node.on_both_enis()
    assert node.seen_by_internet("far") == node.address
    assert node.reachable("far", far)


@pytest.mark.parametrize("flags", [0x11, 0x04, 0x12], ids=["FIN", "RST", "SYN and ACK"])
def test_a_packet_that_conntrack_cannot_place_stays_in_the_vpc(launch, flags):
    node, neighbour = launch(), launch(start=False)
    pods = dict(zip(("near", "far"), node.on_both_enis(), strict=True))
    with segments_at(node.lab, "peer") as outside, segments_at(node.lab, neighbour.name) as inside:
        for pod in pods:
            for destination in (PEER_ADDRESS, neighbour.address):
                send_stray(node.lab, f"{node.name}/{pod}", str(destination), 7777, flags)
        assert {source for source, port in inside() if port == 7777} == set(pods.values())
        assert [source for source, port in outside() if port == 7777] == []


@pytest.mark.parametrize("env", [IPV6_ONLY, {"ENABLE_V6_EGRESS": "true"}], ids=["IPv4", "IPv6"])
def test_an_egress_address_takes_no_new_connection(launch, env):
    node = launch(**env)
    node.add("a", "b")
    address, target = egress_address(node, "b"), f"{node.name}/b"
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with (
        node.lab.socket(target, family) as listener,
        node.lab.socket(f"{node.name}/a", family) as a,
    ):
        listener.listen()
        a.settimeout(5)
        with pytest.raises(ConnectionRefusedError):
            a.connect((str(address), listener.getsockname()[1]))
    status, found = as_json(node, "trace", "a", address)
    assert (status, "Block Node Local Pod" in found["reason"]) == (1, True)
    node.sh("iptables -I FORWARD -j ACCEPT; ip6tables -I FORWARD -j ACCEPT")
    for client in (f"{node.name}/a", node.name):
        assert node.lab.connect(client, target, address, timeout=0.5) is None
    own = {4: node.address, 6: node.address6}[address.version]
    assert node.lab.connect(target, "internet", INTERNET[address.version]) == own
    assert node.lab.connect(target, node.name, own) == address


@pytest.mark.parametrize("daemon", ["running", "down"])
def test_a_del_ends_the_flows_that_were_translated_to_the_pod(launch, daemon):
    node = launch(IP_COOLDOWN_PERIOD=600)
    pods = node.add("old", "new")
    rule = "iptables -t nat -{} PREROUTING -p udp --dport 53 -j DNAT --to {}"
    node.sh(rule.format("A", pods["old"]))
    udp = socket.SOCK_DGRAM
    with (
        node.lab.socket("peer", type=udp) as sender,
        node.lab.socket(f"{node.name}/new", type=udp) as receiver,
    ):
        receiver.bind(("", 53))
        receiver.settimeout(0.1)

        def arrives():
            sender.sendto(b"x", (str(node.address), 53))
            with contextlib.suppress(TimeoutError):
                return receiver.recv(1)

        assert not arrives()
        node.sh(f"{rule.format('A', pods['new'])}; {rule.format('D', pods['old'])}")
        assert not arrives()
        if daemon == "down":
            node.stop()
        node.delete("old")
        if daemon == "down":
            node.start()
        eventually(arrives, 10)
