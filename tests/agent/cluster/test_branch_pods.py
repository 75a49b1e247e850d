"""Trunks and branch pods against a real API server: all that needs no VLAN link.

tests/datapath/branches_in_guest.py has the packets that do.
"""

import hashlib
import json
import subprocess
from ipaddress import ip_address
from socket import SOCK_DGRAM

import pytest

from ipamd.lab.controller import Controller
from ipamd.lab.kubernetes.resource_controller import CNINODES, ResourceController
from ipamd.model import POD_ENI
from tests.ctl.on_node import as_json, doctor, ipamctl, named
from tests.kube.tenancy import Tenancy
from tests.nodes import Sandbox, eventually

pytestmark = pytest.mark.xdist_group("apiserver")

ON = {"instance_type": "m5.large", "ENABLE_POD_ENI": "true", "IPAMD_ADD_TIMEOUT": 3}
ASKS = [{"name": "c", "image": "i", "resources": {"limits": {POD_ENI: "1"}}}]
POLICIES = "/apis/vpcresources.k8s.aws/v1beta1/namespaces/{}/securitygrouppolicies"
PROBE = "ip link add name aa type veth peer name bb && ip link add link aa name vv type vlan id 1"


def controller_of(member):
    def call(method, path, body):
        status, answer = member.api.ask(method, path, body)
        return status, json.loads(answer) if answer.startswith(b"{") else {}

    ec2 = Controller(lambda action, params: member.node.lab.ec2(action, **params))
    made = ResourceController(call, ec2, {member.name: member.node.instance_id}, cooldown=0)
    made.define()
    eventually(lambda: call("GET", CNINODES, None)[0] == 200)
    return made


def select_all(space, group):
    path = POLICIES.format(space.name)
    policy = {
        "apiVersion": "vpcresources.k8s.aws/v1beta1",
        "kind": "SecurityGroupPolicy",
        "metadata": {"name": "all"},
        "spec": {"podSelector": {}, "securityGroups": {"groupIds": [group]}},
    }
    eventually(lambda: space.member.api.ask("POST", path, policy)[0] == 201)


def refused_with(sandbox, *words):
    """A change takes a moment to reach the daemon, so this tries again as the kubelet does."""

    def attempt():
        text = sandbox.call("ADD").text
        print(text)
        return all(word in text for word in words)

    eventually(attempt, 60)


def got_its_branch(answer):
    """On a kernel without VLAN links, the ADD gets as far as making one."""
    if subprocess.run(["unshare", "--net", "sh", "-c", PROBE], capture_output=True).returncode:
        return "this kernel has no VLAN links" in answer.text
    return answer.document["interfaces"][-1]["mac"] != "0"


def annotation(vlan, address, mac="02:00:00:00:00:07"):
    entry = {"ifAddress": mac, "privateIp": str(address), "vlanId": vlan, "eniId": "eni-07"}
    return {POD_ENI: json.dumps([entry | {"subnetCidr": "10.0.0.0/20"}])}


@pytest.fixture
def space_on():
    spaces = []
    yield lambda member: spaces.append(Tenancy(member)) or spaces[-1]
    for each in spaces:
        each.remove()
        each.member.api.ask("DELETE", POLICIES.format(each.name))


def test_a_branch_pod_waits_and_each_timeout_says_what_is_missing(join, group, space_on):
    member = join(WARM_ENI_TARGET=5, **ON)
    node, space, controller = member.node, space_on(member), controller_of(member)
    node.settle(enis=2)  # of 3: the last place is kept for the trunk
    db = space.sandbox("db", space.schedule("db", {}, containers=ASKS))
    refused_with(db, "no trunk ENI", "nothing has created the CNINode")
    assert named(doctor(node)["findings"], "the node", "no trunk ENI")

    controller.reconcile()
    refused_with(db, "it has asked for one, and none was attached")
    features = member.api.call("GET", f"{CNINODES}/{member.name}")["spec"]["features"]
    assert features == [{"name": "SecurityGroupsForPods"}]

    controller.reconcile()
    refused_with(db, "has its trunk", "has not annotated the pod")
    trunk = node.enis()[2]
    assert (trunk["InterfaceType"], len(trunk["PrivateIpAddresses"])) == ("trunk", 1)
    assert node.report()["trunk"].items() >= {
        ("id", trunk["NetworkInterfaceId"]),
        ("most_branches", 9),
    }

    member.api.call("PATCH", f"{member.path}/status", {"status": {"capacity": {POD_ENI: "0"}}})
    refused_with(db, "the trunk has no room")
    assert node.report()["pods"] == []
    assert node.metric("awscni_pod_eni_error_count", fn="room") >= 1

    node.stop()
    member.start(IPAMD_ADD_TIMEOUT=60)
    waiting = db.begin("ADD")
    eventually(lambda: node.metric("awscni_add_ip_req_count") == 1)
    select_all(space, group())
    eventually(lambda: controller.reconcile() or waiting.process.poll() is not None, every=0.3)
    assert got_its_branch(waiting.answer())

    web = space.start("web")
    assert web.address in node.held()
    assert member.lists("pods") == 2  # one for each daemon: no ADD has asked the API server
    space.delete("db")
    eventually(
        lambda: controller.reconcile() or "aws-k8s-branch-eni" not in str(node.tagged_enis())
    )


