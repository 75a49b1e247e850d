"""One DaemonSet on different nodes: what a node cannot offer is left out, or refused by name."""

import pytest

from ipamd.errors import Problem
from tests.ctl.on_node import doctor, kernel_state, named

NOT_NITRO = "m4.large"


def runs_without(node, setting):
    [address] = node.add("web").values()
    assert (list(node.addresses("web")), node.reachable("web", address)) == ([4], True)
    assert node.seen_by_internet("web") == node.address
    assert f"WARNING {setting} is" in node.log()
    [finding] = doctor(node)["findings"]
    assert named([finding], "the node", setting)


def without_ipv6_address(node):
    node.lab.ec2(
        "UnassignIpv6Addresses",
        NetworkInterfaceId=node.primary_eni,
        Ipv6Addresses=[str(node.address6)],
    )


@pytest.mark.parametrize("setting", ["ENABLE_PREFIX_DELEGATION", "ENABLE_IPv6"])
def test_an_instance_type_without_prefixes_gives_single_ipv4_addresses(launch, setting):
    runs_without(launch(NOT_NITRO, **{setting: "true"}), setting)


@pytest.mark.parametrize("setting", ["ENABLE_V6_EGRESS", "ENABLE_IPv6"])
def test_a_node_without_an_ipv6_address_gives_ipv4_alone(launch, setting):
    node = launch(start=False, **{setting: "true"})
    without_ipv6_address(node)
    node.start()
    runs_without(node, setting)


def test_a_node_whose_sysctls_turn_ipv6_off_gives_ipv4_alone(launch):
    node = launch(start=False, ENABLE_IPv6="true")
    node.sh("sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1")
    node.start()
    runs_without(node, "ENABLE_IPv6")


def test_a_node_without_the_bandwidth_plugin_starts_pods_without_limits(launch):
    node = launch(start=False, ENABLE_BANDWIDTH_PLUGIN="true", IPAMD_BUNDLED_PLUGINS="/run/some")
    node.sh("mkdir /run/some; cp /usr/lib/cni/loopback /usr/lib/cni/portmap /run/some")
    node.start()
    runs_without(node, "ENABLE_BANDWIDTH_PLUGIN")


def test_a_setting_that_would_leave_pods_no_address_is_refused_before_any_change(launch):
    node = launch(NOT_NITRO)
    node.add("web")
    node.stop()
    files = "cat /run/aws-node/settings.json /etc/cni/net.d/*"
    before = kernel_state(node), node.sh(files)
    with pytest.raises(Problem, match=f"ENABLE_IPv6 is 'true'.*{NOT_NITRO} cannot have prefixes"):
        node.start(ENABLE_IPv6="true", ENABLE_IPv4="false", AWS_VPC_K8S_CNI_CONNMARK="0x100")
    assert (kernel_state(node), node.sh(files)) == before
