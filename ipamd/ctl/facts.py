"""One look at a node, with or without its daemon. Looking changes nothing.

Each source is read when it is first needed, and once.
"""

import contextlib
import logging
import os
import sqlite3
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ipamd import config, install
from ipamd.agent.sandboxes.recovery import recover
from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.config import STATE_FOLDER, Settings
from ipamd.ctl import daemon
from ipamd.datapath import conntrack
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.nat import evaluation, nft_table
from ipamd.datapath.nat.backend import Backend
from ipamd.datapath.nat.rules import Change, Rules
from ipamd.datapath.netlink import kernel
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.routing.declared import Node, WiredPod
from ipamd.errors import Problem
from ipamd.model import Address, Allocation, Eni, Instance, Ownership
from ipamd.store import checkpoint, database
from ipamd.store.database import Stored


class Unknown(Problem):
    """What was asked for cannot be found out on this node, or not now."""


class Damaged(NamedTuple):
    path: Path
    reason: str


class Cloud:
    """What metadata and EC2 say. A source that fails gives its problem in place of an answer."""

    def __init__(self, settings: Settings, instance: Instance, client: Client | None) -> None:
        self.client = client or Client(instance.region, settings.ec2_endpoint)
        self.ec2 = Ec2(self.client, instance, settings.cluster_name, settings.eni_tags)
        self._settings = settings

    @cached_property
    def described(self) -> list[Eni] | Problem:
        if self._settings.metadata_only:
            return Unknown("ENABLE_IMDS_ONLY_MODE rules out calls to EC2", "unset it")
        try:
            return self.ec2.look(thorough=True)
        except Problem as problem:
            return problem

    @cached_property
    def listed(self) -> list[Eni] | Problem:
        try:
            return Metadata(self._settings.metadata_endpoint).enis()
        except Problem as problem:
            return problem


