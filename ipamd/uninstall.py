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
from ipamd.datapath.pods import ipvlan
from ipamd.datapath.policy import presence
from ipamd.diagnose import daemon
from ipamd.diagnose.doctor import plugin
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.errors import Problem, printable, some
from ipamd.install import layout
from ipamd.store import checkpoint, database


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
        other_networks = plugin.configurations(folder)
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
            state[:0] = [*STATE_FOLDER.glob(f"{checkpoint.FILE_NAME}*"), Path(grpc.SOCKET_PATH)]
        elif replaced:
            steps += _beside_upstream(node)
        if presence.has_policy_table():  # no other plugin would ever remove it
            what = f"the nftables table {presence.POLICY_TABLE}"
            steps.append(_Step(what, presence.remove_policy_table))
        # Remove the state last: if this run fails midway, the next run needs it.
        # A node that ran an earlier release may have the folder `botocore`.
        steps += _files(Path(spool.FOLDER), STATE_FOLDER / "botocore", *state)
        enis = [eni.id for eni in node.declared.enis if not eni.is_primary] if active else []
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
        yield _Step(each.what, partial(removal.carry_out, node.netlink, [each]))
    nat, nothing = node.nat_backend, backend.nothing(BOTH)
    yield from map(_step, (*nat.compare(nothing), *nat.compare_elsewhere(nothing)))


def _beside_upstream(node: NodeSnapshot) -> Iterator[_Step]:
    """Our rules that amazon-vpc-cni-k8s neither uses nor removes after it takes a node over."""
    in_nftables = nft_table.compare(node.nat_backend.netlink, backend.nothing(BOTH))
    in_iptables = [change for f in BOTH for change in iptables.removal_beside_upstream(f)]
    if in_nftables or in_iptables:
        for each in removal.beside_upstream(node.kernel):
            yield _Step(each.what, partial(removal.carry_out, node.netlink, [each]))
        yield from map(_step, in_nftables + in_iptables)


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
