"""Pods keep their traffic beside a network manager, doctor names it, and the script stops it."""

import yaml

from tests.hosts.hosts import PREPARE, as_distribution, findings, networkd, networkd_state
from tests.nodes import eventually

# The host's own configuration of a link. The lab has no DHCP, so this has a lease's route, and
# keeps the primary ENI's address.
LEASE = """[Match]
Name={link}
[Network]
KeepConfiguration={keep}
LinkLocalAddressing=no
IPv6AcceptRA=no
[Route]
Gateway=10.0.0.1
GatewayOnLink=yes
Metric={metric}
"""
# As amazon-ec2-net-utils writes it for each of an ENI's addresses.
ALIAS = "[Address]\nAddress={}/32\nAddPrefixRoute=false\n"
RECORDER = """
mkdir -p /run/systemd/system /run/bin
for name in systemctl udevadm; do
    printf '#!/bin/sh\\necho %s "$@" >>/run/commands\\n' $name >/run/bin/$name
    chmod +x /run/bin/$name
done
"""


def configure(node, link, keep, metric, alias):
    file = node.path(f"/run/systemd/network/70-{link}.network")
    (drop_ins := file.with_suffix(".network.d")).mkdir(parents=True)
    file.write_text(LEASE.format(link=link, keep=keep, metric=metric))
    (drop_ins / "ec2net_alias.conf").write_text(ALIAS.format(alias))


def plug_in_a_link(node):
    """Without udev, networkd deletes the rules of others only when it configures a new link."""
    node.sh("ip link add plugged type veth peer name far-end; ip link set far-end up")
    eventually(lambda: networkd_state(node, "plugged") == "configured")
    node.sh("ip link delete plugged")


def has_traffic(node, pods):
    return all(
        node.reachable(name, address, 0.5) and node.seen_by_internet(name, 0.5) == node.address
        for name, address in pods.items()
    )


def test_beside_the_real_networkd_of_amazon_linux_before_and_after_kops_prepares_it(launch):
    node = launch(MINIMUM_IP_TARGET=4)
    node.settle(enis=2, held=4)
    pods = dict(zip(("near", "far"), node.on_both_enis(), strict=True))
    as_distribution(node, "amzn", "systemd-networkd.service", "policy-routes@.service")
    node.sh("ip link property add dev ens5 altname enp0s5")
    configure(node, "ens5", "static", 512, pods["near"])
    configure(node, "ens6", "no", 100, pods["far"])
    plugged = LEASE.format(link="plugged", keep="no", metric=1024)
    node.path("/run/systemd/network/80-plugged.network").write_text(plugged)
    with networkd(node):
        eventually(lambda: node.report()["interference"].keys() >= {"addresses", "routes"})
        eventually(lambda: plug_in_a_link(node) or "rules" in node.report()["interference"])
        eventually(lambda: has_traffic(node, pods))
        said = [finding["cause"] for finding in findings(node, "host")]
    for words in ("amazon-ec2-net-utils puts pods'", "networkd deletes", "has taken over ens6"):
        assert any(words in cause for cause in said), said

    spec = yaml.safe_load((PREPARE.parents[1] / "kops/cluster.yaml").read_text())["spec"]
    [asset], [hook] = spec["fileAssets"], spec["hooks"]
    node.path(asset["path"]).parent.mkdir()
    node.path(asset["path"]).write_text(asset["content"])
    node.sh(dict(line.split("=") for line in hook["manifest"].splitlines())["ExecStart"])
    before = node.ip("rule")
    node.stop()  # so that only the preparation protects the pods
    with networkd(node):
        assert networkd_state(node, "ens6") == "unmanaged"
        plug_in_a_link(node)
        eventually(lambda: has_traffic(node, pods))
        assert node.ip("rule") == before
        node.start()
        assert findings(node, "host") == []


