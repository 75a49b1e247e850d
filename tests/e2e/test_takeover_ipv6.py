"""An IPv6 node built by hand as amazon-vpc-cni-k8s leaves one, taken over while traffic runs."""

import contextlib
import hashlib
import json
import socket
from ipaddress import ip_address

from tests.ctl.on_node import doctor
from tests.e2e.test_takeover import entry
from tests.nodes import INTERNET, Sandbox, eventually

CHECKPOINT = "/run/aws-node/ipam.json"
IPV6_ONLY = {"ENABLE_IPv4": "false", "ENABLE_IPv6": "true"}
EGRESS_GATEWAY = "169.254.172.1"


def wire(node, name, address, egress):
    """eth0 for IPv6. For IPv4, egress-cni adds a second veth, and a NAT chain of the pod's own."""
    sandbox = Sandbox(node, name)
    digest = hashlib.sha1(f"default.{name}".encode()).hexdigest()
    veth, second, chain = f"eni{digest[:11]}", f"veth{digest[:8]}", f"CNI-E4-{digest[:21]}"
    inside = f"ip -n {sandbox.name}"
    node.sh(f"""
        ip link add {veth} mtu 9001 up type veth peer name eth0 mtu 9001 netns {sandbox.name}
        sysctl -qw net.ipv6.conf.{veth}.accept_ra=0
        {inside} link set eth0 up; {inside} address add {address}/128 dev eth0 nodad
        {inside} route add fe80::1 dev eth0; {inside} route add default via fe80::1 dev eth0
        {inside} neighbour add fe80::1 dev eth0 nud permanent \
            lladdr $(cat /sys/class/net/{veth}/address)
        ip route add {address} dev {veth}; ip -6 rule add priority 512 to {address} table main

        ip link add {second} mtu 9001 up type veth peer name v4if0 mtu 9001 netns {sandbox.name}
        {inside} link set v4if0 up; {inside} address add {egress}/22 dev v4if0 noprefixroute
        {inside} route add {EGRESS_GATEWAY} dev v4if0
        {inside} route add default via {EGRESS_GATEWAY}
        ip address add {EGRESS_GATEWAY}/32 dev {second} scope link
        ip route add {egress} dev {second}
        iptables -t nat -N {chain}
        iptables -t nat -A {chain} -j SNAT --to-source {node.address} --random-fully
        iptables -t nat -A POSTROUTING -s {egress} -j {chain}""")
    return sandbox


@contextlib.contextmanager
def connection(node, sandbox, family):
    """To the internet: the source seen there, and a function that sends a message each way."""
    kind = {4: socket.AF_INET, 6: socket.AF_INET6}[family]
    with (
        node.lab.socket("internet", kind) as listener,
        node.lab.socket(sandbox.target, kind) as pod,
    ):
        listener.listen()
        pod.settimeout(10)
        pod.connect((str(INTERNET[family]), listener.getsockname()[1]))
        server, source = listener.accept()
        with server:
            server.settimeout(10)

            def exchange():
                for sender, receiver in ((pod, server), (server, pod)):
                    sender.sendall(b"x")
                    assert receiver.recv(1) == b"x"
                return ip_address(source[0])

            yield exchange


def test_ipv6_pods_are_adopted_with_their_connections_and_can_then_be_deleted(launch):
    node = launch(start=False, **IPV6_ONLY)
    node.lab.ec2("AssignIpv6Addresses", NetworkInterfaceId=node.primary_eni, Ipv6PrefixCount=1)
    [prefix] = node.prefixes6()
    node.sh("""sysctl -qw net.ipv4.ip_forward=1 \
        net.ipv6.conf.ens5.accept_ra=2 net.ipv6.conf.all.forwarding=1""")
    # It hands out a prefix from the very first address.
    addresses = {f"old-{number}": prefix[number] for number in range(3)}
    egress = {name: ip_address(EGRESS_GATEWAY) + 1 + n for n, name in enumerate(addresses)}
    old = {name: wire(node, name, address, egress[name]) for name, address in addresses.items()}
    entries = [entry(name, old[name], address) for name, address in addresses.items()]
    node.sh("mkdir /run/aws-node")
    document = {"version": "vpc-cni-ipam/1", "allocations": entries}
    node.path(CHECKPOINT).write_text(json.dumps(document))

    with contextlib.ExitStack() as stack:
        exchanges = [
            (stack.enter_context(connection(node, old[name], source.version)), source)
            for name in old
            for source in (addresses[name], node.address)
        ]
        node.start()
        new = node.add(*"abcd")
        assert all(exchange() == source for exchange, source in exchanges)

    assert list(node.prefixes6()) == [prefix]
    assert len({*new.values(), *addresses.values()}) == 7
    for name, address in (*new.items(), *((old[n].name, a) for n, a in addresses.items())):
        assert node.seen_by_internet(name, family=6) == address
        assert node.seen_by_internet(name) == node.address
        assert node.reachable(name, address)
    routed = [route["dst"] for route in node.ip("route") if route["dst"].startswith("169.254.172")]
    assert len(set(routed)) == 7
    assert not doctor(node)["findings"]

    def checkpointed():
        return json.loads(node.path(CHECKPOINT).read_text())["allocations"]

    eventually(lambda: len(checkpointed()) == 7)
    assert all(each in checkpointed() for each in entries)
    node.kill()
    node.start()
    for sandbox in old.values():
        assert sandbox.call("DEL") == (0, None)
        sandbox.vanish()  # and with it the second veth
    node.delete(*new)
    eventually(lambda: node.pod_state() == [] and checkpointed() == [])
