"""Checks the invariants of the chaos run. It asks the kernel and the lab's EC2, never a daemon."""

import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address
from typing import Any

from cni import grpc
from ipamd.lab.client import Lab, Node
from ipamd.lab.mounts import DAEMON_SOCKET
from ipamd.lab.spec import Address
from ipamd.model import INSTANCE_TAG
from scripts.benchmarks import nodes
from scripts.benchmarks.chaos_setup import Expected, Pool

# How long a daemon has to learn that an address was taken away, and to get it back.
_GRACE_SECONDS = 90


class Audit:
    def __init__(self, lab: Lab, expected: Mapping[Node, Expected]) -> None:
        self.held_twice = self.unconfirmed = self.misplaced = self.in_named_pools = 0
        self.problems: list[str] = []
        self.protected: set[Address] = set()
        self.lock = threading.RLock()
        self._lab = lab
        self._expected = expected
        self._pods: dict[tuple[Node, str], list[Address]] = {}
        # The blocks that a fault took from a node, and when. Cleared once the node has them again.
        self._taken: dict[Node, dict[nodes.Block, float]] = {node: {} for node in expected}

    def note_taken(self, node: Node, blocks: Sequence[nodes.Block]) -> None:
        with self.lock:
            self._taken[node].update(dict.fromkeys(blocks, time.monotonic()))

    def annotations(self, node: Node) -> dict[str, str]:
        return self._expected[node].annotations

    def any_namespace(self, node: Node) -> str:
        return next(iter(self._expected[node].pools))

    def added(self, node: Node, name: str, namespace: str, promised: Sequence[Address]) -> None:
        pool = self._expected[node].pools[namespace]
        links = self._ip(node, "-n", name, "address")
        given = (each for link in links for each in link["addr_info"])
        found = [ip_address(each["local"]) for each in given if each["scope"] == "global"]
        families = sorted(self._expected[node].families * self._expected[node].cards)
        with self.lock:
            if set(found) != set(promised):
                self.unconfirmed += 1
                self.problems.append(f"{node.name}/{name} has {found}, and was told {promised}")
            if sorted(address.version for address in found) != families:
                self.misplaced += 1
                self.problems.append(f"{node.name}/{name} has the wrong families: {found}")
            enis = self._attached(node)
            for address in found:
                self._check_unique(node, name, address)
                self._check_source(node, name, address, pool, nodes.holder(enis, address))
            self._pods[node, name] = found
            self.in_named_pools += pool.named

    def deleting(self, node: Node, name: str) -> None:
        """An address must have stayed assigned for as long as its pod lived."""
        with self.lock:
            enis = self._attached(node)
            for address in self._pods.pop((node, name)):
                if not (
                    nodes.holder(enis, address)
                    or self._just_taken(node, address)
                    or self._owned_by_another(node, address)
                ):
                    self.unconfirmed += 1
                    self.problems.append(f"{address} was released under {node.name}/{name}")

    def unassigned(self) -> list[str]:
        """Pods whose address is not assigned to their node, although nobody else has taken it."""
        return [
            f"{node.name}/{name} still lacks {address}"
            for node, name, address, eni in self._pod_addresses()
            if not eni and not self._owned_by_another(node, address)
        ]

    def unreachable(self) -> list[str]:
        """Pods that the peer cannot reach, at an address that their node holds."""
        return [
            f"{node.name}/{name} is not reachable at {address}"
            for node, name, address, eni in self._pod_addresses()
            if eni and not self._lab.connect("peer", f"{node.name}/{name}", address)
        ]

    def leaks(self) -> dict[str, int]:
        """Counts the resources that should be gone once no pod is left."""
        tagged = nodes.enis(self._lab, "tag-key", INSTANCE_TAG)
        orphaned = sum(not eni.get("Attachment", {}).get("DeleteOnTermination") for eni in tagged)
        kinds = "ENIs of named pools", "addresses", "IPv6 prefixes", "links", "routes and rules"
        found = {"ENIs": orphaned} | dict.fromkeys(kinds, 0)
        for node, expected in self._expected.items():
            enis = nodes.attached(self._lab, node)
            prefixes = sum(len(nodes.prefixes6(eni)) for eni in enis)
            found["ENIs"] += max(len(enis) - expected.idle_enis, 0)
            # By subnet alone, so that one with the wrong groups counts too.
            named = {s for pool in expected.pools.values() if pool.named for s in pool.subnets}
            found["ENIs of named pools"] += sum(eni["SubnetId"] in named for eni in enis)
            found["addresses"] += max(len(nodes.held(self._lab, node)) - expected.idle_addresses, 0)
            found["IPv6 prefixes"] += max(prefixes - (6 in expected.families), 0)
            found["links"] += len(self._ip(node, "link")) - 1 - len(enis)
            found["routes and rules"] += sum(
                self._stray_routing(node, family, enis) for family in ("-4", "-6")
            )
        return found

    def _stray_routing(self, node: Node, family: str, enis: Sequence[dict[str, Any]]) -> int:
        routes = [r for r in self._ip(node, family, "route") if r.get("dev", "").startswith("eni")]
        # A secondary ENI that stays has two rules: for its own address, and for its replies.
        places = {
            eni["PrivateIpAddress"]: (a["NetworkCardIndex"], a["DeviceIndex"])
            for eni in enis
            if (a := eni["Attachment"])
        }
        own = {address for address, place in places.items() if any(place)}
        tables = {str(10000 + 100 * card + n if card else n + 1) for card, n in places.values()}
        rules = [
            rule
            for rule in self._ip(node, family, "rule")
            if rule["priority"] in (512, 1536)
            or (rule["priority"] == 32765 and rule["src"] not in own)
            or (rule["priority"] == 1021 and rule["table"] not in tables)
        ]
        return len(routes) + len(rules)

    def _pod_addresses(self) -> Iterator[tuple[Node, str, Address, dict[str, Any] | None]]:
        """Each address of each pod, with the ENI of its node that holds it."""
        enis = {node: self._attached(node) for node in self._expected}
        for (node, name), addresses in self._pods.items():
            for address in addresses:
                yield node, name, address, nodes.holder(enis[node], address)

    def _attached(self, node: Node) -> list[dict[str, Any]]:
        """The node's ENIs. Blocks that they hold again are removed from `_taken`."""
        with self.lock:
            enis = nodes.attached(self._lab, node)
            for eni in enis:
                # A detaching ENI still lists the addresses that the node has lost.
                if eni["Attachment"]["Status"] == "attached":
                    for block in nodes.pod_blocks(eni):
                        self._taken[node].pop(block, None)
            return enis

    def _was_taken(self, node: Node, address: Address) -> bool:
        return any(address in block for block in self._taken[node])

    def _just_taken(self, node: Node, address: Address) -> bool:
        since = time.monotonic() - _GRACE_SECONDS
        return any(address in block and when > since for block, when in self._taken[node].items())

    def _owned_by_another(self, node: Node, address: Address) -> bool:
        """Taken off the node, and now somebody else's."""
        if not self._was_taken(node, address):
            return False
        all_enis = nodes.enis(self._lab, "vpc-id", "*")
        primaries = {ip_address(eni["PrivateIpAddress"]) for eni in all_enis}
        return address in primaries or nodes.holder(all_enis, address) is not None

    def _check_unique(self, node: Node, name: str, address: Address) -> None:
        holders = [owner for (owner, _), held in self._pods.items() if address in held]
        # A pod keeps its address even after a fault took that from its node, however long ago.
        if node in holders or any(
            not self._just_taken(node, address) and not self._was_taken(holder, address)
            for holder in holders
        ):
            self.held_twice += 1
            self.problems.append(f"{address} of {node.name}/{name} is held twice")

    def _check_source(
        self, node: Node, name: str, address: Address, pool: Pool, eni: dict[str, Any] | None
    ) -> None:
        if eni is None:
            if not self._just_taken(node, address):
                self.unconfirmed += 1
                self.problems.append(f"EC2 has not assigned {address} of {node.name}/{name}")
        elif not pool.has(eni):
            self.misplaced += 1
            self.problems.append(f"{address} of {node.name}/{name} is of another pool")

    def absent_daemons(self) -> list[str]:
        return [
            f"the daemon of {node.name} has not come back"
            for node in self._expected
            if not grpc.is_serving(str(self._lab.path(node.name, DAEMON_SOCKET)))
        ]

    def _ip(self, node: Node, *words: str) -> Any:
        return json.loads(self._lab.run(node.name, ["ip", "-json", *words]).stdout)
