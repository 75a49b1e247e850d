"""Removes routed-eni's files, links, routes and rules from a node. It changes nothing in EC2."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cni import grpc, spool
from ipamd import install
from ipamd.config import STATE_FOLDER
from ipamd.datapath import removal
from ipamd.datapath.family import BOTH
from ipamd.datapath.nat import backend, iptables, nft_table
from ipamd.datapath.nat.rules import Change
from ipamd.datapath.netlink import requests
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Route, Rule
from ipamd.datapath.pods import ipvlan, naming
from ipamd.datapath.policy import eks_agent, presence
from ipamd.datapath.routing import declared
from ipamd.diagnose import daemon
from ipamd.diagnose.doctor import plugin
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.errors import Problem, printable, some
from ipamd.install import conflist, layout
from ipamd.model import V4_EGRESS
from ipamd.store import checkpoint, database

# The time that aws-eks-nodeagent gets to attach its filters, before our policy rules go.
_AGENT_SECONDS = 60.0


class _Step(NamedTuple):
    what: str
    remove: Callable[[], object]


def remove_from_node(node: NodeSnapshot, force: bool, dry_run: bool) -> dict[str, Any]:
    with daemon.try_lock() as locked:
        if not locked:
            raise Problem(
                "ipamd is running, and would put everything back",
                "stop it first: delete the aws-node DaemonSet, or stop its systemd unit",
            )
        programs, folder = Path(node.settings.bin_folder), Path(node.settings.conf_folder)
        our_plugin = programs / install.PLUGIN
        replaced = plugin.is_replaced(programs)
        state = [*STATE_FOLDER.glob(f"{database.FILE_NAME}*"), daemon.SETTINGS]
        has_run = any(path.exists() for path in state)
        active = has_run and not replaced
        if active and not force:
            _require_no_pods(node)
        steps: list[_Step] = []
        other_networks = conflist.configurations(folder)
        if not replaced and (has_run or our_plugin.exists()):
            # Remove these first, so that the container runtime stops calling the plugin.
            steps += _files(folder / install.CONFLIST, our_plugin)
            other_networks = [path for path in other_networks if path.name != install.CONFLIST]
        steps += _files(*install.side_files(programs, folder))
        companions = [p for p in sorted(programs.glob("*")) if p.is_file() and install.is_ours(p)]
        shared = [*companions, programs / layout.FOLDER]
        # The runtime calls loopback for every pod, whichever plugins a configuration names.
        kept = shared if companions and other_networks else []
        if not kept:
            steps += _files(*shared)
        if active:
            steps += _kernel(node)
            checkpoints = (
                checkpoint.path_of(STATE_FOLDER, c) for c in checkpoint.cards_in(STATE_FOLDER)
            )
            copies = [each for path in checkpoints for each in STATE_FOLDER.glob(f"{path.name}*")]
            state[:0] = [*copies, Path(grpc.SOCKET_PATH)]
        elif replaced:
            steps += _beside_upstream(node)
            steps += _second_family(node) if has_run else ()
        if presence.has_policy_table():  # no other plugin would ever remove it
            what = f"the nftables table {presence.POLICY_TABLE}"
            steps.append(_Step(what, presence.remove_policy_table))
        # Remove the state last: if this run fails midway, the next run needs it.
        # A node that ran an earlier release may have the folder `botocore`.
        steps += _files(Path(spool.FOLDER), STATE_FOLDER / "botocore", *state)
        enis = [eni.id for eni in node.declared.enis if not eni.is_primary] if active else []
        unfiltered = []
        if replaced and node.settings.policy_dialect == "eks":
            veths = eks_agent.wait_for_filters(0 if dry_run or force else _AGENT_SECONDS)
            pods = {pod.allocation.veth: str(pod.allocation) for pod in node.sandboxes}
            unfiltered = [pods.get(veth, veth) for veth in veths]
        if not dry_run:
            for step in steps:
                step.remove()
            if active:
                ipvlan.delete_pending(node.netlink)  # it also deletes pending veths
                with contextlib.suppress(OSError):  # it is a mount point, or holds others' files
                    STATE_FOLDER.rmdir()
    return {
        "dry_run": dry_run,
        "removed": [step.what for step in steps],
        "kept": list(map(str, kept)),
        "kept_for": list(map(str, other_networks)) if kept else [],
        "enis_left_attached": enis,
        "taken_over": replaced,
        "unfiltered": unfiltered,
    }


def _require_no_pods(node: NodeSnapshot) -> None:
    if names := [printable(pod.allocation) for pod in node.sandboxes]:
        raise Problem(
            f"pods still use this node's network: {some(names)}",
            "drain the node and delete them, or cut them off with --force",
        )


def _kernel(node: NodeSnapshot) -> Iterator[_Step]:
    for allocation in (pod.allocation for pod in node.sandboxes):
        if allocation.datapath == "ipvlan":
            detach = partial(ipvlan.detach, node.netlink, allocation)
            yield _Step(f"the ipvlan link of {allocation}", detach)
    for each in removal.of_node(node.declared, node.kernel):
        yield _removal(node, each)
    nat, nothing = node.nat_backend, backend.nothing(BOTH)
    yield from map(_step, (*nat.compare(nothing), *nat.compare_elsewhere(nothing)))


def _beside_upstream(node: NodeSnapshot) -> Iterator[_Step]:
    """Our rules that amazon-vpc-cni-k8s neither uses nor removes after it takes a node over."""
    in_nftables = nft_table.compare(node.nat_backend.netlink, backend.nothing(BOTH))
    in_iptables = [change for f in BOTH for change in iptables.removal_beside_upstream(f)]
    if in_nftables or in_iptables:
        for each in removal.beside_upstream(node.kernel):
            yield _removal(node, each)
        yield from map(_step, in_nftables + in_iptables)
    for link in node.kernel.links.values():
        if naming.from_alias(link.alias, link.name):
            request = requests.set_link(None, index=link.ifindex, alias="")
            yield _removal(node, removal.Removal(f"our alias of {link.name}", request))


def _second_family(node: NodeSnapshot) -> Iterator[_Step]:
    """Our rules for dual-stack pods or for egress addresses, once no pod has such an address."""
    settings = node.settings
    family = 6 if settings.ipv4 and settings.ipv6 else settings.egress_family
    if family is None or any(address.version == family for address in node.pod_addresses):
        return
    # amazon-vpc-cni-k8s has such rules only for IPv4. If it serves IPv6, its configuration names
    # the range of IPv4 egress addresses.
    path = Path(settings.conf_folder, install.CONFLIST)
    if family == 4 and not (path.is_file() and str(V4_EGRESS).encode() in path.read_bytes()):
        return
    # Each ENI's table is named by its rule. `_beside_upstream` has the other rules for marks.
    priorities = (declared.MARKED, declared.FROM_ENI)
    rules = [
        rule
        for rule in node.kernel.rules_in_order()
        if rule.source.version == family and rule.priority in priorities and rule.plain
    ]
    tables = {rule.table for rule in rules} - {MAIN_TABLE}
    routes = [
        r for r in node.kernel.routes if r.table in tables and r.destination.version == family
    ]
    items: list[Rule | Route] = [*rules, *routes]
    for item in items:
        yield _removal(node, removal.Removal(str(item), item.delete()))

    def remove_nat() -> None:  # compared late, since earlier steps change the same chains
        for change in iptables.compare(backend.nothing([family])):
            change.apply()

    if iptables.compare(backend.nothing([family])):
        yield _Step(f"our IPv{family} rules in iptables", remove_nat)


def _removal(node: NodeSnapshot, one: removal.Removal) -> _Step:
    return _Step(one.what, partial(removal.carry_out, node.netlink, [one]))


def _step(change: Change) -> _Step:
    return _Step(f"our rules in {change}", change.apply)


def _files(*paths: Path) -> Iterator[_Step]:
    return (_Step(str(path), partial(_delete, path)) for path in paths if path.exists())


def _delete(path: Path) -> None:
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise Problem(
            f"cannot remove {path} ({error.strerror})", "make its folder writable, and try again"
        ) from None
