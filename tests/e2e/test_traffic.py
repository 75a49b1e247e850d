"""Real packets, under the settings that govern them."""

import pytest

from ipamd.lab.client import INTERNET_ADDRESS, PEER_ADDRESS
from tests.nodes import eventually


def test_the_kernel_holds_what_amazon_vpc_cni_k8s_would_have_put_there(launch):
    node = launch(WARM_ENI_TARGET=0, CLUSTER_NAME="blue", ADDITIONAL_ENI_TAGS='{"team": "web"}')
    near, far = node.on_both_enis()
    node.settle()
    primary, secondary = node.enis()
    rules = node.sh("ip rule").replace("\t", " ").splitlines()
    assert {
        f"512: from all to {near} lookup main",
        f"512: from all to {far} lookup main",
        "1024: from all fwmark 0x80/0x80 lookup main",
        f"1536: from {far} lookup 2",
        f"32765: from {secondary['PrivateIpAddress']} lookup 2",
    } <= set(rules)
    assert sum(rule.startswith("1536") for rule in rules) == 1
    link = node.link_of(secondary)
    assert f"default via 10.0.0.1 dev {link}" in node.sh("ip route show table 2")
    assert link not in node.sh("ip route")
    assert node.ip(f"link show {link}")[0]["mtu"] == 9001
    assert node.sh("sysctl -n net.ipv4.ip_forward net.ipv4.conf.ens5.rp_filter") == "1\n2"
    snat = node.sh("iptables -t nat -S AWS-SNAT-CHAIN-0").splitlines()[-1]
    assert '"AWS, SNAT"' in snat
    assert snat.endswith(f"--to-source {node.address} --random-fully")
    assert oct(node.path("/run/aws-node/ipamd.sock").stat().st_mode)[-3:] == "660"

    tags = {tag["Key"]: tag["Value"] for tag in secondary["TagSet"]}
    assert tags.pop("node.k8s.amazonaws.com/createdAt").endswith("Z")
    assert {
        "node.k8s.amazonaws.com/instance_id": node.instance_id,
        "cluster.k8s.amazonaws.com/name": "blue",
        "team": "web",
    }.items() <= tags.items()
    assert secondary["Description"] == f"aws-K8S-{node.instance_id}"
    assert secondary["Groups"] == primary["Groups"]
    assert secondary["Attachment"]["DeleteOnTermination"]


def test_the_lab_loses_traffic_without_the_rule_at_1536_and_without_snat(launch):
    node = launch()
    near, far = node.on_both_enis()
    node.stop()  # or it would put them back
    assert node.reachable("far", far)
    node.sh(f"ip rule delete priority 1536 from {far}")
    assert not node.reachable("far", far, timeout=0.5)
    assert node.reachable("near", near)
    assert node.seen_by_internet("near") == node.address
    node.sh("iptables -t nat -F AWS-SNAT-CHAIN-0")
    assert node.seen_by_internet("near", timeout=0.5) is None


def test_snat_follows_its_settings_across_restarts(launch):
    node = launch()
    near, far = node.on_both_enis()
    assert node.seen_by_peer("near") == node.seen_by_peer("far") == node.address

    node.restart(
        AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS=" 10.1.0.0/16 , 172.16.0.0/12,",
        AWS_VPC_K8S_CNI_RANDOMIZESNAT="hashrandom",
        AWS_VPC_K8S_CNI_CONNMARK="0x100",
        AWS_EXTERNAL_SERVICE_CIDRS="198.51.100.0/24",
    )
    assert (node.seen_by_peer("near"), node.seen_by_peer("far")) == (near, far)
    assert node.seen_by_internet("far") == node.address
    state = node.sh("iptables-save; ip rule")
    assert "0x80" not in state
    assert "--random\n" in state
    assert "1535:\tfrom all to 198.51.100.0/24 lookup main" in state

    node.restart(AWS_VPC_K8S_CNI_EXTERNALSNAT="True", AWS_VPC_CNI_NODE_PORT_SUPPORT="false")
    assert node.seen_by_peer("far") == far
    assert node.seen_by_internet("far", timeout=0.5) is None
    state = node.sh("iptables-save; ip rule")
    assert not any(word in state for word in ("AWS-", "CONNMARK", "fwmark", "1535"))


