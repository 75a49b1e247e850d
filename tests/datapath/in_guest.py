"""Scenarios that need ipvlan or IPVS. `guest_main` runs them in order, under `ipamctl lab guest`.

Each start of a daemon or of ipamctl takes the emulator half a minute, so they share what they can.
Even so they take minutes, and most run only if ROUTED_ENI_THOROUGH is set.
"""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
from functools import cache, partial
from ipaddress import ip_address

from ipamd.lab import demo
from ipamd.lab.client import Lab, LabSpec
from tests import nodes
from tests.nodes import INTERNET, PEER, LabNode, Sandbox
from tests.thorough import THOROUGH

SCENARIOS = []
SETTINGS = {
    "IPAMD_DATAPATH": "ipvlan",
    "ENABLE_IPv6": "true",
    "IPAMD_EXCLUDE_SNAT_PEERED_VPCS": "true",
    "IP_COOLDOWN_PERIOD": "0",
    "MINIMUM_IP_TARGET": "9",
    "POD_MTU": "8000",
}
# A host at its least forgiving, with what kube-proxy adds to it.
HOST = """
sysctl -qw net.ipv4.conf.all.rp_filter=1 net.ipv4.vs.conntrack=1
ip link add kube-ipvs0 type dummy
for tool in iptables ip6tables; do $tool-restore -n <<END
*filter
:FORWARD DROP
-A FORWARD -m conntrack --ctstate INVALID -j DROP
COMMIT
*nat
-A OUTPUT -j ACCEPT
COMMIT
END
done
"""
# ipamctl, without its imports each time.
CONSOLE = """
import json, sys
from typer.testing import CliRunner
from ipamd.ctl.main import app
for line in sys.stdin:
    done = CliRunner().invoke(app, json.loads(line), catch_exceptions=False)
    print(json.dumps([done.exit_code, done.stdout]), flush=True)
"""
PAYLOAD = 20_000  # what Lab.connect sends each way
eventually = partial(nodes.eventually, seconds=120, every=0.3)


@cache
def lab():
    return Lab.up(LabSpec(nodes=0, ec2_latency="none"))


def scenario(function, site=lambda: ipvlan_site(), in_every_run=False):
    if in_every_run or THOROUGH:
        SCENARIOS.append((function, site))
    return function


class Pod:
    def __init__(self, node, name):
        self.node, self.name, self.target = node, name, f"{node.name}/{name}"
        self.at = node.addresses(name)

    @property
    def veth(self):
        return next(pod["veth"] for pod in self.node.report()["pods"] if pod["name"] == self.name)

    def sh(self, script):
        return self.node.sh(f"nsenter --net=/run/netns/{self.name} sh -ec '{script}'")

    def sees(self, source, family=4, **options):
        """The address that a connection from that pod or host comes from."""
        target = getattr(source, "target", source)
        return self.node.lab.connect(target, self.target, self.at[family], **options)

    def check(self):
        [pod] = (pod for pod in self.node.lab.pods(self.node.name) if pod.name == self.name)
        env = {"CNI_CONTAINERID": pod.container_id, "CNI_NETNS": f"/run/netns/{self.name}"}
        return self.node.cni("CHECK", {"prevResult": pod.result}, CNI_IFNAME="eth0", **env)


class Console:
    """Runs ipamctl on a node."""

    def __init__(self, node):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.start = cache(lambda: lab().popen(node.name, [sys.executable, "-c", CONSOLE], **pipes))

    def ipamctl(self, *words):
        console = self.start()
        print(json.dumps(list(map(str, words))), file=console.stdin, flush=True)
        return json.loads(console.stdout.readline())

    def json(self, *words):
        return json.loads(self.ipamctl(*words, "-o", "json")[1])


