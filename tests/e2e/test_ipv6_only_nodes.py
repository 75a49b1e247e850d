"""Nodes in a subnet that has no IPv4. They reach metadata, STS and EC2 over IPv6 alone."""

import tarfile

import pytest

from ipamd.errors import Problem
from ipamd.model import CLUSTER_TAG
from tests.ctl.on_node import as_json, besides_daemon, doctor, ipamctl, named
from tests.nodes import INTERNET, PEER, eventually

IPV6 = {"ENABLE_IPv4": "false", "ENABLE_IPv6": "true"}


def works(node, pod):
    [address] = node.addresses(pod).values()
    return node.seen_by_internet(pod, family=6) == address and node.reachable(pod, address)


def test_pods_have_ipv6_and_no_ipv4_through_restarts_and_repairs(launch):
    node = launch(ipv6_only=True, role_from="irsa", **IPV6)
    assert [link["ifname"] for link in node.ip("-4 address")] == ["lo"]
    address = node.add("web")["web"]
    assert works(node, "web")
    assert "inet " not in node.lab.run(f"{node.name}/web", ["ip", "address", "show", "eth0"]).stdout
    assert node.lab.connect(f"{node.name}/web", "peer", PEER[4]) is None
    assert node.report()["missing_features"] == []
    assert node.metric("ipamd_subnet_addresses") == 0

    node.sh("ip -6 rule flush; ip -6 route delete default")
    eventually(lambda: works(node, "web"))
    [prefix] = node.prefixes6()
    node.lab.fault("take-address", address=str(prefix))
    eventually(lambda: prefix in node.prefixes6(), 60)
    eventually(lambda: str(prefix) in node.report()["enis"][0]["ipv6_prefixes"], 60)

    node.kill()
    node.fault("outage")
    node.fault("metadata-down")
    node.start()
    assert node.add("db")["db"] != address
    assert works(node, "db")
    node.lab.clear_faults()
    node.restart(ENABLE_IMDS_ONLY_MODE="true")
    node.add("third")
    assert works(node, "third")
    assert "gave no usable answer (it" not in node.log()


def test_every_command_works(launch, tmp_path):
    node = launch(ipv6_only=True, CLUSTER_NAME="six", **IPV6)
    tags = [{"Key": CLUSTER_TAG, "Value": "six"}]
    node.lab.ec2("CreateTags", Resources=[node.instance_id], Tags=tags)
    address = node.add("web")["web"]

    def printed(*words):
        done = ipamctl(node, *words)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "None" not in done.stdout
        return done.stdout

    assert "(IPv6 only)" in printed("status")
    assert node.primary_eni in printed("enis")
    assert str(address) in printed("pods")
    assert "IPv6 only" in printed("subnets", "--cluster", "six")
    printed("cleanup", "--cluster", "six")
    printed("doctor")
    assert "no IPv4 address" in " ".join(ipamctl(node, "rollback-check").stdout.split())
    for destination in (INTERNET[6], node.address6, "64:ff9b::cb00:710a"):
        printed("trace", "web", destination)
    assert "default/web has none" in ipamctl(node, "trace", "web", PEER[4]).stderr
    with tarfile.open(as_json(node, "bundle", tmp_path)[1]["path"]) as bundle:
        assert any("doctor" in name for name in bundle.getnames())

    node.stop()
    node.sh(f"ip -6 route delete {address}")
    assert named(besides_daemon(doctor(node)), "default/web", address)
    assert not besides_daemon(doctor(node, "--fix"))
    assert works(node, "web")
    printed("uninstall", "--force")
    assert not node.veths()


def test_settings_that_need_ipv4_are_refused_or_reported(launch):
    node = launch(ipv6_only=True, start=False)
    with pytest.raises(Problem, match="has no IPv4; set ENABLE_IPv6 to true"):
        node.start()
    node.start(
        ENABLE_IPv6="true", ENABLE_V4_EGRESS="true", AWS_EXTERNAL_SERVICE_CIDRS="10.9.0.0/16"
    )
    missing = {each["setting"] for each in node.report()["missing_features"]}
    assert missing == {"ENABLE_IPv4", "ENABLE_V4_EGRESS"}
    node.add("web")
    assert works(node, "web")


def test_pods_with_groups_of_their_own_get_an_eni_that_has_no_ipv4(launch, group):
    node = launch(ipv6_only=True, IPAMD_SECURITY_GROUPS=group(admits=["::/0"]), **IPV6)
    node.add("web")
    assert list(node.prefixes6().values()) == [1]
    assert not any("PrivateIpAddress" in eni for eni in node.enis())
    assert works(node, "web")
    node.restart()
    assert works(node, "web")
    assert not doctor(node)["findings"]


@pytest.mark.xdist_group("apiserver")
def test_the_api_server_is_reached_over_ipv6(api, join):
    member = join(start=False, ipv6_only=True, ANNOTATE_POD_IP="true", **IPV6)
    member.start(KUBERNETES_SERVICE_HOST=api.address6)
    member.schedule("web")
    address = member.node.add("web")["web"]
    member.report_status("web", podIP=str(address))
    eventually(lambda: member.annotation("web") == str(address))
    assert (member.relay.accepted, member.warnings()) == (0, [])
