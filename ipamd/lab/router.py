"""The VPC's router. It runs in the supervisor's network namespace, with a veth for each ENI.

Routes deliver an address to the ENI that holds it. Strict reverse-path filtering on those routes
acts as EC2's source check. Packets from the internet use a table that has only primary addresses,
so the filter also drops what any other address sends to the internet. IPv6 has no such filter, so
`firewall.py` makes that check.

A branch ENI is a VLAN link on the router's end of its trunk. On a kernel without VLAN links, it
gets no link and no packets.
"""

import itertools
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv4Interface, IPv6Interface

from ipamd.errors import Problem
from ipamd.lab.cloud import GroupRules, Port
from ipamd.lab.firewall import BRANCH_LINKS, Firewall
from ipamd.lab.host import Host, run_ip
from ipamd.lab.kernel import set_loopback_up, set_sysctl
from ipamd.lab.spec import GATEWAY6, INTERNET_ADDRESS, MTU, SERVICES_ADDRESS, SERVICES_ADDRESS6

log = logging.getLogger(__name__)

_INTERNET_TABLE = 100
# No node has this address. It only names the ENI's MAC in the router's neighbour table.
_ENI_HOP6 = "fe80::2"
_RENAME_DELAY = 0.02


def udev_name(device: int) -> str:
    """The name of an ENI's link on its node after the rename, as udev gives it on Nitro."""
    return f"ens{5 + device}"


def gateway(port: Port) -> IPv4Address | None:
    return port.subnet[1] if port.subnet else None


@dataclass(frozen=True)
class _EniLink:
    """The router's end of an ENI's veth, and the state of the ENI that its routes reflect."""

    link: str
    port: Port

    def routes(self) -> set[str]:
        port = self.port
        routes = {f"{block} via {_ENI_HOP6} dev {self.link}" for block in port.ipv6_blocks}
        if port.primary_address is None:
            return routes
        # Nodes answer no ARP for their pods, so all goes to the ENI's MAC, as it does on AWS.
        hop = f"via {port.primary_address} dev {self.link} onlink"
        routes |= {f"{block} {hop}" for block in (port.primary_address, *port.blocks)}
        if port.device == 0:
            routes.add(f"{port.primary_address} {hop} table {_INTERNET_TABLE}")
        return routes


