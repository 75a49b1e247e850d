"""A node built by hand as amazon-vpc-cni-k8s leaves one, taken over while traffic runs."""

import contextlib
import hashlib
import json

import pytest

from tests.nodes import Sandbox, eventually

CHECKPOINT = "/run/aws-node/ipam.json"
PEERED = {"AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS": "10.1.0.0/16"}

SNAT = """
iptables -t nat -N AWS-SNAT-CHAIN-0
iptables -t nat -A POSTROUTING -m comment --comment 'AWS SNAT CHAIN' -j AWS-SNAT-CHAIN-0
for cidr in 10.0.0.0/16 10.1.0.0/16; do
    iptables -t nat -A AWS-SNAT-CHAIN-0 -d $cidr -m comment --comment 'AWS SNAT CHAIN' -j RETURN
done
iptables -t nat -A AWS-SNAT-CHAIN-0 ! -o vlan+ -m comment --comment 'AWS, SNAT' \
    -m addrtype ! --dst-type LOCAL -j SNAT --to-source $NODE --random-fully
for link in eni+ vlan+; do
    iptables -t mangle -A PREROUTING -i $link -m comment --comment 'AWS, primary ENI' \
        -j CONNMARK --restore-mark --mask 0x80
done
"""
MARKS = {
    "iptables": """
iptables -t nat -N AWS-CONNMARK-CHAIN-0
iptables -t nat -A PREROUTING -i eni+ -m comment --comment 'AWS, outbound connections' \
    -m state --state NEW -j AWS-CONNMARK-CHAIN-0
iptables -t nat -A AWS-CONNMARK-CHAIN-0 -d 10.0.0.0/15 -j RETURN
iptables -t nat -A AWS-CONNMARK-CHAIN-0 -m comment --comment 'AWS, CONNMARK' \
    -j CONNMARK --set-xmark 0x80/0x80
iptables -t nat -A PREROUTING -m comment --comment 'AWS, CONNMARK' \
    -j CONNMARK --restore-mark --mask 0x80
""",
    "nftables": """
nft add table ip aws-cni
nft 'add chain ip aws-cni nat-prerouting { type nat hook prerouting priority -90; }'
nft 'add rule ip aws-cni nat-prerouting iifname "eni*" ip daddr != 10.0.0.0/15' \
    'ct mark set ct mark or 0x80 meta mark set meta mark or 0x80'
""",
}


def build(node, marks):
    """Two pods on the primary ENI and two on a second, with one spare address on each."""
    node.lab.ec2(
        "AssignPrivateIpAddresses",
        NetworkInterfaceId=node.primary_eni,
        SecondaryPrivateIpAddressCount=3,
    )
    tags = {"node.k8s.amazonaws.com/instance_id": node.instance_id}
    node.attach_by_hand(1, 3, tags, f"aws-K8S-{node.instance_id}")
    own = node.enis()[1]["PrivateIpAddress"]
    node.sh(f"""
        sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.ens5.rp_filter=2
        ip link set ens6 up mtu 9001; ip address add {own}/20 dev ens6
        ip route delete 10.0.0.0/20 dev ens6
        ip route add 10.0.0.1 dev ens6 table 2; ip route add default via 10.0.0.1 dev ens6 table 2
        ip rule add priority 32765 from {own} table 2
        ip rule add priority 1024 fwmark 0x80/0x80 table main
        NODE={node.address}{SNAT}{MARKS[marks]}""")
    held = node.held()
    pods = {}
    for device in (0, 1):
        for address in [address for address in held if held[address] == device][:2]:
            name = f"old-{len(pods)}"
            sandbox = Sandbox(node, name)
            veth = "eni" + hashlib.sha1(f"default.{name}".encode()).hexdigest()[:11]
            inside = f"ip -n {sandbox.name}"
            node.sh(f"""
                ip link add {veth} mtu 9001 up type veth \
                    peer name eth0 mtu 9001 netns {sandbox.name}
                {inside} link set eth0 up; {inside} address add {address}/32 dev eth0
                {inside} route add 169.254.1.1 dev eth0; {inside} route add default via 169.254.1.1
                {inside} neighbour add 169.254.1.1 dev eth0 nud permanent \
                    lladdr $(cat /sys/class/net/{veth}/address)
                ip route add {address} dev {veth}; ip rule add priority 512 to {address} table main
                {f"ip rule add priority 1536 from {address} table 2" if device else ""}""")
            pods[name] = sandbox, address
    return pods


