"""Removing what we put on a node, and nothing else."""

import pytest

from tests.ctl.on_node import as_json, ipamctl, kernel_state

OTHERS = """
ip rule add from 192.0.2.7 lookup 2 priority 1536
ip route add blackhole 192.0.2.0/30 table 2
iptables-nft -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE
iptables-legacy -P FORWARD DROP
iptables-legacy -A FORWARD -i docker0 -j ACCEPT
echo theirs > /opt/cni/bin/bridge
echo theirs > /etc/cni/net.d/notes.txt
"""
FILES = "find /opt/cni /etc/cni /run -mindepth 1 -not -path '/run/netns/*' -not -name '*.lock'"


def test_a_node_is_left_as_it_was_found(launch):
    node = launch(start=False, WARM_IP_TARGET=1)
    node.sh(OTHERS)
    found = kernel_state(node), sorted(node.sh(FILES).split())
    node.start()
    node.add("a", "b", "c", "d", "e")
    node.settle(enis=2)
    assert "ipamd is running" in ipamctl(node, "uninstall", "--force").stderr
    node.stop()
    node.delete("a")  # with no daemon, its rules stay
    refused = ipamctl(node, "uninstall")
    assert refused.returncode == 1
    assert "default/b, default/c, default/d, and 1 more" in refused.stderr
    enis, installed = node.enis(), kernel_state(node)
    _, planned = as_json(node, "uninstall", "--force", "--dry-run")
    assert kernel_state(node) == installed
    assert node.seen_by_internet("b") == node.address

    status, done = as_json(node, "uninstall", "--force")
    assert (status, done["removed"]) == (0, planned["removed"])
    assert (kernel_state(node), sorted(node.sh(FILES).split())) == found
    assert node.veths() == {}
    assert (node.enis(), done["enis_left_attached"]) == (enis, [enis[1]["NetworkInterfaceId"]])
    again = ipamctl(node, "uninstall")
    assert (again.returncode, again.stdout) == (0, "Nothing of routed-eni is on this node.\n")

    node.start()
    node.add("f")
    assert node.seen_by_internet("f") == node.address


def test_a_node_that_another_plugin_took_over_keeps_its_network(launch):
    node = launch()
    node.add("web")
    node.stop()
    node.sh("echo theirs > /opt/cni/bin/aws-cni")
    before = kernel_state(node)
    for _ in range(2):
        done = ipamctl(node, "uninstall")
        assert (done.returncode, "/opt/cni/bin/loopback," in done.stdout) == (0, True)
        assert kernel_state(node) == before
    left = node.sh(FILES)
    assert all(name in left for name in ("bin/aws-cni", "10-aws.conflist", "ipam.json"))
    assert "ipamd.db" not in left
    for companion in ("loopback", "portmap"):
        assert "1.0.0" in node.sh(f"echo {{}} | CNI_COMMAND=VERSION /opt/cni/bin/{companion}")
    assert node.seen_by_internet("web") == node.address

    node.sh("rm /etc/cni/net.d/10-aws.conflist")
    assert as_json(node, "uninstall")[1]["kept"] == []
    assert node.sh("ls /opt/cni/bin").split() == ["aws-cni"]


@pytest.mark.parametrize(
    ("settings", "cause", "other"),
    [
        ({"ENABLE_IPv6": "true"}, "dual-stack", 6),
        ({"ENABLE_V6_EGRESS": "true", "IPAMD_NAT_BACKEND": "nftables"}, "egress address", 6),
        ({"ENABLE_IPv6": "true", "ENABLE_IPv4": "false"}, "egress address", 4),
    ],
)
def test_pods_that_cannot_go_back_are_named_and_their_family_leaves_no_rule(
    launch, settings, cause, other
):
    node = launch(start=False, **settings)
    state = f"ip -{other} rule; ip{'6' * (other == 6)}tables-save | grep -e '^-A' -e ' - ' || true"
    found = node.sh(state)
    node.start()
    node.add(*"abcd")
    status, checked = as_json(node, "rollback-check")
    named = [each["subject"] for each in checked["obstacles"] if cause in each["cause"]]
    assert (status, named) == (1, [f"default/{name}" for name in "abcd"])
    node.delete(*"abcd")
    assert as_json(node, "rollback-check") == (0, {"obstacles": []})
    node.stop()
    node.sh("echo theirs > /opt/cni/bin/aws-cni")
    if other == 4:
        planned = as_json(node, "uninstall", "--dry-run")[1]["removed"]
        assert "our IPv4 rules in iptables" not in planned, "they may be those of the other plugin"
        node.path("/etc/cni/net.d/10-aws.conflist").write_text('{"subnet": "169.254.172.0/22"}')
    assert ipamctl(node, "uninstall").returncode == 0
    assert node.sh(state) == found