class Router:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ports: Sequence[Port] = ()
        self._hosts: dict[str, Host] = {}
        self._links: dict[str, _EniLink] = {}
        self._gateways: set[IPv4Address] = set()
        self._firewall = Firewall()
        # The kernel reports carrier up to a second late if a veth's ends have the same index.
        self._indexes = itertools.count(1_000_000)
        set_loopback_up()
        set_sysctl("ipv4/ip_forward", 1)
        set_sysctl("ipv4/conf/all/rp_filter", 0)
        set_sysctl("ipv4/conf/all/send_redirects", 0)
        set_sysctl("ipv4/conf/default/rp_filter", 1)
        set_sysctl("ipv4/conf/default/send_redirects", 0)
        try:
            set_sysctl("ipv6/conf/all/forwarding", 1)
        except FileNotFoundError:
            raise Problem("this kernel has no IPv6", "boot it without ipv6.disable=1") from None
        set_sysctl("ipv6/conf/default/addr_gen_mode", 1)
        run_ip(
            [
                f"address add {SERVICES_ADDRESS}/32 dev lo",
                f"address add {SERVICES_ADDRESS6}/128 dev lo nodad",
                "route add blackhole default",
                "route add blackhole ::/0",
                f"route add blackhole default table {_INTERNET_TABLE}",
                f"rule add from {INTERNET_ADDRESS} table {_INTERNET_TABLE}",
            ]
        )

    def connect_external(self, host: Host, address: IPv4Interface, address6: IPv6Interface) -> None:
        """Connect a host that is outside the VPC."""
        first = address.network[1]
        here = [
            f"link add {host.name} index {next(self._indexes)} mtu {MTU} up "
            f"type veth peer name eth0 mtu {MTU} netns {host.pid}",
            f"address add {first}/{address.network.prefixlen} dev {host.name}",
            f"address add {GATEWAY6}/64 dev {host.name} nodad",
            f"route add {address6.network} dev {host.name}",
        ]
        there = [
            "link set eth0 up",
            f"address add {address} dev eth0",
            f"route add default via {first}",
            f"address add {address6} dev eth0 nodad",
            f"route add ::/0 via {GATEWAY6} dev eth0",
        ]
        run_ip(here)
        host.configure(there)

    def connect_instance(self, instance_id: str, host: Host) -> None:
        """From now on, create the links of the instance's ENIs in this host."""
        with self._lock:
            self._hosts[instance_id] = host
            self._converge()

    def disconnect_instance(self, instance_id: str) -> None:
        with self._lock:
            del self._hosts[instance_id]
            self._converge()

    def update(self, ports: Sequence[Port]) -> None:
        """Make links and routes match these ports."""
        with self._lock:
            self._ports = ports
            try:
                self._converge()
            except (Problem, OSError) as error:
                # A node may have deleted its end of a veth. That is no reason to fail an EC2 call.
                log.warning("%s", error)

    def set_rules(self, rules: GroupRules) -> None:
        with self._lock:
            self._firewall.set_rules(rules)

    def _converge(self) -> None:
        wanted = {port.eni_id: port for port in self._ports if port.instance_id in self._hosts}
        wanted = {
            port.eni_id: port
            for port in sorted(wanted.values(), key=lambda port: port.vlan)  # trunks first
            if not port.vlan or (port.trunk_id in wanted and _has_vlan_links())
        }
        # Removals go first, since an address may be moving from one ENI to another.
        removals: list[str] = []
        additions: list[str] = []
        self._firewall.number_ports([*wanted.values(), *(eni.port for eni in self._links.values())])
        # A deleted subnet's gateway may be an ordinary address of a later subnet.
        gateways = set(filter(None, map(gateway, wanted.values())))
        removals += (f"address delete {each}/32 dev lo" for each in self._gateways - gateways)
        additions += (f"address replace {each}/32 dev lo" for each in gateways - self._gateways)
        self._gateways = gateways
        for eni_id, eni in sorted(self._links.items(), key=lambda item: -item[1].port.vlan):
            port = wanted.get(eni_id)
            if port is None or _slot(port) != _slot(eni.port):
                removals.append(f"link delete {self._links.pop(eni_id).link}")
        created: list[_EniLink] = []
        rechecked: list[_EniLink] = []
        for eni_id, port in wanted.items():
            old = self._links.get(eni_id)
            if old is None:
                index = next(self._indexes)
                name = f"{BRANCH_LINKS if port.vlan else 'port'}{index}"
                new, had = _EniLink(name, port), set[str]()
                additions += self._create_commands(new, index)
                created.append(new)
            elif old.port != port:
                new, had = _EniLink(old.link, port), old.routes()
                if (number := self._firewall.number(port)) != self._firewall.number(old.port):
                    additions.append(f"link set {new.link} group {number}")
            else:
                continue
            if _filters(port) != (old is None or _filters(old.port)):
                rechecked.append(new)
            has = new.routes()
            removals += (f"route delete {route}" for route in had - has)
            additions += (f"route replace {route}" for route in has - had)
            self._links[eni_id] = new
        try:
            if removals or additions:
                run_ip(removals + additions)
        finally:
            for eni in created:
                self._finish_link(eni)
            for eni in rechecked:
                set_sysctl(f"ipv4/conf/{eni.link}/rp_filter", int(_filters(eni.port)))

    def _create_commands(self, eni: _EniLink, index: int) -> list[str]:
        port = eni.port
        name = f"eth{port.device}" if port.device else udev_name(0)
        kind = f"veth peer name {name} address {port.mac} netns {self._hosts[port.instance_id].pid}"
        parent = ""
        if port.vlan:
            parent, kind = f"link {self._links[port.trunk_id].link} ", f"vlan id {port.vlan}"
        return [
            f"link add {parent}name {eni.link} index {index} group {self._firewall.number(port)} "
            f"mtu {MTU} up type {kind}",
            f"address add {GATEWAY6}/64 dev {eni.link} nodad",
            *(
                f"neighbour add {address} lladdr {port.mac} dev {eni.link}"
                for address in filter(None, (port.primary_address, _ENI_HOP6))
            ),
        ]

    def _finish_link(self, eni: _EniLink) -> None:
        set_sysctl(f"ipv4/neigh/{eni.link}/proxy_delay", 0)
        set_sysctl(f"ipv4/conf/{eni.link}/proxy_arp", 1)
        set_sysctl(f"ipv4/conf/{eni.link}/proxy_arp_pvlan", 1)
        if eni.port.device > 0:
            host = self._hosts[eni.port.instance_id]
            threading.Timer(_RENAME_DELAY, _rename, (host, eni.port.device)).start()


def _slot(port: Port) -> tuple[object, ...]:
    return port.instance_id, port.device, port.trunk_id, port.vlan


def _filters(port: Port) -> bool:
    """On a branch, a node asks for the gateway's MAC from an address that is not the branch's."""
    return port.source_dest_check and not port.vlan


@cache
def _has_vlan_links() -> bool:
    run_ip(["link add name probe type veth peer name probe-peer"])
    try:
        run_ip(["link add link probe name probe-vlan type vlan id 1"])
    except Problem:
        return False
    finally:
        run_ip(["link delete probe"])
    return True


def _rename(host: Host, device: int) -> None:
    # Like udev, give up if the link is gone, or if the kernel will not rename a link that is up.
    with suppress(Problem, OSError):
        host.configure([f"link set eth{device} name {udev_name(device)}"])