def entry(name, sandbox, address):
    return {
        "networkName": "aws-cni",
        "containerID": sandbox.env["CNI_CONTAINERID"],
        "ifName": "eth0",
        f"ipv{address.version}": str(address),
        "allocationTimestamp": 1766660000000000000,
        "metadata": {"k8sPodNamespace": "default", "k8sPodName": name, "interfacesCount": 1},
    }


@pytest.mark.parametrize(
    ("checkpoint", "marks", "backend"),
    [
        ("whole", "iptables", "nftables"),
        ("older", "nftables", "iptables"),
        ("none", "iptables", "iptables"),
    ],
)
def test_a_node_is_adopted_under_running_pods_which_can_then_be_deleted(
    launch, checkpoint, marks, backend
):
    node = launch(start=False, IPAMD_NAT_BACKEND=backend, **PEERED)
    pods = build(node, marks)
    entries = [entry(name, *pod) for name, pod in pods.items()]
    if checkpoint != "none":
        keep = {"metadata"} if checkpoint == "older" else set()
        written = [{k: v for k, v in e.items() if k not in keep} for e in entries]
        node.sh("mkdir /run/aws-node")
        node.path(CHECKPOINT).write_text(
            json.dumps({"version": "vpc-cni-ipam/1", "allocations": written})
        )

    far = pods["old-3"][0].name
    with contextlib.ExitStack() as stack:
        exchanges = [stack.enter_context(node.connection_to_peer(s.name)) for s, _ in pods.values()]
        exchanges.append(stack.enter_context(node.connection_to_peer(far, "internet")))
        count_lost = stack.enter_context(node.datagrams_from(far))
        node.start()
        new = node.add(*"abcde")
        assert count_lost() == 0
        for exchange in exchanges:
            exchange()
    assert len({*new.values(), *(address for _, address in pods.values())}) == 9
    assert node.seen_by_internet(far) == node.address
    assert "aws-cni" not in node.sh("nft list tables")
    left = [line for line in node.sh("iptables-save").splitlines() if "CONNMARK" in line]
    assert not any("AWS-CONNMARK-CHAIN-0" in line for line in left)
    assert [" -i vlan+ " in line for line in left if "--restore-mark" in line] == [True]

    def checkpointed():
        return json.loads(node.path(CHECKPOINT).read_text())["allocations"]

    eventually(lambda: len(checkpointed()) == 9)
    if checkpoint == "whole":
        assert all(old in checkpointed() for old in entries)
    node.kill()
    node.start()
    for sandbox, _ in pods.values():
        assert sandbox.call("DEL") == (0, None)
    node.delete(*new)
    eventually(lambda: node.pod_state() == [] and checkpointed() == [])


def test_what_happened_after_going_back_outranks_our_old_database(launch):
    node = launch(IP_COOLDOWN_PERIOD=0, MAX_ENI=1)
    ours = node.add("stays", "replaced")
    node.stop()
    # Its successor has the same name and address, so only the checkpoint tells them apart.
    veth = node.ip(f"route get {ours['replaced']}")[0]["dev"]
    node.sh(f"ip link set {veth} alias ''")
    document = json.loads(node.path(CHECKPOINT).read_text())
    for allocation in document["allocations"]:
        if allocation["metadata"]["k8sPodName"] == "replaced":
            allocation["containerID"] = "successor"
            allocation["allocationTimestamp"] += 1
    node.path(CHECKPOINT).write_text(json.dumps(document))
    node.start()
    by_name = {pod["name"]: pod["container_id"] for pod in node.report()["pods"]}
    assert by_name.keys() == {"stays", "replaced"}
    assert by_name["replaced"] == "successor"
