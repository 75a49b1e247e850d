"""`ipamctl uninstall`: removing what we put on a node. Nothing in EC2 is changed."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cni import grpc, spool
from ipamd import install
from ipamd.config import STATE_FOLDER
from ipamd.ctl import daemon
from ipamd.ctl.doctor import plugin
from ipamd.ctl.facts import Facts
from ipamd.ctl.output import plain, wrapped
from ipamd.datapath import removal
from ipamd.datapath.family import BOTH
from ipamd.datapath.nat import backend, iptables, nft_table
from ipamd.datapath.nat.rules import Change
from ipamd.datapath.pods import ipvlan
from ipamd.datapath.policy import presence
from ipamd.errors import Problem, some
from ipamd.install import layout
from ipamd.store import checkpoint, database


class _Step(NamedTuple):
    what: str
    remove: Callable[[], object]


def uninstall(facts: Facts, force: bool, dry_run: bool) -> dict[str, Any]:
    with daemon.kept_out() as alone:
        if not alone:
            raise Problem(
                "ipamd is running, and would put everything back",
                "stop it first: delete the aws-node DaemonSet, or stop its systemd unit",
            )
        programs, folder = Path(facts.settings.bin_folder), Path(facts.settings.conf_folder)
        ours = programs / install.PLUGIN
        replaced = plugin.is_replaced(programs)
        state = [*STATE_FOLDER.glob(f"{database.FILE_NAME}*"), daemon.SETTINGS]
        has_run = any(path.exists() for path in state)
        in_charge = has_run and not replaced
        if in_charge and not force:
            _refuse_under_pods(facts)
        steps: list[_Step] = []
        staying = plugin.configurations(folder)
        if not replaced and (has_run or ours.exists()):
            # First, so that the runtime stops calling us.
            steps += _files(folder / install.CONFLIST, ours)
            staying = [path for path in staying if path.name != install.CONFLIST]
        companions = [p for p in sorted(programs.glob("*")) if p.is_file() and install.is_ours(p)]
        shared = [*companions, programs / layout.FOLDER]
        # The runtime calls loopback for every pod, whichever plugins a configuration names.
        kept = shared if companions and staying else []
        if not kept:
            steps += _files(*shared)
        if in_charge:
            steps += _kernel(facts)
            state[:0] = [*STATE_FOLDER.glob(f"{checkpoint.FILE_NAME}*"), Path(grpc.SOCKET_PATH)]
        elif replaced:
            steps += _beside_upstream(facts)
        if presence.has_policy_table():  # no other plugin would ever remove it
            what = f"the nftables table {presence.POLICY_TABLE}"
            steps.append(_Step(what, presence.remove_policy_table))
        # Last, so that a run which fails midway leaves the next one what it needs.
        # Only earlier releases write the folder botocore.
        steps += _files(Path(spool.FOLDER), STATE_FOLDER / "botocore", *state)
        enis = [eni.id for eni in facts.node.enis if not eni.is_primary] if in_charge else []
        if not dry_run:
            for step in steps:
                step.remove()
            if in_charge:
                ipvlan.delete_pending(facts.netlink)  # veths too
                with contextlib.suppress(OSError):  # it is a mount point, or holds others' files
                    STATE_FOLDER.rmdir()
    return {
        "dry_run": dry_run,
        "removed": [step.what for step in steps],
        "kept": list(map(str, kept)),
        "kept_for": list(map(str, staying)) if kept else [],
        "enis_left_attached": enis,
        "taken_over": replaced,
    }


def lines(result: dict[str, Any]) -> Iterator[str]:
    for what in result["removed"]:
        yield from wrapped(what, "Would remove " if result["dry_run"] else "Removed ", "  ")
    if result["kept"]:
        yield from wrapped(
            f"Kept {', '.join(result['kept'])}: pods started by {', '.join(result['kept_for'])} "
            "may need these plugins and the libraries that they run on. Once the host has its "
            "own, or no network configuration remains, run this again."
        )
    elif not result["removed"]:
        yield "Nothing of routed-eni is on this node."
    if result["taken_over"]:
        yield from wrapped(
            f"Another {install.PLUGIN} has taken the node over, so its network configuration, "
            "checkpoint, pods and the rules that it uses stay."
        )
    if enis := result["enis_left_attached"]:
        yield from wrapped(
            f"Still attached, with their addresses: {', '.join(enis)}. Those that ipamd made are "
            "deleted when the instance terminates."
        )


def _refuse_under_pods(facts: Facts) -> None:
    if names := [plain(pod.allocation) for pod in facts.sandboxes]:
        raise Problem(
            f"pods still use this node's network: {some(names)}",
            "drain the node and delete them, or cut them off with --force",
        )


def _kernel(facts: Facts) -> Iterator[_Step]:
    for allocation in (pod.allocation for pod in facts.sandboxes):
        if allocation.datapath == "ipvlan":
            detach = partial(ipvlan.detach, facts.netlink, allocation)
            yield _Step(f"the ipvlan link of {allocation}", detach)
    for each in removal.of_node(facts.node, facts.kernel):
        yield _Step(each.what, partial(removal.carry_out, facts.netlink, [each]))
    nat, nothing = facts.nat_backend, backend.nothing(BOTH)
    yield from map(_step, (*nat.compare(nothing), *nat.compare_elsewhere(nothing)))


def _beside_upstream(facts: Facts) -> Iterator[_Step]:
    """The rules that the plugin which has taken the node over does not know, and never removes."""
    in_nftables = nft_table.compare(facts.nat_backend.netlink, backend.nothing(BOTH))
    in_iptables = [change for f in BOTH for change in iptables.removal_beside_upstream(f)]
    if in_nftables or in_iptables:
        for each in removal.beside_upstream(facts.kernel):
            yield _Step(each.what, partial(removal.carry_out, facts.netlink, [each]))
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
