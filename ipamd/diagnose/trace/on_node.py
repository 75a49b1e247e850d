"""Makes the document of a trace on one node: the paths, and all that can stop each of them."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from ipamd.datapath import conntrack
from ipamd.datapath.firewall.packet import Flow, RuleName
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, MAIN_TABLE
from ipamd.diagnose import daemon
from ipamd.diagnose.arguments import read_port
from ipamd.diagnose.doctor import links
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.diagnose.packet_legs import Leg
from ipamd.diagnose.packet_path import CLIENT_PORTS, PacketPath, Paths
from ipamd.diagnose.trace import ends, groups, inside_pod, probe, verdicts
from ipamd.diagnose.trace.verdicts import PASSES, Json, Obstacle, drop, unknown
from ipamd.errors import Problem
from ipamd.model import Address

_TABLES = {MAIN_TABLE: "main", LOCAL_TABLE: "local"}
_NUMBERS = {"TCP": 6, "UDP": 17, "SCTP": 132}
_NAMES = {number: name for name, number in _NUMBERS.items()}
_LIVE_PORT = "TCP", 80
_BEYOND = "the VPC's route tables and network ACLs"
# The end of kube-proxy's comment in iptables mode. In its other modes, it rejects the other ports.
_CLUSTER_IP = ' cluster IP"'


def trace(node: NodeSnapshot, sender: str, to: str, port: str | None, live: bool) -> Json:
    service = read_port(port) if port is not None else _LIVE_PORT if live else None
    source, destination = ends.find(node, sender, to)
    if live and not ends.is_here(node, source):
        cause = f"--live cannot send from {source}, which is not on this node"
        raise Problem(cause, "name a pod as the sender, or leave --live out")
    tracer = _Tracer(node, source, destination, service)
    found = tracer.document()
    if not node.settings.metadata_only and any(path["crossings"] for path in found["paths"]):
        groups.examine(found, node.cloud.client)
    if live and service:
        found["live"] = probe.send(node, tracer.paths, source, destination, service)
    return verdicts.conclude(found)


class _Tracer:
    def __init__(
        self,
        node: NodeSnapshot,
        source: Address,
        destination: Address,
        service: tuple[str, int] | None,
    ) -> None:
        self._node, self._service = node, service
        self._source, self._destination = source, destination
        self.paths = Paths(node)
        self._comes_in = not ends.is_here(node, source)
        self._inside = cache(self._inside_pod)
        self._explain = cache(daemon.explain)
        self._on_link = cache(lambda link: list(links.what_may_drop(node, link)))

    def document(self) -> Json:
        node, source, service = self._node, self._source, self._service
        numbered = (_NUMBERS[service[0]], service[1]) if service else None
        followed = self.paths.follow(source, self._destination, numbered)
        if not any(path.dropped or path.unknown for path in followed):
            # A rule may select by the client's port.
            others = (
                self.paths.follow(source, self._destination, numbered, p) for p in CLIENT_PORTS
            )
            followed += [path for each in others for path in each if path.dropped or path.unknown][
                :1
            ]
        entries = [(self._entry(path), path) for path in followed]
        entries.sort(key=lambda pair: (pair[0]["verdict"] == PASSES, len(pair[1].assumed)))
        shown, path = entries[0]
        pod, firewall = self.paths.pod_with(source), self.paths.legs.firewall(source.version)
        eni = pod and (pod.eni or pod.eni6)
        assumed = map(firewall.named, dict.fromkeys(r for each in followed for r in each.assumed))
        return {
            "pod": pod and str(pod.allocation),
            "address": str(source),
            "pool": eni and eni.pool,
            "destination": str(self._destination),
            "destination_is": ends.location(node, self._destination),
            "by_ipvlan": path.by_ipvlan,
            "out": _leg(node, path.out),
            "eni": shown["eni"],
            "source": shown["source"] if path.out.way else None,
            "back": path.back and _leg(node, path.back),
            "undecided": [str(r) if r.tool == "nftables" else r.text for r in assumed],
            "port": service and f"{service[1]}/{service[0]}",
            "policy_enforced": node.settings.network_policy,
            "policy": shown["policy"],
            "paths": [entry for entry, _ in entries],
            "live": None,
            "region": node.instance.region,
            "vpc_id": node.instance.vpc_id,
            "groups_error": None,
        }

    def _entry(self, path: PacketPath) -> Json:
        node, flow, first = self._node, path.flow, path.out.packet.original
        leaves = path.eni is not None and not ends.is_here(node, flow.destination)
        crossings = [
            [str(each.source), str(each.destination), each.port]
            for each, crosses in ((first, self._comes_in), (flow, leaves))
            if crosses and not path.dropped
        ]
        entry: Json = {
            "protocol": _NAMES[path.out.packet.protocol],
            "source": str(flow.source),
            "destination": str(flow.destination),
            "port": flow.port,
            "destination_is": ends.location(node, flow.destination),
            "eni": path.eni and path.eni.id,
            "crossings": crossings,  # each way through the VPC: source, destination and port
            "not_examined": [verdicts.GROUPS, _BEYOND, *[verdicts.FAR_END] * leaves]
            if crossings
            else [],
            "security_groups": [],
            "policy": [] if self._service else None,
        }
        verdicts.add(entry, self._obstacles(path, entry))
        return entry

    def _obstacles(self, path: PacketPath, entry: Json) -> Iterator[Obstacle]:
        packet = path.out.packet
        for address, flow, is_client in (
            (self._source, packet.original, True),
            (path.flow.destination, path.flow, False),
        ):
            if is_client or not path.dropped:
                yield from self._inside(address, packet.protocol, flow, is_client)
        if path.dropped:
            yield drop(path.dropped)
        if path.unknown:
            yield unknown(path.unknown)
        if self._node.settings.network_policy:
            yield from self._by_policy(path, entry)
        yield from self._by_port(path)
        legs = (path.out, path.back) if path.back else (path.out,)
        used = {link for leg in legs for link in (leg.arrives_on, leg.leaves_by) if link}
        for link in sorted(used & set(self._node.kernel.links.values())):
            yield from map(unknown, self._on_link(link))
        if (fill := conntrack.fill()) and fill.is_nearly_full:
            yield unknown(f"conntrack has {fill.entries} of {fill.limit} entries, and may drop it")
        if table := self.paths.legs.firewall(self._source.version).filters_arp():
            yield unknown(f"the nftables table {table} filters ARP, which trace does not follow")

    def _inside_pod(
        self, address: Address, protocol: int, flow: Flow, is_client: bool
    ) -> list[Obstacle]:
        pod = self.paths.pod_with(address)
        return list(inside_pod.obstacles(self._node, pod, protocol, flow, is_client)) if pod else []

    def _by_policy(self, path: PacketPath, entry: Json) -> Iterator[Obstacle]:
        ends = str(self._source), str(path.flow.destination)
        dialled = (str(self._destination), self._service[1]) if self._service else None
        try:
            # Any port shows whether a policy selects the pods.
            rulings = self._explain(*ends, entry["protocol"], path.flow.port or 1, dialled)
        except Problem as problem:
            yield unknown(f"NetworkPolicy was not examined: {problem.cause}")
            return
        if self._service:
            entry["policy"] = rulings
            yield from (drop(daemon.sentence(each)) for each in rulings if not each["allowed"])
        elif any(each["isolated"] or not each["allowed"] for each in rulings):
            yield unknown("NetworkPolicy applies to this connection, so give a port")

    def _by_port(self, path: PacketPath) -> Iterator[Obstacle]:
        """A Service's address leads nowhere, except on the Service's ports."""
        destination, node = self._destination, self._node
        if destination in node.pod_addresses or node.eni_of(destination):
            return
        if not self._service:
            if path.flow.destination != destination and path.assumed:
                yield unknown("a rule gives it another destination on some ports, so give a port")
        elif path.flow.destination == destination and not path.dropped:
            # A rule that treats the next address alike is about a port or a network, not a Service.
            beside = type(destination)(int(destination) ^ 1)
            own = self._translations(destination) - self._translations(beside)
            protocol, port = self._service
            why = f"{destination} is translated like a Service, but not on {port}/{protocol}"
            if any(_CLUSTER_IP in rule.text for _, rules in own for rule in rules):
                yield drop(why)
            elif own:
                yield unknown(f"{why}, so it works only if a host has that address")

    def _translations(self, address: Address) -> set[tuple[Address, tuple[RuleName, ...]]]:
        """Where packets to this address go instead on some ports, and by which rules."""
        paths = self.paths.follow(self._source, address, None)
        return {(p.flow.destination, p.assumed) for p in paths if p.flow.destination != address}


def _leg(node: NodeSnapshot, leg: Leg) -> dict[str, Any]:
    enis = {eni.mac: eni.id for eni in (*node.attached_enis, *node.branch_enis)}
    way, rule = leg.way, leg.way.rule if leg.way else None
    return {
        "arrives_on": leg.arrives_on and leg.arrives_on.name,
        "arrives_on_eni": leg.arrives_on and enis.get(leg.arrives_on.mac),
        "mark": leg.mark,
        "priority": rule and rule.priority,
        "rule": rule and str(rule).split("'")[1],
        "table": way and _TABLES.get(way.table, str(way.table)),
        "gateway": way and way.gateway,
        "leaves_by": leg.leaves_by and leg.leaves_by.name,
        "leaves_by_eni": leg.leaves_by and enis.get(leg.leaves_by.mac),
    }
