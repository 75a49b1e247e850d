"""Pods with an interface on each network card."""

import hashlib
import json
import socket
from ipaddress import ip_interface

import pytest

from tests.ctl.on_node import as_json, doctor, ipamctl
from tests.nodes import PEER, Sandbox, eventually

TWO, FOUR = "c6in.32xlarge", "p4d.24xlarge"
ON = {"ENABLE_MULTI_NIC": "true", "IP_COOLDOWN_PERIOD": 0}
ALL = {"k8s.amazonaws.com/nicConfig": "multi-nic-attachment"}
ASKS = {"runtimeConfig": {"io.kubernetes.cri.pod-annotations": ALL}}


def interfaces(result):
    """The addresses of each of the pod's interfaces, by its name."""
    found = {}
    for entry in result["ips"]:
        name = result["interfaces"][entry["interface"]]["name"]
        found.setdefault(name, []).append(ip_interface(entry["address"]).ip)
    return found


def card_of(node, address):
    def holds(eni):
        singles = [each["PrivateIpAddress"] for each in eni["PrivateIpAddresses"]]
        prefixes = [each["Ipv6Prefix"] for each in eni.get("Ipv6Prefixes", ())]
        return str(address) in singles or any(address in ip_interface(p).network for p in prefixes)

    [eni] = filter(holds, node.enis())
    return eni["Attachment"]["NetworkCardIndex"]


