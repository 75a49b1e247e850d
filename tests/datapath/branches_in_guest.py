"""Scenarios for pods on branch ENIs, which need VLAN links. See `in_guest`."""

import hashlib
import json
from functools import cache, partial
from ipaddress import ip_address

from ipamd.lab.controller import Controller
from ipamd.model import POD_ENI
from tests.datapath import in_guest
from tests.datapath.in_guest import Console, Pod, eventually, noted
from tests.nodes import INTERNET, PEER, LabNode, Sandbox
from tests.vpc import Vpc

SETTINGS = {"ENABLE_POD_ENI": "true", "ENABLE_IPv6": "true", "ENABLE_PREFIX_DELEGATION": "true"}
SHORT = 3  # seconds, for a connection that must fail
# What amazon-vpc-cni-k8s leaves of a pod in strict mode, and of one in standard mode.
UPSTREAMS_POD = """
ip link add name {veth} address 02:00:00:00:00:01 up type veth peer eth0 netns {name}
ip -n {name} -batch - <<END
link set eth0 up
address add {privateIp} dev eth0
route add 169.254.1.1 dev eth0
route add default via 169.254.1.1
neighbour add 169.254.1.1 lladdr 02:00:00:00:00:01 dev eth0
END
ip -batch - <<END
link add link {trunk} name vlan.eth.{vlanId} address {ifAddress} up type vlan id {vlanId}
route add 10.0.0.1 dev vlan.eth.{vlanId} table {table}
route add default via 10.0.0.1 dev vlan.eth.{vlanId} table {table}
"""
BY_MODE = {
    "vlan": """route add {privateIp} dev {veth} table {table}
rule add priority 10 iif vlan.eth.{vlanId} table {table}
rule add priority 10 iif {veth} table {table}
END""",
    "cali": """route add {privateIp} dev {veth}
rule add priority 512 to {privateIp} table main
rule add priority 1536 from {privateIp} table {table}
END""",
}


class Site(Console):
    """A node that amazon-vpc-cni-k8s has left, with a branch pod in each mode."""

    def __init__(self):
        self.lab = lab = in_guest.lab()
        self.node = node = LabNode(lab, "m5.large", SETTINGS)
        vpc = Vpc(lab)
        self.open, self.closed = vpc.group(admits=["0.0.0.0/0", "::/0"]), vpc.group()
        self.controller = Controller(lambda action, params: lab.ec2(action, **params))
        trunk = self.controller.trunk(node.instance_id)
        self.trunk = eventually(lambda: (name := node.link_of(trunk)).startswith("ens") and name)
        node.sh(f"ip link set {self.trunk} up; sysctl -qw net.ipv4.ip_forward=1")
        node.sh("iptables -t nat -A POSTROUTING -m conntrack --ctstate NEW")  # turns conntrack on
        self.old = [self._upstreams_pod(prefix) for prefix in BY_MODE]
        super().__init__(node)

    def _upstreams_pod(self, prefix):
        sandbox = Sandbox(self.node, prefix)
        [entry] = json.loads(self.controller.branch(self.node.instance_id, [self.open]))
        veth = prefix + hashlib.sha1(f"default.{prefix}".encode()).hexdigest()[:11]
        facts = {"veth": veth, "name": sandbox.name, "trunk": self.trunk, **entry}
        self.node.sh((UPSTREAMS_POD + BY_MODE[prefix]).format(table=100 + entry["vlanId"], **facts))
        sandbox.address = ip_address(entry["privateIp"])
        return sandbox

    def pod_add(self, name, *groups):
        self.node.add(name, security_groups=groups)
        return Pod(self.node, name)

    def branch_state(self):
        lines = self.node.sh("ip rule; ip -6 rule; ip -o link").splitlines()
        return [line for line in lines if "vlan" in line or line.startswith("1536:")]


scenario = partial(in_guest.scenario, site=cache(Site))
in_every_run = partial(scenario, in_every_run=True)


@in_every_run
def upstreams_branch_pods_are_taken_over_and_deleted_with_no_record_of_them(s):
    node, (strict, standard) = s.node, s.old
    with (
        node.connection("peer", strict.name, strict.address) as first,
        node.connection("peer", standard.name, standard.address) as second,
    ):
        node.sh("ip link add link ens5 name vlan.eth.9 type vlan id 9")
        node.start()
        node.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
        node.sh("sysctl -qw net.ipv4.conf.all.rp_filter=1")
        first()
        second()
    modes = {ip_address(pod["address"]): pod["branch"]["mode"] for pod in node.report()["pods"]}
    assert modes == {strict.address: "strict", standard.address: "standard"}
    assert [each.call("DEL").status for each in s.old] == [0, 0]
    eventually(lambda: s.branch_state() == [])


