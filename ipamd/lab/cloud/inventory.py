"""The ENIs and instances that exist, their recent history, and the callbacks for changes.

It checks nothing: the actions decide what is allowed. One lock covers it all, and is held while
the listener runs, so no caller learns of an address before the network delivers to it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv4Network, IPv6Address
from random import Random

from ipamd.lab.cloud.account import Account
from ipamd.lab.cloud.addresses import AddressSpace
from ipamd.lab.cloud.faults import LONGEST_DELAY
from ipamd.lab.cloud.model import (
    ApiError,
    Document,
    Eni,
    GroupRules,
    Instance,
    Port,
    Snapshot,
    Subnet,
    no_such_eni,
)


class Inventory:
    def __init__(
        self,
        account: Account,
        node_subnet: Subnet,
        on_change: Callable[[Sequence[Port]], None],
        on_rules: Callable[[GroupRules], None],
        seed: int,
    ) -> None:
        self.account = account
        self.node_subnet = node_subnet
        self.random = Random(seed)
        self.lock = threading.RLock()
        self.closed = threading.Event()
        self.enis: dict[str, Eni] = {}
        self.instances: dict[str, Instance] = {}
        self.client_instances: dict[IPv4Address | IPv6Address, str] = {}
        self.client_tokens: dict[str, tuple[Document, Eni]] = {}
        self._on_change = on_change
        self._on_rules = on_rules
        self._ports: tuple[Port, ...] = ()
        self._spaces: dict[str, AddressSpace] = {}
        # When each ENI changed, and what it was before.
        self._past: deque[tuple[float, str, Eni | None]] = deque()
        self._vpc_history = [(0.0, account.vpc_blocks(node_subnet.vpc_id))]

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock, and at the end tells the listener if the ports differ."""
        with self.lock:
            yield
            ports = tuple(eni.port for eni in self.enis.values() if eni.port)
            if ports != self._ports and not self.closed.is_set():
                self._on_change(ports)
                self._ports = ports

    def later(self, seconds: float, change: Callable[[], None]) -> None:
        """Makes a change after a delay, or as part of the present one if there is no delay."""

        def wait_and_change() -> None:
            if not self.closed.wait(seconds):
                with self.changing():
                    change()

        if seconds:
            threading.Thread(target=wait_and_change, name="ec2-timer", daemon=True).start()
        else:
            change()

    def new_id(self, kind: str) -> str:
        return f"{kind}-0{self.random.getrandbits(64):016x}"

    def new_eni(self, subnet: Subnet, address: IPv4Address | None, groups: tuple[str, ...]) -> Eni:
        """An ENI that is not stored yet."""
        mac = (b"\x02" + self.random.randbytes(5)).hex(":")
        return Eni(self.new_id("eni"), subnet, mac, address, time.monotonic(), groups)

    def eni(self, eni_id: str) -> Eni:
        if eni_id not in self.enis:
            raise no_such_eni(eni_id)
        return self.enis[eni_id]

    def eni_by_attachment(self, attachment_id: str) -> Eni:
        for eni in self.enis.values():
            if eni.attachment and eni.attachment.id == attachment_id:
                return eni
        raise ApiError(
            "InvalidAttachmentID.NotFound", f"Interface attachment '{attachment_id}' does not exist"
        )

    def instance(self, instance_id: str) -> Instance:
        if instance_id in self.instances:
            return self.instances[instance_id]
        self.account.call("DescribeInstances", {"InstanceIds": [instance_id]})
        raise ApiError("IncorrectInstanceState", f"The instance '{instance_id}' is terminated.")

    def attached_to(self, instance_id: str) -> list[Eni]:
        return [eni for eni in self.enis.values() if eni.instance_id == instance_id]

    def instance_at(self, source: IPv4Address | IPv6Address) -> Instance | None:
        """The running instance that a client with this address is on."""
        if source in self.client_instances:
            return self.instances.get(self.client_instances[source])
        for port in self._ports:
            if source == port.primary_address:
                return self.instances.get(port.instance_id)
        for port in self._ports:
            if any(source in block for block in port.blocks | port.ipv6_blocks):
                return self.instances.get(port.instance_id)
        return None

    def space(self, subnet: Subnet) -> AddressSpace:
        if subnet.cidr is None:
            raise ApiError.invalid(f"The subnet {subnet.id} has no IPv4 CIDR block.")
        if subnet.id not in self._spaces:
            self._spaces[subnet.id] = AddressSpace(subnet.cidr, self.random)
        return self._spaces[subnet.id]

    def put(self, eni: Eni) -> None:
        self._record_change(eni.id)
        self.enis[eni.id] = eni
        for block in _held_by(eni):
            self.space(eni.subnet).take(block)

    def drop(self, eni_id: str) -> None:
        self._record_change(eni_id)
        del self.enis[eni_id]

    def _record_change(self, eni_id: str) -> None:
        now = time.monotonic()
        while self._past and self._past[0][0] < now - LONGEST_DELAY:
            self._past.popleft()
        before = self.enis.get(eni_id)
        self._past.append((now, eni_id, before))
        if before:
            for block in _held_by(before):
                self.space(before.subnet).release(block)

    def note_rules(self, rules: GroupRules) -> None:
        if not self.closed.is_set():
            self._on_rules(rules)

    def note_vpc_blocks(self) -> None:
        blocks = self.account.vpc_blocks(self.node_subnet.vpc_id)
        self._vpc_history.append((time.monotonic(), blocks))

    def as_of(self, moment: float) -> Snapshot:
        enis = dict(self.enis)
        for changed, eni_id, before in reversed(self._past):
            if changed <= moment:
                break
            if before:
                enis[eni_id] = before
            else:
                del enis[eni_id]
        older = [blocks for since, blocks in self._vpc_history if since <= moment]
        return Snapshot(enis, older[-1] if older else self._vpc_history[0][1])


def _held_by(eni: Eni) -> tuple[IPv4Network, ...]:
    if eni.primary_address is None:
        return ()
    return (IPv4Network((int(eni.primary_address), 32)), *eni.blocks)