def test_mtu_prefix_and_ipv6_settings_reach_new_pods_and_spare_old_ones(launch):
    node = launch()
    _, far = node.on_both_enis()
    node.restart(
        AWS_VPC_ENI_MTU=1500, POD_MTU=1400, AWS_VPC_K8S_CNI_VETHPREFIX="cali", DISABLE_POD_V6=1
    )
    node.add("new")
    [name] = [name for name in node.veths() if name.startswith("cali")]
    assert node.veths()[name]["mtu"] == node.ip("-n new link show eth0")[0]["mtu"] == 1400
    assert node.sh("ip -n new -6 address") == ""
    assert node.reachable("far", far)
    assert node.seen_by_internet("far") == node.seen_by_internet("new") == node.address

    def eni_mtus():
        return {node.ip(f"link show {node.link_of(eni)}")[0]["mtu"] for eni in node.enis()}

    assert eni_mtus() == {9001}
    node.delete("near", "b", "c", "far")
    eventually(lambda: eni_mtus() == {1500} and "eni+" not in node.sh("iptables-save"))


@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_pod_traffic_passes_dockers_drop_policy_and_nothing_else_does(launch, iptables):
    node = launch(start=False)
    node.sh(f"{iptables} -P FORWARD DROP; {iptables} -A FORWARD -s 192.0.2.77 -j ACCEPT")
    node.start()
    near, far = node.on_both_enis()
    assert node.lab.connect(f"{node.name}/near", f"{node.name}/far", far) == near
    assert node.seen_by_internet("far") == node.address
    rules = node.sh(f"{iptables} -S FORWARD").splitlines()
    assert rules[:2] == ["-P FORWARD DROP", "-A FORWARD -s 192.0.2.77/32 -j ACCEPT"]
    assert all(" eni+ " in rule for rule in rules[2:])


@pytest.mark.parametrize(("kubelets", "other"), [("legacy", "nft"), ("nft", "legacy")])
def test_our_rules_land_where_the_kubelets_are(launch, kubelets, other):
    node = launch(start=False)
    node.sh(f"iptables-{other} -t nat -N AWS-SNAT-CHAIN-0")
    node.sh(f"iptables-{kubelets} -t mangle -N KUBE-IPTABLES-HINT")
    node.start()
    node.on_both_enis()
    assert "AWS, SNAT" in node.sh(f"iptables-{kubelets}-save")
    assert "AWS" not in node.sh(f"iptables-{other}-save")
    assert node.seen_by_internet("far") == node.address


def test_under_strict_rp_filter_a_node_ports_reply_comes_back_from_a_secondary_eni(launch):
    node = launch(start=False)
    node.sh("for link in all default ens5; do sysctl -qw net.ipv4.conf.$link.rp_filter=1; done")
    node.start()
    _, far = node.on_both_enis()
    node.sh(f"iptables -t nat -I PREROUTING -p tcp --dport 30080 -j DNAT --to {far}:80")
    for source, address in (("internet", INTERNET_ADDRESS), ("peer", PEER_ADDRESS)):
        via = (node.address, 30080)
        assert node.lab.connect(source, f"{node.name}/far", far, port=80, via=via) == address
    assert node.reachable("far", far)


def test_the_nodes_own_connections_survive_the_first_start(launch):
    node = launch(start=False)
    with node.connection_to_peer() as exchange:
        node.start()
        exchange()


def test_a_cidr_added_to_the_vpc_is_spared_snat_without_a_restart(launch):
    node = launch()
    node.lab.fault("add-cidr", cidr="100.64.0.0/16")
    eventually(lambda: node.sh("iptables-save; ip rule").count(" 100.64.0.0/16 ") == 3)
    assert node.metric("ipamd_repairs_total") == 0
