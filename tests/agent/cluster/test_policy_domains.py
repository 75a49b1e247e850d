"""Egress by domain name, with a real CoreDNS."""

import contextlib
import socket
import subprocess
from ipaddress import ip_address

import dns.message
import dns.query
import dns.rrset
import pytest

from ipamd.lab.client import PEER_ADDRESS
from ipamd.lab.kubernetes import programs
from ipamd.policy.kinds import CLUSTER, EKS_APPLICATION
from tests.kube.tenancy import having
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

CACHE = "198.19.0.10"  # of a resolver on the node
# The node itself answers at these addresses, so each case can have one of its own.
V4, V6 = "198.18.0.", "2001:db8:f::"
ZONE = f"""$ORIGIN test.
$TTL 600
@ SOA ns admin 1 1 1 1 1
api A {PEER_ADDRESS}
api AAAA {V6}1
wild A {V4}1
a.b.wild A {V4}2
alias.wild CNAME middle
middle CNAME end
end A {V4}3
brief.wild 0 A {V4}4
over6.wild A {V4}5
cached.wild A {V4}6
late.wild A {V4}7
admin A {V4}8
""" + "".join(f"many.wild A {V4}{100 + n}\n" for n in range(120))
TO_DNS = {"ports": [{"port": 53, "protocol": each} for each in ("UDP", "TCP")]}


@contextlib.contextmanager
def coredns(space, target, folder, bind=""):
    folder.mkdir()
    (folder / "zone").write_text(ZONE)
    binding = f"bind {bind}" if bind else ""
    (folder / "Corefile").write_text(f"test {{\n{binding}\nfile {folder}/zone\n}}\n")
    command = [str(programs.coredns()), "-conf", f"{folder}/Corefile"]
    with space.node.lab.popen(target, command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "test.:53" in server.stdout.readline()
            yield
        finally:
            server.kill()


def resolve(space, pod, resolver, name, kind="A", tcp=False):
    family = socket.AF_INET6 if ":" in resolver else socket.AF_INET
    form = socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM
    with space.node.lab.socket(pod.target, family, form) as client:
        client.settimeout(30)
        client.connect((resolver, 53))
        client.setblocking(False)
        ask = dns.query.tcp if tcp else dns.query.udp
        answer = ask(dns.message.make_query(name, kind), resolver, 30, sock=client)
    return [record.address for record in answer.answer[-1]]


def test_a_pod_reaches_what_the_clusters_resolvers_told_it_for_as_long_as_they_said(
    tenancy, tmp_path
):
    space = tenancy(start=False, ENABLE_IPv6="true", IPAMD_POLICY_RESOLVERS=f"{CACHE},fd00:20::53")
    node, lab = space.node, space.node.lab
    for kind in (EKS_APPLICATION, CLUSTER):
        space.define(kind)
    space.member.start()
    node.sh(f"ip route add local {V4}0/24 dev lo; ip route add local {V6}/64 dev lo")
    server, pod, other = space.start("dns"), space.start("a", out="x"), space.start("b", out="x")
    ipv4, ipv6 = sorted(server.addresses, key=lambda address: address.version)
    resolver = space.service("kube-dns", ipv4, 53, 53, "kube-system", clusterIP="172.20.0.53")
    resolver6 = space.service("dns6", ipv6, 53, 53, clusterIP="fd00:20::53", ipFamilies=["IPv6"])
    own = next(address for address in pod.addresses if address.version == 4)
    names = {
        "to": [{"domainNames": ["API.test.", "*.wild.test"]}],
        "ports": [{"port": 443}, {"port": 444}],
    }
    spec = {"podSelector": having(out="x"), "policyTypes": ["Egress"]}
    space.write(EKS_APPLICATION, "names", **spec, egress=[TO_DNS, names])
    eventually(lambda: "dns-answers" in space.table() and space.lists(resolver))

    def reaches(address, client=pod, port=443):
        """With its first packet."""
        host = "peer" if address == str(PEER_ADDRESS) else node.name
        return bool(lab.connect(client.target, host, address, port=port, timeout=0.9))

    def opens(name, at=resolver, **how):
        return reaches(resolve(space, pod, at, name, **how)[-1])

    with coredns(space, server.target, tmp_path / "cluster"):
        assert not reaches(str(PEER_ADDRESS))
        assert "only from the pod's own DNS lookup" in space.explain(own, PEER_ADDRESS, 443)
        assert opens("api.test")
        assert "gave the pod this address for api.test" in space.explain(own, PEER_ADDRESS, 443)
        assert not reaches(str(PEER_ADDRESS), port=80)
        assert not reaches(str(PEER_ADDRESS), other)
        assert opens("api.test", kind="AAAA")
        assert opens("over6.wild.test", resolver6)
        assert opens("A.b.Wild.test")
        assert not opens("wild.test")
        assert not opens("end.test")
        assert opens("alias.wild.test")
        many = resolve(space, pod, resolver, "many.wild.test", tcp=True)
        assert (len(many), all(map(reaches, many))) == (120, True)

        # A pod's own choice of a server, and a sender that poses as the resolver, teach nothing.
        assert not opens("late.wild.test", str(ipv4))
        forge_an_answer(space, other, pod, own, resolver)
        eventually(lambda: node.metric("ipamd_policy_drops", reason="forged") == 1)
        assert not reaches(f"{V4}9")

        # A cache on the node, as NodeLocal DNSCache sets it up.
        node.sh(
            f"ip address add {CACHE} dev lo; iptables -t raw -A PREROUTING -d {CACHE} -j NOTRACK; "
            f"iptables -t raw -A OUTPUT -s {CACHE} -j NOTRACK"
        )
        with coredns(space, node.name, tmp_path / "cache", CACHE):
            assert opens("cached.wild.test", CACHE)

        accept = {"action": "Accept", "to": [{"domainNames": ["admin.test"]}]}
        space.write(CLUSTER, "names", tier="Admin", priority=1, egress=[accept])
        eventually(lambda: "ClusterNetworkPolicy/names" in space.table())
        assert opens("admin.test")

        [brief] = resolve(space, pod, resolver, "brief.wild.test")
        with node.connection(pod.name, node.name, ip_address(brief), port=444) as exchange:
            node.kill()
            assert not opens("late.wild.test")
            assert reaches(str(PEER_ADDRESS))
            eventually(lambda: not space.lists(brief), every=0.5)
            exchange()
        assert not reaches(brief)

        space.member.start(watching=False)
        assert node.metric("ipamd_policy_dns_addresses") == 127
        assert reaches(str(PEER_ADDRESS))
        assert opens("late.wild.test")
        assert pod.call("DEL").status == 0
        eventually(lambda: not space.lists(PEER_ADDRESS))
    assert node.metric("awscni_ipamd_error_count", fn="policy") == 0


def forge_an_answer(space, forger, pod, address, resolver):
    """It fits a connection that the pod has just opened to the resolver."""
    lab, udp = space.node.lab, socket.SOCK_DGRAM
    answer = dns.message.make_response(query := dns.message.make_query("api.test", "A"))
    answer.answer.append(dns.rrset.from_text("api.test.", 600, "IN", "A", f"{V4}9"))
    with lab.socket(pod.target, type=udp) as client, lab.socket(forger.target, type=udp) as sender:
        client.sendto(query.to_wire(), (resolver, 53))
        sender.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        sender.bind((resolver, 53))
        sender.sendto(answer.to_wire(), (str(address), client.getsockname()[1]))
