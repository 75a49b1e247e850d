"""A read-only view of a node: its daemon, database, kernel, EC2 and instance metadata.

Each source is read once, when it is first needed. The daemon does not have to be running.
"""

import contextlib
import logging
import os
import sqlite3
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from ipaddress import IPv6Network
from pathlib import Path
from typing import NamedTuple, TypeVar

from ipamd import config, install
from ipamd.agent.sandboxes.recovery import recover
from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.config import STATE_FOLDER, Settings
from ipamd.datapath import conntrack
from ipamd.datapath.namespace import MOUNTED, PodNamespace
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.nat import listing, nft_table
from ipamd.datapath.nat.backend import Backend
from ipamd.datapath.nat.rules import Change, Rules
from ipamd.datapath.netlink import kernel, queries
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import veth
from ipamd.datapath.routing import reader
from ipamd.datapath.routing.declared import Node, WiredPod
from ipamd.diagnose import daemon
from ipamd.errors import BadNamespace, Problem
from ipamd.model import (
    Address,
    Allocation,
    Attachment,
    Branch,
    Eni,
    Instance,
    Ownership,
    Place,
    Subnet,
)
from ipamd.pool.targets import Targets
from ipamd.store import checkpoint, database
from ipamd.store.database import Stored

_T = TypeVar("_T")


class Unknown(Problem):
    """Something cannot be found out on this node now. A check that raises this is skipped."""


class Damaged(NamedTuple):
    path: Path
    reason: str


class Cloud:
    """The node's ENIs according to EC2 and to metadata. The properties return their failure."""

    def __init__(
        self, settings: Settings, instance: Instance, client: Client | None, all_cards: bool
    ) -> None:
        self.client = client or Client(instance.region, settings.ec2_endpoint, not instance.address)
        subnet_of = Metadata(settings.metadata_endpoint).subnet
        self.ec2 = Ec2(self.client, instance, settings.cluster_name, settings.eni_tags, subnet_of)
        self.ec2.all_cards = all_cards
        self._settings = settings

    @cached_property
    def ec2_enis(self) -> list[Eni] | Problem:
        if self._settings.metadata_only:
            return Unknown("ENABLE_IMDS_ONLY_MODE rules out calls to EC2", "unset it")
        return _or_problem(lambda: self.ec2.describe_enis(with_detached=True))

    def require_ec2_enis(self) -> list[Eni]:
        """For a check that needs EC2. It is skipped, because the `ec2` check reports the error."""
        if isinstance(self.ec2_enis, Unknown):
            raise self.ec2_enis
        if isinstance(self.ec2_enis, Problem):
            raise Unknown("EC2 gives no answer", self.ec2_enis.remedy)
        return self.ec2_enis

    @cached_property
    def metadata_enis(self) -> list[Eni] | Problem:
        return _or_problem(
            partial(Metadata(self._settings.metadata_endpoint).enis, self.ec2.all_cards)
        )