class Site(Console):
    """`a`, `b` and `spare` share the first node's primary ENI, and `c` and `d` a secondary one."""

    def __init__(self):
        self.lab = lab()
        self.node, self.other = (
            LabNode(self.lab, demo.INSTANCE_TYPE, SETTINGS | {"MAX_ENI": enis}) for enis in "32"
        )
        self.node.sh("modprobe -a ip_vs dummy")
        for node in (self.node, self.other):
            node.sh(HOST)
            node.start()
        self.layout = demo.start_pods(self.lab)
        self.other.stop()  # even its reading of iptables would take much of the emulator's time
        self.a, self.b, self.spare, self.c, self.d = (
            Pod(self.node, f"web-{n}") for n in range(1, 6)
        )
        self.remote = Pod(self.other, "db-4")
        self.services = 0
        super().__init__(self.node)

    def pod_add(self, name, **options):
        self.node.add(name, **options)
        return Pod(self.node, name)

    def expose(self, kind, backends, family=4):
        """A Service for each backend, on port 80 of TCP and UDP, leading to its port 8080."""
        commands, addresses = [], []
        for backend in backends:
            self.services += 1
            address = ip_address("172.20.0.0" if family == 4 else "fd00:20::") + self.services
            addresses.append(address)
            front, back = (
                f"{a}" if family == 4 else f"[{a}]" for a in (address, backend.at[family])
            )
            if kind == "DNAT":
                rule = f"-d {address} -j DNAT --to {back}:8080"
                commands += [f"-I PREROUTING -p {protocol} {rule}" for protocol in ("tcp", "udp")]
            else:
                for protocol in ("-t", "-u"):
                    commands.append(f"-A {protocol} {front}:80 -s rr")
                    commands.append(f"-a {protocol} {front}:80 -r {back}:8080 -m")
        if kind == "DNAT":
            tool = "iptables-restore -n" if family == 4 else "ip6tables-restore -n"
            commands = ["*nat", *commands, "COMMIT"]
        else:
            added = "".join(f"address add {address} dev kube-ipvs0\n" for address in addresses)
            assert not self.node.run("ip", "-batch", "-", input=added).returncode
            tool = "ipvsadm --restore"
        done = self.node.run(*tool.split(), input="\n".join(commands) + "\n")
        assert not done.returncode, done.stderr
        return addresses

    def datagram(self, client, backend, service):
        """The source that the backend sees, if its reply of several fragments comes back right."""
        family = socket.AF_INET if service.version == 4 else socket.AF_INET6
        with (
            self.lab.socket(backend.target, family, socket.SOCK_DGRAM) as server,
            self.lab.socket(client.target, family, socket.SOCK_DGRAM) as asker,
        ):
            server.bind(("", 8080))
            server.settimeout(20)
            asker.settimeout(20)
            for answer in (b"short", secrets.token_bytes(PAYLOAD)):
                asker.sendto(b"?", (str(service), 80))
                _, source = server.recvfrom(1)
                server.sendto(answer, source)
                reply, sender = asker.recvfrom(PAYLOAD)
                assert (reply, sender[:2]) == (answer, (str(service), 80))
            return ip_address(source[0])

    def services_work(self, kind, clients, backends):
        for family in (4, 6):
            for backend, service in zip(backends, self.expose(kind, backends, family), strict=True):
                for client in clients:
                    case = f"{kind}, IPv{family}, {client.name} to {backend.name}"
                    seen = backend.sees(client, family, port=8080, via=(service, 80))
                    assert seen == client.at[family], f"TCP by {case}: {seen}"
                    with noted(f"UDP by {case}"):
                        assert self.datagram(client, backend, service) == client.at[family]


@cache
def ipvlan_site():
    return Site()


@contextlib.contextmanager
def noted(text):
    try:
        yield
    except (AssertionError, OSError) as error:
        error.add_note(text)
        raise


def veth_bytes(pod):
    """What its host veth has carried, both ways."""
    lines = pod.node.path("/proc/1/net/dev").read_text().splitlines()
    name = pod.veth
    [counters] = (line.split(":")[1].split() for line in lines if line.startswith(name))
    return int(counters[0]) + int(counters[8])