@in_every_run
def in_strict_mode_a_pods_groups_apply_to_everything_and_probes_work(s):
    node = s.node
    s.db, s.shut, s.web = s.pod_add("db", s.open), s.pod_add("shut", s.closed), s.pod_add("web")
    own = {4: node.address, 6: node.address6}
    for family in (4, 6):
        with noted(f"IPv{family}"):
            assert s.db.sees("peer", family) == PEER[family]
            assert s.db.sees(node.name, family) == own[family]  # as the kubelet's probe
            assert s.db.sees(s.web, family) == s.web.at[family]
            assert s.db.sees(s.shut, family) == s.shut.at[family]
            assert s.web.sees(s.shut, family) == s.shut.at[family]
            assert s.lab.connect(s.db.target, node.name, own[family]) == s.db.at[family]
            assert s.lab.connect(s.db.target, "peer", PEER[family]) == s.db.at[family]  # no SNAT
    for family, client in (4, node.name), (4, s.web), (6, s.db):
        assert s.shut.sees(client, family, timeout=SHORT) is None

    [result] = (pod.result for pod in s.lab.pods(node.name) if pod.name == "db")
    veth, _, dummy = result["interfaces"]
    assert (veth["name"][:4], dummy) == ("vlan", {"name": f"dummy{veth['name'][4:]}", "mac": "3"})
    node.sh(f"iptables -t nat -I PREROUTING -d 172.20.0.1 -j DNAT --to {s.web.at[4]}")
    assert s.web.sees(s.db, port=8080, via=("172.20.0.1", 8080)) == s.db.at[4]


@scenario
def the_commands_know_branches_and_their_groups(s):
    eventually(lambda: s.open in s.ipamctl("pods")[1])
    assert "branches in use: 2" in s.ipamctl("status")[1]
    assert s.json("doctor")["findings"] == []
    found = s.json("trace", "db", PEER[4])
    assert found["verdict"] == "passes", found
    assert "vlan.eth.3" in json.dumps(found)
    assert s.db.name in s.ipamctl("whois", s.db.at[4])[1]
    assert s.node.metric("ipamd_branch_pods") == 2


@in_every_run
def a_branch_pod_is_closed_while_it_is_damaged_and_is_repaired(s):
    node = s.node
    pid = s.lab.daemon_pid(node.name)
    node.sh(f"kill -STOP {pid}; ip link delete vlan.eth.3; ip rule delete priority 10 table 104")
    try:
        assert s.lab.connect(s.db.target, "internet", INTERNET[4], timeout=SHORT) is None
    finally:
        node.sh(f"kill -CONT {pid}")
    for damage in (
        "true",
        "ip route flush table 103",
        f"ip link set {s.trunk} down mtu 1500",
        "ip rule flush",
    ):
        node.sh(damage)
        with noted(damage):
            eventually(lambda: all(s.db.sees("peer", f, timeout=SHORT) for f in (4, 6)))
    eventually(lambda: s.db.check().status == 0)
    assert node.ip("link show vlan.eth.3")[0]["mtu"] == 9001
    assert (s.shut.check().status, s.db.sees(node.name)) == (0, node.address)


@scenario
def another_pods_vlan_is_refused_and_a_new_sandbox_of_the_same_pod_takes_it(s):
    text = s.controller.branch(s.node.instance_id, [s.open])
    first, second, thief = (Sandbox(s.node, name) for name in ("own", "own", "thief"))
    asks = {"runtimeConfig": {"io.kubernetes.cri.pod-annotations": {POD_ENI: text}}}
    address = first.call("ADD", asks).addresses[0]
    assert "claims VLAN 5, which default/own has" in thief.call("ADD", asks).text
    assert second.call("ADD", asks).addresses[0] == address
    assert first.call("DEL").status == 0
    assert s.lab.connect("peer", second.target, address) == PEER[4]
    second.vanish()
    eventually(lambda: "vlan.eth.5" not in str(s.branch_state()))


@scenario
def pods_of_both_modes_outlive_a_lost_database_and_a_del_leaves_nothing(s):
    node = s.node
    with node.connection("peer", "db", s.db.at[6]) as exchange:
        node.kill()
        node.delete("shut")  # its DEL is spooled
        node.sh("rm /run/aws-node/ipamd.db*")
        node.start(POD_SECURITY_GROUP_ENFORCING_MODE="standard")
        exchange()
    new = s.pod_add("new", s.closed)
    for family in (4, 6):
        assert new.sees(s.web, family) == s.web.at[family]  # no groups within the node
        assert s.db.sees(new, family) == new.at[family]
        assert new.sees("peer", family, timeout=SHORT) is None
    assert s.lab.connect(new.target, "internet", INTERNET[4]) == node.address
    assert s.lab.connect(new.target, "peer", PEER[6]) == new.at[6]

    node.delete("db", "new")
    eventually(lambda: s.branch_state() == [])
    eventually(lambda: node.sh("ip rule; ip -6 rule").count("local") == 2)
    assert node.sh("ip rule").startswith("0:\tfrom all lookup local")
    assert s.web.sees(node.name) == node.address
    assert "Traceback" not in node.log()
