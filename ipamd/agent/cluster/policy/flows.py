"""The flow log: turns the packets that the rules log into records, for the log and for ipamctl."""

import asyncio
import itertools
import logging
import secrets
import socket
from collections import deque
from collections.abc import Collection
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import Any

from ipamd.agent.cluster.policy.pod_lookup import PodLookup
from ipamd.agent.wakeup import Wakeup, now
from ipamd.datapath.policy.packets import LoggedPackets, Packet
from ipamd.model import Address
from ipamd.policy.api import PROTOCOLS, Network, Packed
from ipamd.policy.index import ClusterIndex
from ipamd.policy.ruleset import FORGED, Change, Decision

log = logging.getLogger(__name__)

Flow = dict[str, Any]

KEPT = 1000  # denied flows, and as many allowed ones

_PROTOCOL_NAMES = {number: name for name, number in PROTOCOLS.items()} | {1: "ICMP", 58: "ICMPv6"}
_ENDS = ("source", "destination")
# A client sends a denied packet again and again. Within this time that makes no new record.
_REPEAT_SECONDS = 10.0
_POLICIES_NAMED = 10
_OLD_DECISIONS = 1000


class FlowLog:
    def __init__(
        self, index: ClusterIndex, lookup: PodLookup, audit: bool, vpc_cidrs: Collection[Network]
    ) -> None:
        """Raises KernelError."""
        self._index, self._lookup, self._audit, self._vpc_cidrs = index, lookup, audit, vpc_cidrs
        self._packets = LoggedPackets()
        self._chains: dict[str, list[Decision]] = {}  # those that log
        # By name. Those of deleted chains stay for a while, for packets that are not yet read.
        self._decisions = {FORGED.name: FORGED}
        self._kept = {allowed: deque[tuple[int, Flow]](maxlen=KEPT) for allowed in (False, True)}
        self._run_id, self._count = secrets.token_hex(4), 0
        self._recent: set[tuple[object, ...]] = set()
        self._recent_until = 0.0
        log.setLevel(logging.INFO)  # IPAMD_POLICY_LOG decides, whatever the daemon's level is

    def note(self, change: Change, is_whole: bool) -> None:
        """Call this for each change that the kernel has taken."""
        gone = list(self._chains) if is_whole else [chain.name for chain in change.old_chains]
        released = [decision for name in gone for decision in self._chains.pop(name, ())]
        for chain in change.new_chains:
            if found := [rule.log for rule in chain.rules if rule.log]:
                self._chains[chain.name] = found
                self._decisions |= {decision.name: decision for decision in found}
        if released and len(self._decisions) > len(self._chains) + _OLD_DECISIONS:
            used = (decision for found in self._chains.values() for decision in found)
            self._decisions = {each.name: each for each in (FORGED, *used, *released)}

    async def run(self) -> None:
        loop, readable = asyncio.get_running_loop(), Wakeup()
        while True:
            loop.add_reader(self._packets.fileno(), readable.notify)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._packets.fileno())
            flows = [self._flow(*each) for each in self._packets.read() if self._is_new(*each)]
            await self._name_pods(flows, is_read=False)
            for flow in flows:
                self._count += 1
                self._kept[flow["verdict"] == "allowed"].append((self._count, flow))
                log.info("flow", extra={"fields": flow, "always_json": True})

    async def since(self, cursor: str) -> tuple[list[Flow], str]:
        """The flows after an earlier call's cursor, oldest first, and the next cursor."""
        run_id, _, count = cursor.partition(":")
        seen = int(count[:20]) if run_id == self._run_id and count.isdecimal() else 0
        cursor = f"{self._run_id}:{self._count}"
        numbered = sorted(each for each in itertools.chain(*self._kept.values()) if each[0] > seen)
        flows = [flow for _, flow in numbered]
        await self._name_pods(flows[::-1], is_read=True)
        return flows, cursor

    def _is_new(self, name: str, packet: Packet) -> bool:
        if now() > self._recent_until:
            self._recent, self._recent_until = set(), now() + _REPEAT_SECONDS
        key = name, packet.source, packet.destination, packet.protocol, packet.ports
        is_new = name in self._decisions and key not in self._recent
        self._recent.add(key)
        return is_new

    def _flow(self, name: str, packet: Packet) -> Flow:
        decision, ports = self._decisions[name], packet.ports or (None, None)
        sender = self._sender(packet) if decision == FORGED else self._pod_at(packet.source)
        return {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
            "verdict": "allowed" if decision.allowed else "denied",
            "audit": self._audit and not decision.allowed,
            "direction": decision.direction,
            "protocol": _PROTOCOL_NAMES.get(packet.protocol, str(packet.protocol)),
            "source": str(ip_address(packet.source)),
            "source_port": ports[0],
            "source_pod": sender,
            "destination": str(ip_address(packet.destination)),
            "port": ports[1],
            "destination_pod": self._pod_at(packet.destination),
            "tier": decision.tier,
            "policies": list(decision.policies[:_POLICIES_NAMED]),
            "rule": decision.rule or None,
        }

    def _pod_at(self, address: Packed) -> str | None:
        found = self._index.endpoints.get(address)
        return f"{found.pod.namespace}/{found.pod.name}" if found and found.pod.name else None

    def _sender(self, packet: Packet) -> str | None:
        """The pod behind the link that the packet came from."""
        try:
            veth = socket.if_indextoname(packet.in_link)
        except OSError:
            return None
        pod = self._index.pod_behind(veth)
        return str(pod) if pod else None

    async def _name_pods(self, flows: list[Flow], is_read: bool) -> None:
        unnamed = [
            (flow, end, ip_address(flow[end]))
            for flow in flows
            for end in _ENDS
            if not flow[f"{end}_pod"] and flow["tier"] != FORGED.tier
        ]
        addresses = dict.fromkeys(address for *_, address in unnamed if self._may_be_a_pod(address))
        found = await self._lookup.find(addresses, is_read)
        for flow, end, address in unnamed:
            # A pod that is younger than the flow got the address afterwards.
            if (pod := found.get(address)) and pod.created[:19] <= flow["time"][:19]:
                flow[f"{end}_pod"] = f"{pod.namespace}/{pod.name}"

    def _may_be_a_pod(self, address: Address) -> bool:
        if address.is_link_local or address.is_multicast:
            return False
        is_public = address.version == 4 and address.is_global
        return not is_public or any(address in cidr for cidr in self._vpc_cidrs)