@contextlib.contextmanager
def crossing_veth(pod, crosses):
    before = veth_bytes(pod)
    yield
    carried = veth_bytes(pod) - before
    # Neighbour discovery may add a little.
    assert carried > 2 * PAYLOAD if crosses else carried < 1000, (pod.name, carried)


def ipvlans_in(node, namespace):
    return [link for link in node.ip(f"-n {namespace} link show type ipvlan") if link]


@scenario
def the_demos_checks_pass_with_ipvlan(s):
    checks = list(demo.check_traffic(s.lab, s.layout))
    assert checks
    assert [check for check in checks if not check.passed] == []
    [link] = s.node.ip(f"-d -n {s.c.name} link show eth0")
    assert (link["linkinfo"]["info_kind"], link["linkinfo"]["info_data"]["mode"]) == (
        "ipvlan",
        "l2",
    )
    assert (link["address"], link["mtu"]) == (s.node.enis()[1]["MacAddress"], 8000)


@scenario
def traffic_with_the_vpc_and_its_peers_does_not_cross_the_host_veth(s):
    eventually(lambda: "10.1.0.0/16" in s.c.sh("ip route"))
    for pod, sibling, neighbour in (s.a, s.b, s.c), (s.c, s.d, s.a):
        with crossing_veth(pod, False):
            for family in (4, 6):
                for other in (sibling, neighbour, s.remote):
                    with noted(f"IPv{family}, {pod.name} and {other.name}"):
                        assert other.sees(pod, family) == pod.at[family]
                        assert pod.sees(other, family) == other.at[family]
                assert pod.sees("peer", family) == PEER[family]
            assert pod.sees("internet", 6) == INTERNET[6]
            assert s.lab.connect(pod.target, "peer", PEER[4]) == pod.at[4]


@scenario
def the_node_and_the_internet_are_reached_by_the_veth_both_ways(s):
    own = {4: s.node.address, 6: s.node.address6}
    for pod in (s.a, s.c):
        for family in (4, 6):
            with crossing_veth(pod, True):
                assert pod.sees(s.node.name, family) == own[family]
            with crossing_veth(pod, True):
                assert s.lab.connect(pod.target, s.node.name, own[family]) == pod.at[family]
            with crossing_veth(pod, True):
                seen = s.lab.connect(pod.target, "internet", INTERNET[family])
                assert seen == (own[4] if family == 4 else pod.at[6])
        for eni in s.node.enis()[1:]:
            assert s.lab.connect(pod.target, s.node.name, eni["PrivateIpAddress"]) == pod.at[4]


@scenario
def services_by_dnat_keep_the_clients_address_wherever_the_backend_is(s):
    s.services_work("DNAT", [s.a, s.c], [s.b, s.d, s.remote])


@scenario
def services_by_ipvs_keep_the_clients_address_wherever_the_backend_is(s):
    s.services_work("IPVS", [s.a, s.c], [s.b, s.d, s.remote])


@scenario
def node_ports_and_host_ports_answer_clients_inside_and_outside_the_vpc_until_del(s):
    ported = s.pod_add("ported", host_ports=[(30080, 8080)])
    address = s.node.address
    s.node.sh(
        f"iptables -t nat -I PREROUTING -p tcp --dport 30081 -j DNAT --to {s.a.at[4]}:8080; "
        f"ipvsadm -A -t {address}:30082 -s rr; "
        f"ipvsadm -a -t {address}:30082 -r {s.c.at[4]}:8080 -m"
    )
    clients = {"internet": INTERNET[4], "peer": PEER[4], s.other.name: s.other.address}
    clients |= {pod.target: pod.at[4] for pod in (s.remote, s.b, s.d)}
    for port, backend in enumerate((ported, s.a, s.c), 30080):
        for client, source in clients.items():
            assert backend.sees(client, port=8080, via=(address, port)) == source, (port, client)
    assert ported.sees("peer", 6, port=8080, via=(s.node.address6, 30080)) == PEER[6]
    assert ported.sees(ported, port=8080, via=(address, 30080)) == address  # masqueraded
    s.node.sh("touch /run/netns/ported2; mount --bind /run/netns/ported /run/netns/ported2")
    s.node.delete("ported")
    assert str(ported.at[4]) not in s.node.sh("ip -n ported2 address show type ipvlan")