class NodeSnapshot:
    def __init__(self, settings: Settings, netlink: Netlink, client: Client | None = None) -> None:
        self.settings = settings
        self.netlink = netlink
        self.rulesets = cache(self._rulesets)
        self._client = client

    @classmethod
    def of_this_node(cls) -> "NodeSnapshot":
        if os.geteuid():
            raise Problem("this reads the node's network and the daemon's files", "run it as root")
        settings = config.load(daemon.environment())
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
        # boto3 gets the instance's credentials from there.
        os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = settings.metadata_endpoint
        logging.disable()  # the daemon's modules would log what the findings already say
        folders = {name: _local(getattr(settings, name)) for name in ("bin_folder", "conf_folder")}
        return cls(settings.model_copy(update=folders), Netlink())

    def refreshed(self, *, same_cloud: bool = False) -> "NodeSnapshot":
        fresh = NodeSnapshot(self.settings, self.netlink, self._client)
        if same_cloud and "cloud" in vars(self):
            fresh.cloud = self.cloud
        return fresh

    @cached_property
    def daemon_reply(self) -> daemon.Report | Problem:
        return _or_problem(daemon.report)

    @property
    def report(self) -> daemon.Report | None:
        return None if isinstance(self.daemon_reply, Problem) else self.daemon_reply

    @cached_property
    def database(self) -> Stored | Damaged:
        path = STATE_FOLDER / database.FILE_NAME
        if not path.exists():
            return Stored()
        # Even a read-only connection would make or rewrite the files beside the database.
        log, index = (Path(f"{path}-{ending}").exists() for ending in ("wal", "shm"))
        how = f"readonly_shm={index:d}" if log else "immutable=1"
        try:
            connection = sqlite3.connect(f"file:{path}?mode=ro&{how}", uri=True)
            with contextlib.closing(connection):
                connection.execute("BEGIN")
                return database.read(connection)
        except (sqlite3.Error, ValueError) as error:
            return Damaged(path, str(error).partition("\n")[0])

    @property
    def stored(self) -> Stored:
        return Stored() if isinstance(self.database, Damaged) else self.database

    @cached_property
    def checkpoint(self) -> list[Allocation] | Damaged:
        path = STATE_FOLDER / checkpoint.FILE_NAME
        try:
            return checkpoint.peek(STATE_FOLDER)
        except OSError as error:
            return Damaged(path, str(error.strerror))
        except ValueError as error:
            return Damaged(path, str(error))

    @cached_property
    def kernel(self) -> kernel.Snapshot:
        return reader.read_all()

    @cached_property
    def instance_or_problem(self) -> Instance | Problem:
        if self.stored.node:
            return self.stored.node.instance
        if not STATE_FOLDER.is_dir():
            return Unknown(
                f"there is no {STATE_FOLDER}, so ipamd has not run here since the machine started",
                "run this on a node or in its aws-node pod, and read the daemon's log",
            )
        return _or_problem(Metadata(self.settings.metadata_endpoint).instance)

    @property
    def instance(self) -> Instance:
        if isinstance(self.instance_or_problem, Problem):
            raise Unknown(self.instance_or_problem.cause, self.instance_or_problem.remedy)
        return self.instance_or_problem

    @cached_property
    def cloud(self) -> Cloud:
        all_cards = self.settings.multi_nic or any(
            p.allocation.sandbox.position for p in self.sandboxes
        )
        cloud = Cloud(self.settings, self.instance, self._client, all_cards)
        self._client = cloud.client
        return cloud

    @cached_property
    def attached_enis(self) -> list[Eni]:
        """From the database while the daemon runs. Otherwise EC2 is more likely to be current."""
        record = self.stored.node
        found = [] if record and self.report else self.cloud.ec2_enis
        if record and (isinstance(found, Problem) or not found):
            found = list(record.confirmed.enis)
        if isinstance(found, Problem):
            found = self.cloud.metadata_enis
        if isinstance(found, Problem):
            raise Unknown(f"the node's ENIs are unknown, since {found.cause}", found.remedy)
        return [self._as_adopted(eni) for eni in found if eni.attachment]

    @cached_property
    def sandboxes(self) -> list[WiredPod]:
        """The pods that the kernel shows, without their ENIs."""
        entries = [] if isinstance(self.checkpoint, Damaged) else self.checkpoint
        prefix = self.settings.veth_prefix
        pods = recover(self.kernel, self.stored.allocations, entries, prefix).pods
        return sorted(pods, key=lambda pod: str(pod.allocation))

    @cached_property
    def pod_addresses(self) -> dict[Address, Allocation]:
        """The pod that has each address."""
        return {a: pod.allocation for pod in self.sandboxes for a in pod.allocation.addresses}

    def eni_of(self, address: Address) -> Eni | None:
        """The attached ENI that has the address, which may be the node's own IPv6 address."""
        if address == self.instance.address6:
            return next((eni for eni in self.attached_enis if eni.is_primary), None)
        return eni_with([*self.attached_enis, *self.branch_enis], address)

    @cached_property
    def branch_enis(self) -> list[Eni]:
        """The pods' branch ENIs, as far as the node knows them."""
        allocations = (pod.allocation for pod in self.sandboxes)
        return [_as_eni(each, each.branch) for each in allocations if each.branch]

    @cached_property
    def declared(self) -> Node:
        """The node as the daemon would declare it, to compare with the kernel."""
        enis = [eni for eni in self.attached_enis if eni.is_managed]
        pods = [self.wired_pod(pod.allocation, pod.ifindex, enis) for pod in self.sandboxes]
        others = [eni for eni in self.attached_enis if eni not in enis]
        node = Node(self.settings, self.instance, enis, pods, others)
        if self.settings.node_port_support:
            return node
        if self.report and "nat" in self.report:
            return replace(node, draining=self.report["nat"]["draining"])
        return replace(node, draining=conntrack.any_needs_marks(node, self.kernel))

    def wired_pod(self, allocation: Allocation, ifindex: int, enis: list[Eni]) -> WiredPod:
        pod = WiredPod.of(allocation, ifindex, partial(eni_with, enis))
        if allocation.branch and (
            trunk := next((e for e in self.attached_enis if e.is_trunk), None)
        ):
            pod = pod._replace(trunk=self.kernel.link_with_mac(trunk.mac))
        return pod.with_uplinks(self.settings, self.instance, self.kernel.link_with_mac)

    def namespace_of(self, pod: WiredPod) -> PodNamespace | None:
        """An adopted pod has no recorded namespace, so search for the other end of its veth."""
        known = pod.allocation.netns
        for path in [known] if known else map(str, MOUNTED.glob("*")):
            with contextlib.suppress(BadNamespace):
                namespace = PodNamespace(path)
                if veth.ends(self.kernel, queries.snapshot(namespace.netlink, ()), pod):
                    return namespace
                namespace.close()
        return None

    @cached_property
    def nat_backend(self) -> Backend:
        """The back end in the daemon's settings. If that is `auto`, the one found in the kernel."""
        backend = Backend(self.settings.nat_backend)
        if backend.name == "auto":
            has_table = any(table.exists(backend.netlink) for table in nft_table.TABLES.values())
            backend.name = "nftables" if has_table else "iptables"
        return backend

    @cached_property
    def nat_rules(self) -> dict[int, Rules]:
        if self.kernel.link_with_mac(self.instance.mac) is None:
            raise Unknown("no link has the primary ENI's MAC", "run this in the host's network")
        return nat.declare(self.declared, self.kernel)

    @cached_property
    def nat_changes(self) -> list[Change]:
        backend, wanted = self.nat_backend, self.nat_rules
        return [*backend.compare(wanted), *backend.compare_elsewhere(wanted)]

    def _rulesets(self, family: int) -> list[listing.Ruleset]:
        """The nftables and iptables rules, in the order in which they mark a packet."""
        rulesets = listing.read(family)
        if self.nat_backend.name == "nftables":
            wanted = self.nat_rules.get(family, {})
            found = nft_table.in_kernel(self.nat_backend.netlink, family, wanted)
            rulesets.insert(0, listing.of_table(nft_table.place(family), family, found))
        return rulesets

    def _as_adopted(self, eni: Eni) -> Eni:
        """Marks an untagged ENI as adopted in the cases where the daemon adopts it."""
        record = self.stored.node
        known = {eni.id: eni.ownership for eni in record.confirmed.enis} if record else {}
        if eni.ownership is Ownership.UNTAGGED and (
            known.get(eni.id) is Ownership.ADOPTED
            or eni.is_primary
            or Targets.of(self.settings).takes_untagged(known.get(eni.id))
            or not self.settings.changes_ec2
            or any(eni_with([eni], address) for address in self.pod_addresses)
        ):
            return replace(eni, ownership=Ownership.ADOPTED)
        return eni


def eni_with(enis: list[Eni], address: Address) -> Eni | None:
    """The attached ENI to which the VPC delivers an address."""
    for eni in enis:
        if eni.attachment and (address == eni.address or eni.holds(address)):
            return eni
    return None


def _as_eni(allocation: Allocation, branch: Branch) -> Eni:
    addresses = allocation.vpc_addresses
    return Eni(
        id=branch.eni_id or f"the branch ENI on VLAN {branch.vlan}",
        mac=branch.mac,
        subnet=Subnet("", None),
        address=next((each for each in addresses if each.version == 4), None),
        blocks=frozenset(),
        ownership=Ownership.UNMANAGED,
        attachment=Attachment("", Place(0, -1)),
        prefixes6=frozenset(IPv6Network(each) for each in addresses if each.version == 6),
        kind="branch",
    )


def _or_problem(read: Callable[[], _T]) -> _T | Problem:
    try:
        return read()
    except Problem as problem:
        return problem


def _local(folder: str) -> str:
    """The settings have a folder's path in the daemon's container. On the host it has no /host."""
    return folder if Path(folder).parent.is_dir() else str(install.on_host(Path(folder)))