def sends_from(node, pod, address):
    """The lab's router drops a packet that leaves by an ENI without its source address."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with (
        node.lab.socket("peer", family) as server,
        node.lab.socket(f"{node.name}/{pod}", family) as client,
    ):
        server.bind(("", 0))
        server.listen()
        client.bind((str(address), 0))
        client.settimeout(10)
        client.connect((str(PEER[address.version]), server.getsockname()[1]))
        with server.accept()[0] as accepted:
            return accepted.getpeername()[0] == str(address)


def works(node, pod, result):
    addresses = [address for each in interfaces(result).values() for address in each]
    return all(node.reachable(pod, a, 10) and sends_from(node, pod, a) for a in addresses)


def attach_efa_only(node, card):
    params = {"SubnetId": node.enis()[0]["SubnetId"], "InterfaceType": "efa-only"}
    eni = node.lab.ec2("CreateNetworkInterface", **params)["NetworkInterface"]
    own = {"NetworkInterfaceId": eni["NetworkInterfaceId"]}
    place = {"InstanceId": node.instance_id, "NetworkCardIndex": card, "DeviceIndex": 0}
    attachment = node.lab.ec2("AttachNetworkInterface", **own, **place)["AttachmentId"]
    bound = {"AttachmentId": attachment, "DeleteOnTermination": True}
    node.lab.ec2("ModifyNetworkInterfaceAttribute", Attachment=bound, **own)
    return eni["NetworkInterfaceId"]


def test_on_four_cards_each_interface_uses_its_own_eni_in_both_families(launch):
    node = launch(FOUR, ENABLE_IPv6="true", AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS="10.1.0.0/16", **ON)
    pods = node.lab.pod_add(node.name, "a", "b", "c", annotations=ALL)
    assert [pod.error for pod in pods] == [None] * 3
    result = pods[0].result
    found = interfaces(result)
    assert list(found) == ["eth0", "mNicIf1", "mNicIf2", "mNicIf3"]
    assert [[card_of(node, a) for a in each] for each in found.values()] == [
        [n, n] for n in range(4)
    ]
    assert all(works(node, pod.name, pod.result) for pod in pods)
    assert node.seen_by_internet("a", 10) == node.address

    veth = "eni" + hashlib.sha1(b"default.a.2").hexdigest()[:11]
    assert [each["name"] for each in result["interfaces"]][4:6] == [veth, "mNicIf2"]
    assert result["interfaces"][-1]["name"].startswith("dummy")
    assert f"from {found['mNicIf2'][0]} lookup 10200" in node.sh("ip rule")
    assert f"1:\tfrom {found['mNicIf2'][0]} lookup 2" in node.sh("ip -n a rule")
    assert "default via 169.254.1.3 dev mNicIf2" in node.sh("ip -n a route show table 2")
    assert "default via fe80::3 dev mNicIf2" in node.sh("ip -6 -n a route show table 2")

    plain = node.add("plain")["plain"]
    assert (card_of(node, plain), node.sh("ip -n plain -o link").count("\n")) == (0, 1)
    assert doctor(node)["findings"] == []
    assert ipamctl(node, "pods").stdout.count("mNicIf3") == 3
    traced = as_json(node, "trace", "a", found["mNicIf1"][0] + 1)[1]
    assert traced["verdict"] != "unknown", traced
    assert list(json.loads(node.get(61679, "/v1/enis")[1])) == ["0", "1", "2", "3"]

    node.sh(f"ip link delete {veth}; ip route flush table 10300")
    eventually(lambda: node.reachable("a", found["mNicIf2"][0], 0.5))
    eventually(lambda: node.reachable("a", found["mNicIf3"][0], 0.5))
    assert works(node, "a", result)
    node.delete("a", "b", "c", "plain")
    eventually(lambda: node.pod_state() == [])


def test_a_pod_gets_all_its_interfaces_or_none_and_keeps_them_whatever_is_lost(launch):
    node = launch(TWO, AWS_VPC_K8S_CNI_EXTERNALSNAT="true", **ON)
    blocked = Sandbox(node, "blocked")
    node.sh(f"ip -n {blocked.name} link add name mNicIf1 type veth peer name other")
    assert "already has an interface named mNicIf1" in blocked.call("ADD", ASKS).text
    assert (node.report()["pods"], node.pod_state()) == ([], [])

    pod = Sandbox(node, "web")
    result = pod.call("ADD", ASKS).document
    assert pod.call("ADD", ASKS).document == result
    valid = [{"containerID": pod.env["CNI_CONTAINERID"], "ifname": "eth0"}]
    assert node.cni("GC", {"cniVersion": "1.1.0", "cni.dev/valid-attachments": valid}).status == 0
    assert pod.call("CHECK", {"prevResult": result}).status == 0

    # What amazon-vpc-cni-k8s needs for a rollback is also all that it leaves for a takeover.
    assert node.stop() == 0
    for name, [address] in zip(("ipam", "ipam-nic-1"), interfaces(result).values(), strict=True):
        [entry] = json.loads(node.path(f"/run/aws-node/{name}.json").read_text())["allocations"]
        assert (entry["ifName"], entry["ipv4"]) == ("eth0", str(address))
        assert entry["metadata"]["interfacesCount"] == 2
    node.sh("rm /run/aws-node/ipamd.db*")
    for veth in node.veths():
        node.sh(f"ip link set {veth} alias ''")
    with node.connection("peer", pod.name, interfaces(result)["mNicIf1"][0]) as exchange:
        node.start(ENABLE_MULTI_NIC="false")
        exchange()
    assert [(p["ifname"], p["card"]) for p in node.report()["pods"]] == [
        ("eth0", 0),
        ("mNicIf1", 1),
    ]
    assert works(node, pod.name, result)
    assert "ENABLE_MULTI_NIC is false" in node.refused("new", annotations=ALL).text

    node.sh(f"ip -n {pod.name} rule delete priority 1")
    assert "lookup 1" in pod.call("CHECK", {"prevResult": result}).text
    assert pod.call("DEL").status == 0
    eventually(lambda: node.pod_state() == [])
    assert node.report()["pods"] == []


def test_a_card_with_only_an_efa_only_eni_is_left_alone_and_a_failing_card_is_named(launch):
    node = launch(FOUR, start=False, IPAMD_ADD_TIMEOUT=30, MAX_ENI=1, **ON)
    efa = attach_efa_only(node, card=1)
    node.start()
    [pod] = node.lab.pod_add(node.name, "a", annotations=ALL)
    assert [card_of(node, a) for [a] in interfaces(pod.result).values()] == [0, 2, 3]
    on_card = [eni for eni in node.enis() if eni["Attachment"]["NetworkCardIndex"] == 1]
    assert [(eni["NetworkInterfaceId"], eni["TagSet"]) for eni in on_card] == [(efa, [])]

    eventually(lambda: [e["warm"] for e in node.report()["enis"] if e["card"] > 1] == [1, 1])
    node.fault("deny", action="AssignPrivateIpAddresses")
    node.add("b", annotations=ALL)  # the spare address of each card
    assert "AssignPrivateIpAddresses" in node.refused("c", annotations=ALL).text
    assert {each["name"] for each in node.report()["pods"]} == {"a", "b"}


@pytest.mark.parametrize(("instance_type", "has_it"), [(TWO, True), ("t3.small", False)])
def test_ena_express_is_turned_on_where_the_type_has_it(launch, instance_type, has_it):
    node = launch(instance_type, IPAMD_ENA_EXPRESS="true", WARM_ENI_TARGET=2)
    eventually(lambda: len(node.enis()) > 1)
    wanted = {"EnaSrdEnabled": True, "EnaSrdUdpSpecification": {"EnaSrdUdpEnabled": False}}
    assert node.enis()[1]["Attachment"].get("EnaSrdSpecification") == (wanted if has_it else None)
    assert ("has no ENA Express" in node.log()) != has_it