@scenario
def trace_and_pods_tell_which_link_a_pod_takes(s):
    eni = s.node.enis()[1]
    for to, direct in (s.remote.at[4], 1), (s.d.name, 1), (INTERNET[4], 0):
        # Without a port, the verdict would be "translated", for the previous scenario's node port.
        found = s.json("trace", s.c.name, to, "--port", "8080")
        assert found["verdict"] == "passes", found
        assert found["out"]["arrives_on"] == ("eth0" if direct else s.c.veth), found
        assert (found["eni"] == eni["NetworkInterfaceId"]) == direct, found
    found = s.json("trace", s.c.name, s.remote.at[6])
    assert (found["out"]["arrives_on"], found["eni"]) == ("ipv6-eth0", s.node.primary_eni), found
    s.c.sh("ip route add prohibit 10.0.200.0/24")
    assert s.json("trace", s.c.name, "10.0.200.1")["verdict"] == "dropped"
    assert {pod["datapath"] for pod in s.json("pods")} == {"ipvlan"}
    assert s.ipamctl("pods")[1].count("by ipvlan") == 5


@scenario
def check_and_doctor_pass_sound_pods_and_check_finds_a_missing_route(s):
    assert s.c.check().status == 0
    assert s.json("doctor")["findings"] == []
    route = s.c.sh("ip route show 10.0.0.0/16")
    s.c.sh("ip route delete 10.0.0.0/16")
    assert "10.0.0.0/16 via" in s.c.check().text
    s.c.sh(f"ip route add {route}")


@scenario
def doctor_finds_damage_in_pods_and_repairs_it(s):
    s.a.sh("ip link delete eth0")
    assert s.remote.sees(s.a) == s.a.at[4]  # by the veth
    s.c.sh("nft flush chain ip routed-eni-eth0 arrive; ip route delete 10.0.0.0/16")
    s.d.sh("ip link set eth0 down; ip link set eth0 name other")
    assert "no ipvlan link eth0" in s.a.check().text
    examined = s.json("doctor", "--fix")
    assert examined["findings"] == []
    repaired = [(each["subject"], each["cause"]) for each in examined["fixed"]]
    for pod, word in (s.a, "no ipvlan link"), (s.c, "nftables"), (s.d, "down or renamed"):
        assert any(who.endswith(pod.name) and word in cause for who, cause in repaired), repaired
        assert pod.check().status == 0, pod.check().text
        with crossing_veth(pod, False):
            assert s.remote.sees(pod) == pod.at[4]


@scenario
def pods_follow_a_bounced_eni_a_deleted_veth_and_a_new_cidr(s):
    link = s.node.link_of(s.node.enis()[1])
    s.node.sh(f"ip link set {link} down; ip link set {link} mtu 1500; ip link delete {s.b.veth}")
    s.node.sh(f"ip address delete 169.254.1.1/32 dev {s.a.veth}")
    for pod in (s.a, s.b, s.c):
        eventually(lambda pod=pod: pod.check().status == 0)
        with crossing_veth(pod, False):
            assert [s.remote.sees(pod, family) for family in (4, 6)] == [pod.at[4], pod.at[6]]
    s.lab.fault("add-cidr", cidr="100.64.0.0/16")
    eventually(lambda: "100.64.0.0/16 via 10.0.0.1 dev eth0" in s.c.sh("ip route"))


