"""Turns a bare host into a node: an EC2 instance just after boot, with a runtime and a daemon."""

from collections.abc import Mapping
from dataclasses import dataclass

from ipamd.lab.cloud import Port
from ipamd.lab.daemon import Daemon
from ipamd.lab.host import Host
from ipamd.lab.kernel import set_sysctl
from ipamd.lab.mounts import CNI_BIN, CNI_CONF
from ipamd.lab.router import Router, gateway, udev_name
from ipamd.lab.runtime import Runtime
from ipamd.lab.spec import GATEWAY6, MTU, Node


@dataclass(frozen=True)
class Instance:
    node: Node
    host: Host
    env: Mapping[str, str]
    runtime: Runtime
    daemon: Daemon


def boot(host: Host, primary: Port, router: Router, env: Mapping[str, str]) -> Instance:
    router.connect_instance(primary.instance_id, host)
    link = udev_name(0)
    [address6] = (block.network_address for block in primary.ipv6_blocks)
    # An instance has finished duplicate address detection long before anything runs on it.
    host.call(lambda: set_sysctl(f"ipv6/conf/{link}/accept_dad", 0))
    ipv4 = []
    if primary.subnet:
        ipv4 = [
            f"address add {primary.primary_address}/{primary.subnet.prefixlen} dev {link}",
            f"route add default via {gateway(primary)} dev {link}",
        ]
    host.configure(
        [
            f"link set {link} mtu {MTU} up",
            *ipv4,
            f"address add {address6}/128 dev {link} nodad",
            f"route add ::/0 via {GATEWAY6} dev {link}",
        ]
    )
    env = {
        "HOST_CNI_BIN_PATH": str(CNI_BIN),
        "HOST_CNI_CONFDIR_PATH": str(CNI_CONF),
        "MY_NODE_NAME": host.name,
        **env,
    }
    address = primary.primary_address or address6
    node = Node(host.name, primary.instance_id, address, primary.eni_id, address6)
    return Instance(node, host, env, Runtime(host), Daemon(host, env))