def test_addresses_that_come_back_are_removed_and_blamed_on_the_distributions_manager(launch):
    node = launch(MINIMUM_IP_TARGET=4, ENABLE_IPv6="true")
    node.settle(enis=2, held=4)
    pods = dict(zip(("near", "far"), node.on_both_enis(), strict=True))
    node.sh("ip address add 192.0.2.1/32 dev ens5")  # not of the VPC, so it must stay
    aliases = f"{pods['near']}/32 dev ens5", f"{pods['far']}/20 dev ens6"
    aliases += (f"{node.addresses('near')[6]}/128 dev ens5 nodad",)
    for _ in range(2):
        node.sh("; ".join(f"ip address add {alias}" for alias in aliases))
        eventually(lambda: not any(a.split()[0] in node.sh("ip address") for a in aliases))
        eventually(lambda: has_traffic(node, pods))
    # As cloud-init leaves it: the kernel takes the node's own address for the secondary one.
    node.stop()
    node.sh(f"""echo 0 | tee /proc/sys/net/ipv4/conf/*/promote_secondaries
        ip address del {node.address}/20 dev ens5; ip address add {pods["near"]}/20 dev ens5
        ip address add {node.address}/20 dev ens5; ip route replace default via 10.0.0.1""")
    node.start()
    assert {a["local"] for a in node.ip("-4 address show ens5")[0]["addr_info"]} == {
        "192.0.2.1",
        str(node.address),
    }
    eventually(lambda: has_traffic(node, pods))
    as_distribution(node, "none")
    for distribution, manager, remedy in (
        ('rocky\nID_LIKE="rhel fedora"', "nm-cloud-setup", "mask nm-cloud-setup.service"),
        ("ubuntu", "cloud-init", "boot-new-instance"),
    ):
        node.path("/etc/os-release").write_text(f"ID={distribution}\n")
        [finding] = findings(node, "host")
        assert manager in finding["cause"]
        assert remedy in finding["remedy"]


def test_the_script_changes_each_installed_manager_once_and_refuses_bad_input(launch):
    def prepare(**env):
        return node.run("sh", "-c", 'PATH=/run/bin:$PATH exec "$0"', str(PREPARE), env=env)

    def files():
        return set(node.sh("find /etc/udev /etc/cloud /etc/systemd /etc/N* ! -type d || :").split())

    node = launch(start=False)
    as_distribution(node, "any")
    node.sh(RECORDER)
    assert (prepare().returncode, files()) == (0, set())

    units = "policy-routes@ systemd-networkd nm-cloud-setup NetworkManager"
    node.sh(f"for unit in {units}; do touch /lib/systemd/system/$unit.service; done")
    node.sh("mkdir -p /etc/cloud/cloud.cfg.d /etc/udev/rules.d")
    ifupdown = node.path("/etc/udev/rules.d/75-cloud-ifupdown.rules")
    ifupdown.write_text('ENV{INTERFACE}=="eth*|en*", RUN+="/etc/network/cloud-ifupdown-helper"\n')
    for wrong in ({"PRIMARY": "ens9"}, {"KEEP": "ens7\n[Network]"}, {"KEEP": "*"}):
        done = prepare(**wrong)
        assert (done.returncode, "prepare-host: " in done.stderr, len(files())) == (1, True, 1)

    assert prepare(KEEP=" ens7, ens8").returncode == 0
    commands = node.sh("cat /run/commands; rm /run/commands")
    assert "systemctl stop refresh-policy-routes@* policy-routes@*" in commands
    assert commands.endswith("systemctl try-restart systemd-networkd")
    assert '"eth*|en[!i]*"' in ifupdown.read_text()
    assert node.sh("readlink /etc/systemd/system/nm-cloud-setup.timer") == "/dev/null"
    cloud = yaml.safe_load(node.sh("cat /etc/cloud/cloud.cfg.d/*"))
    assert cloud == {"updates": {"network": {"when": ["boot-new-instance"]}}}
    assert "Name=!ens5 ens7 ens8\n" in node.sh("cat /etc/systemd/network/*.network")
    assert "except:interface-name:ens8," in node.sh("cat /etc/NetworkManager/conf.d/*")
    assert "MACAddressPolicy=none" in node.sh("cat /etc/systemd/network/99-default.link.d/*")

    again = prepare(KEEP="ens7 ens8")
    assert (again.returncode, "wrote" in again.stdout) == (0, False)
    assert "restart" not in node.sh("cat /run/commands")


def test_the_host_keeps_a_secondary_ipv4_address_if_pods_have_only_ipv6(launch):
    node = launch(start=False, ENABLE_IPv6="true", ENABLE_IPv4="false")
    reply = node.lab.ec2(
        "AssignPrivateIpAddresses",
        NetworkInterfaceId=node.primary_eni,
        SecondaryPrivateIpAddressCount=1,
    )
    own = f"{reply['AssignedPrivateIpAddresses'][0]['PrivateIpAddress']}/32"
    node.sh(f"ip address add {own} dev ens5")
    node.fault("deny", action="UnassignPrivateIpAddresses")  # as the policy for IPv6 does
    node.start()
    assert own in node.sh("ip address show dev ens5")