@scenario
def del_frees_the_address_on_the_eni_whatever_became_of_the_namespace(s):
    s.node.sh("ip link add eth0 type dummy")  # the name that the pod's link is to have
    kept, unnamed = Sandbox(s.node, "kept"), Sandbox(s.node, "unnamed")
    address = kept.call("ADD").addresses[0]
    assert kept.call("ADD").addresses[0] == address
    assert s.lab.connect("peer", kept.target, address) == PEER[4]
    assert kept.call("DEL").status == 0
    assert str(address) not in s.node.sh(f"ip -n {kept.name} address show eth0 || true")
    eventually(lambda: len(s.node.ip(f"-n {kept.name} link")) == 1)
    assert not s.node.sh(
        f"ip netns exec {kept.name} sh -c 'nft list ruleset; ip rule | grep 1024:' || :"
    )

    unnamed.call("ADD").addresses  # noqa: B018
    s.node.sh(f"touch /run/netns/alias; mount --bind /run/netns/{unnamed.name} /run/netns/alias")
    unnamed.vanish()
    assert ipvlans_in(s.node, "alias")
    assert unnamed.call("DEL", CNI_NETNS="").status == 0
    assert ipvlans_in(s.node, "alias") == []
    s.node.sh("ip link delete eth0")


@scenario
def a_failed_add_leaves_nothing(s):
    sandbox = Sandbox(s.node)
    eventually(lambda: len(s.node.veths()) == 5)
    before = s.node.pod_state()
    s.node.sh(f"ip -n {sandbox.name} link add eth0 type dummy")
    assert "already has an interface named eth0" in sandbox.call("ADD").text
    assert [link["ifname"] for link in s.node.ip(f"-n {sandbox.name} link")] == ["lo", "eth0"]
    # With another link on the ENI that holds every free address, the very last step fails.
    free = [a for a in s.node.held() if a not in [p.at[4] for p in (s.a, s.b, s.spare, s.c, s.d)]]
    script = f"ip -n {sandbox.name} link delete eth0; ip netns add squat\n"
    for eni in s.node.enis()[1:]:
        link = s.node.link_of(eni)
        script += f"ip link add on-{link} link {link} netns squat type ipvlan mode l2\n"
        script += "".join(f"ip -n squat address add {a} dev on-{link}\n" for a in free)
    s.node.sh(script)
    assert "another ipvlan link" in sandbox.call("ADD").text
    left = s.node.sh(f"ip netns exec {sandbox.name} sh -c 'ip -o link; nft list ruleset; ip rule'")
    assert len(left.splitlines()) == 4, left  # lo, and the kernel's own three rules
    assert s.node.pod_state() == before
    s.node.sh("ip netns delete squat")
    eventually(lambda: not any(eni["cooling"] for eni in s.node.report()["enis"]))


@scenario
def an_address_that_another_link_has_claimed_is_not_tried_twice(s):
    held = s.node.held()
    # The last one of the fullest ENI is the first choice for as long as it is free.
    [last] = {a for a in held if held[a] == held[s.c.at[4]]} - {s.c.at[4], s.d.at[4]}
    link = s.node.link_of(s.node.enis()[held[last]])
    s.node.sh(
        f"ip netns add thief; ip link add stolen link {link} netns thief type ipvlan mode l2\n"
        f"ip -n thief address add {last} dev stolen"
    )
    sandbox = Sandbox(s.node)
    refusal = sandbox.call("ADD").text
    assert f"has {last}" in refusal
    assert "CAP_NET_ADMIN" in refusal
    address = sandbox.call("ADD").addresses[0]
    assert s.lab.connect("peer", sandbox.target, address) == PEER[4]
    assert sandbox.call("DEL").status == 0
    s.node.sh("ip netns delete thief")
    eventually(lambda: len(s.node.veths()) == 5)


@scenario
def a_pods_second_interface_works_from_another_eni(s):
    env = {"CNI_CONTAINERID": "second", "CNI_NETNS": f"/run/netns/{s.a.name}", "CNI_IFNAME": "net1"}
    address = eventually(lambda: (a := s.node.cni("ADD", **env)).status == 0 and a).addresses[0]
    assert s.node.held()[address] > 0
    assert s.lab.connect(s.remote.target, s.a.target, address) == s.remote.at[4]
    with s.lab.socket(s.remote.target) as listener, s.lab.socket(s.a.target) as client:
        listener.listen()
        client.settimeout(20)
        client.bind((str(address), 0))
        client.connect((str(s.remote.at[4]), listener.getsockname()[1]))
    assert s.remote.sees(s.a) == s.a.at[4]
    assert s.node.cni("DEL", **env).status == 0
    assert s.a.check().status == 0