def test_no_pod_starts_on_a_wrong_address_whatever_is_forged_stale_or_down(join, space_on):
    member = join(**ON)
    node, space, controller = member.node, space_on(member), controller_of(member)
    eventually(lambda: controller.reconcile() or node.report()["trunk"]["up"], 60, every=0.3)
    web = space.start("web")

    def refused(name, annotations, *words, containers=ASKS):
        uid = space.schedule(name, {}, annotations, containers=containers)
        refused_with(space.sandbox(name, uid), f"{space.name}/{name}", *words)

    refused("thief", annotation(1, web.address), f"claims {web.address}, which {space.name}/web")
    refused("node", annotation(1, node.address), "which this node has")
    refused("garbled", {POD_ENI: "[1]"}, "not a list of one or more objects")
    plain = [{"name": "c", "image": "i"}]
    refused("forged", annotation(1, "10.0.9.9"), "without the limit", containers=plain)

    # The cache still has an ordinary pod of this name when its replacement asks for a branch.
    member.relay.cut()
    space.delete("web")
    replacement = space.sandbox("web", space.schedule("web", {}, containers=ASKS))
    assert "not known whether" in replacement.call("ADD").text
    passed = {"io.kubernetes.cri.pod-annotations": {"kubernetes.io/config.source": "file"}}
    assert Sandbox(node, "static").call("ADD", {"runtimeConfig": passed}).address in node.held()


def test_with_custom_networking_the_trunk_is_in_the_eni_configs_subnet(join, admin, subnet, group):
    subnet_id, _ = subnet()
    admin.config("pods", subnet_id, [group()])
    member = join(start=False, AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=True, **ON)
    member.mark(labels={"k8s.amazonaws.com/eniConfig": "pods"})
    controller = controller_of(member)
    member.start(ENABLE_PREFIX_DELEGATION="true")
    eventually(lambda: controller.reconcile() or member.node.report()["trunk"]["up"], 60, every=0.3)
    assert member.api.call("GET", f"{CNINODES}/{member.name}")["spec"]["features"] == [
        {"name": "CustomNetworking", "value": "pods"},
        {"name": "SecurityGroupsForPods"},
    ]
    assert [eni["SubnetId"] for eni in member.node.enis()[1:]] == [subnet_id] * 2


def test_an_adopted_strict_pod_gets_its_name_and_its_network_policy(join, space_on):
    """A veth to a namespace of its own stands in for the VLAN link and the VPC."""
    member = join(start=False, IPAMD_NETWORK_POLICY="true", **ON)
    node, space = member.node, space_on(member)
    pod, vpc, address = Sandbox(node), Sandbox(node), ip_address("10.0.9.9")
    space.schedule("db", {}, annotation(7, address), containers=ASKS)
    veth = "vlan" + hashlib.sha1(f"{space.name}.db".encode()).hexdigest()[:11]
    ec2 = Controller(lambda action, params: node.lab.ec2(action, **params))
    mac = ec2.trunk(node.instance_id)["MacAddress"]
    # A veth reports its peer's index where a VLAN link reports its parent's.
    [index] = (link["ifindex"] for link in node.ip("link") if link["address"] == mac)
    peer = f"peer name eth0 index {index} netns {vpc.name}"
    node.sh(f"""
        ip link add name {veth} address 02:00:00:00:00:01 up type veth peer eth0 netns {pod.name}
        ip link add vlan.eth.7 index 900 address 02:00:00:00:00:07 up type veth {peer}
        ip -n {pod.name} link set eth0 up; ip -n {vpc.name} link set eth0 up
        ip -n {pod.name} address add {address} dev eth0
        ip -n {pod.name} route add 169.254.1.1 dev eth0
        ip -n {pod.name} route add default via 169.254.1.1
        ip -n {pod.name} neighbour add 169.254.1.1 lladdr 02:00:00:00:00:01 dev eth0
        ip -n {vpc.name} address add 10.0.0.1/20 dev eth0
        ip -n {vpc.name} neighbour add {address} lladdr 02:00:00:00:00:07 dev eth0
        ip route add 10.0.0.1 dev vlan.eth.7 table 107
        ip route add default via 10.0.0.1 dev vlan.eth.7 table 107
        ip route add {address} dev {veth} table 107
        ip rule add priority 10 iif vlan.eth.7 table 107
        ip rule add priority 10 iif {veth} table 107
    """)
    member.start()

    def reached():
        return node.lab.connect(vpc.target, pod.target, address, timeout=0.9)

    eventually(lambda: [each["name"] for each in node.report()["pods"]] == ["db"])
    assert node.report()["pods"][0]["branch"].items() >= {("vlan", 7), ("mode", "strict")}
    eventually(reached)
    assert "branch on VLAN 7, strict" in ipamctl(node, "pods").stdout
    assert "branches in use: 1; strict mode" in ipamctl(node, "status").stdout
    traced = as_json(node, "trace", "db", "10.1.0.10", "80")[1]
    assert (traced["verdict"], traced["out"]["leaves_by"]) == ("passes", "vlan.eth.7"), traced[
        "reason"
    ]
    assert "strict mode" in as_json(node, "trace", "db", node.address, "80")[1]["reason"]
    assert "DISABLE_TCP_EARLY_DEMUX" in str(as_json(node, "rollback-check")[1]["obstacles"])
    space.policy("closed", policyTypes=["Ingress"])
    eventually(lambda: not reached())
    # The kubelet's probe comes back from the VPC with the node's address, and always passes.
    node.sh(f"ip -n {vpc.name} address add {node.address} dev eth0")
    with node.lab.socket(pod.target, type=SOCK_DGRAM) as server:
        server.bind(("", 8080))
        server.settimeout(10)
        for source in ("10.0.0.1", str(node.address)):
            with node.lab.socket(vpc.target, type=SOCK_DGRAM) as client:
                client.bind((source, 0))
                client.sendto(b"?", (str(address), 8080))
        assert server.recvfrom(1)[1][0] == str(node.address)
    space.repeal("closed")
    eventually(reached)

    assert pod.call("DEL").status == 0
    eventually(lambda: "vlan" not in node.sh("ip rule; ip link"))