class Facts:
    def __init__(self, settings: Settings, netlink: Netlink, client: Client | None = None) -> None:
        self.settings = settings
        self.netlink = netlink
        self.rulesets = cache(self._rulesets)
        self._client = client

    @classmethod
    def of_this_node(cls) -> "Facts":
        if os.geteuid():
            raise Problem("this reads the node's network and the daemon's files", "run it as root")
        settings = config.load(daemon.environment())
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
        # boto3 gets the instance's credentials from there.
        os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = settings.metadata_endpoint
        logging.disable()  # the daemon's parts log what we put in our own words
        folders = {name: _seen(getattr(settings, name)) for name in ("bin_folder", "conf_folder")}
        return cls(settings.model_copy(update=folders), Netlink())

    def again(self, *, same_cloud: bool = False) -> "Facts":
        fresh = Facts(self.settings, self.netlink, self._client)
        if same_cloud and "cloud" in vars(self):
            fresh.cloud = self.cloud
        return fresh

    @cached_property
    def answer(self) -> daemon.Report | Problem:
        try:
            return daemon.report()
        except Problem as problem:
            return problem

    @property
    def report(self) -> daemon.Report | None:
        return None if isinstance(self.answer, Problem) else self.answer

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
        return kernel.snapshot(self.netlink)

    @cached_property
    def identity(self) -> Instance | Problem:
        if self.stored.node:
            return self.stored.node.instance
        if not STATE_FOLDER.is_dir():
            return Unknown(
                f"there is no {STATE_FOLDER}, so ipamd has not run here since the machine started",
                "run this on a node or in its aws-node pod, and read the daemon's log",
            )
        try:
            return Metadata(self.settings.metadata_endpoint).instance()
        except Problem as problem:
            return problem

    @property
    def instance(self) -> Instance:
        if isinstance(self.identity, Problem):
            raise Unknown(self.identity.cause, self.identity.remedy)
        return self.identity

    @cached_property
    def cloud(self) -> Cloud:
        cloud = Cloud(self.settings, self.instance, self._client)
        self._client = cloud.client
        return cloud

    @cached_property
    def attached(self) -> list[Eni]:
        """A running daemon knows best. Without one, its record may have gone out of date."""
        record = self.stored.node
        found = [] if record and self.report else self.cloud.described
        if record and (isinstance(found, Problem) or not found):
            found = list(record.confirmed.enis)
        if isinstance(found, Problem):
            found = self.cloud.listed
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
    def users(self) -> dict[Address, Allocation]:
        """The pod that has each address."""
        return {a: pod.allocation for pod in self.sandboxes for a in pod.allocation.addresses}

    def owner(self, address: Address) -> Eni | None:
        """Like `holder`, and knows the node's own IPv6 address too."""
        own = address == self.instance.address6
        return holder(self.attached, self.instance.address if own else address)

    @cached_property
    def node(self) -> Node:
        enis = [
            eni for eni in self.attached if eni.ownership in (Ownership.CREATED, Ownership.ADOPTED)
        ]
        pods = [self.placed(pod.allocation, pod.ifindex, enis) for pod in self.sandboxes]
        others = [eni for eni in self.attached if eni not in enis]
        node = Node(self.settings, self.instance, enis, pods, others)
        if self.settings.node_port_support:
            return node
        if self.report and "nat" in self.report:
            return replace(node, draining=self.report["nat"]["draining"])
        return replace(node, draining=conntrack.any_needs_marks(node, self.kernel))

    def placed(self, allocation: Allocation, ifindex: int, enis: list[Eni]) -> WiredPod:
        pod = WiredPod.of(allocation, ifindex, partial(holder, enis))
        return pod.with_uplinks(self.settings, self.instance, self.kernel.link_with_mac)

    @cached_property
    def nat_backend(self) -> Backend:
        """The daemon records its choice. Without that, the kernel shows it."""
        backend = Backend(self.settings.nat_backend)
        if backend.name == "auto":
            has_table = any(table.exists(backend.netlink) for table in nft_table.TABLES.values())
            backend.name = "nftables" if has_table else "iptables"
        return backend

    @cached_property
    def nat_rules(self) -> dict[int, Rules]:
        if self.kernel.link_with_mac(self.instance.mac) is None:
            raise Unknown("no link has the primary ENI's MAC", "run this in the host's network")
        return nat.declare(self.node, self.kernel)

    @cached_property
    def nat_changes(self) -> list[Change]:
        backend, wanted = self.nat_backend, self.nat_rules
        return [*backend.compare(wanted), *backend.compare_elsewhere(wanted)]

    def _rulesets(self, family: int) -> list[evaluation.Ruleset]:
        """In the order in which they mark a packet."""
        rulesets = evaluation.read(family)
        if self.nat_backend.name == "nftables":
            wanted = self.nat_rules.get(family, {})
            found = nft_table.in_kernel(self.nat_backend.netlink, family, wanted)
            rulesets.insert(0, evaluation.of_table(nft_table.place(family), family, found))
        return rulesets

    def _as_adopted(self, eni: Eni) -> Eni:
        """The daemon takes on some ENIs that no tag marks as ours."""
        record = self.stored.node
        known = {eni.id: eni.ownership for eni in record.confirmed.enis} if record else {}
        if eni.ownership is Ownership.UNTAGGED and (
            known.get(eni.id) is Ownership.ADOPTED
            or eni.is_primary
            or not self.settings.changes_ec2
            or any(holder([eni], address) for address in self.users)
        ):
            return replace(eni, ownership=Ownership.ADOPTED)
        return eni


def holder(enis: list[Eni], address: Address) -> Eni | None:
    """The attached ENI to which the VPC delivers an address."""
    for eni in enis:
        blocks = eni.blocks if address.version == 4 else eni.prefixes6
        if eni.attachment and (address == eni.address or any(address in b for b in blocks)):
            return eni
    return None


def _seen(folder: str) -> str:
    """The settings name a folder as the daemon's container sees it, and we may be on the host."""
    return folder if Path(folder).parent.is_dir() else str(install.on_host(Path(folder)))