@scenario
def ipvlan_pods_outlive_a_lost_database_and_a_change_to_veth(s):
    veth = s.pod_add("stray").veth
    with s.node.connection_to_peer(s.c.name) as exchange:
        s.node.kill()
        s.node.sh(f"rm /run/aws-node/ipamd.db* /run/aws-node/ipam.json; ip link delete {veth}")
        exchange()
        s.node.start(IPAMD_DATAPATH="veth")
        exchange()
    assert [pod["datapath"] for pod in s.node.report()["pods"]] == ["ipvlan"] * 5
    assert ipvlans_in(s.node, "stray") == []
    eventually(lambda: s.c.check().status == 0)
    s.node.sh(f"touch /run/netns/held; mount --bind /run/netns/{s.spare.name} /run/netns/held")
    s.node.delete(s.spare.name)
    assert ipvlans_in(s.node, "held") == []


@scenario
def veth_pods_and_ipvlan_pods_of_one_node_reach_each_other(s):
    s.near, s.far = s.pod_add("near"), s.pod_add("far")
    held = s.node.held()
    assert (held[s.near.at[4]], held[s.far.at[4]]) == (0, held[s.c.at[4]])
    assert ipvlans_in(s.node, "far") == []
    for family in (4, 6):
        for one in (s.near, s.far):
            for other in (s.a, s.c):
                with noted(f"IPv{family}, {one.name} and {other.name}"):
                    assert other.sees(one, family) == one.at[family]
                    assert one.sees(other, family) == other.at[family]
    assert s.json("trace", s.a.name, "far")["verdict"] == "passes"
    assert s.json("trace", "far", s.a.name)["verdict"] == "passes"


@scenario
def services_by_ipvs_work_for_veth_pods(s):
    s.services_work("IPVS", [s.near], [s.far, s.c, s.remote])
    s.services_work("IPVS", [s.far], [s.near, s.remote])
    s.services_work("IPVS", [s.c], [s.far])


@scenario
def ipv6_only_pods_have_ipvlan_and_egress_beside_the_older_pods(s):
    s.node.restart(ENABLE_IPv4="false")
    s.node.delete("far")
    assert str(s.far.at[4]) not in json.dumps(s.node.pod_state())
    six = s.pod_add("six")
    assert list(six.at) == [6]
    with crossing_veth(six, False):
        assert s.remote.sees(six, 6) == six.at[6]
    assert s.lab.connect(six.target, "internet", INTERNET[4]) == s.node.address
    assert s.remote.sees(six, 4) == s.node.address
    assert six.check().status == s.c.check().status == s.near.check().status == 0


@scenario
def a_pod_keeps_its_mtu_and_its_traffic_when_that_of_the_enis_is_lowered(s):
    s.node.restart(AWS_VPC_ENI_MTU=1500, POD_MTU=1500)
    assert s.c.check().status == 0, s.c.check().text
    s.c.sh("ip route delete 10.0.0.0/16")
    assert s.json("doctor", "--fix")["findings"] == []
    assert s.node.ip(f"-n {s.c.name} link show eth0")[0]["mtu"] == 8000
    assert s.remote.sees(s.c) == s.c.at[4]


@scenario
def uninstall_takes_pods_off_their_enis(s):
    assert s.node.stop() == 0
    assert "the ipvlan link of default/six" in s.json("uninstall", "--force")["removed"]
    assert ipvlans_in(s.node, "six") == ipvlans_in(s.node, s.c.name) == s.node.pod_state() == []
    assert "Traceback" not in s.node.log() + s.other.log()
    assert " ERROR " not in s.other.log()
