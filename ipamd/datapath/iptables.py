"""Bringing iptables to the declared rules, in the mode (legacy or nft) that the kubelet uses.

It runs programs, so the daemon calls it from a thread.
"""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath import nat, nftcode
from ipamd.datapath.nat import Chain, Rules
from ipamd.datapath.netlink import Netlink
from ipamd.errors import KernelError

_KUBELET_CHAINS = (Chain("mangle", "KUBE-IPTABLES-HINT"), Chain("mangle", "KUBE-KUBELET-CANARY"))
_PROGRAMS = {4: "iptables", 6: "ip6tables"}
_NFT, _LEGACY = "-nft", "-legacy"
_WAIT = ("--wait", "10")  # for the lock that legacy iptables shares with kube-proxy


class Change(NamedTuple):
    """What one mode's tables lack, and the input for iptables-restore that mends them."""

    mode: str  # as its program is named, such as ip6tables-nft
    chains: list[Chain]
    script: str


def modes(family: int) -> list[str]:
    """The programs for a family that are installed, one for each mode."""
    plain = _PROGRAMS[family]
    named = [plain + suffix for suffix in (_NFT, _LEGACY) if shutil.which(plain + suffix)]
    return named or ([plain] if shutil.which(plain) else [])


def compare(wanted: Mapping[int, Rules]) -> list[Change]:
    """For the families that are named, all of which go to one mode."""
    programs = {
        family: modes(family) or ([_PROGRAMS[family]] if rules else [])
        for family, rules in wanted.items()
    }
    suffix = _choose([mode for found in programs.values() if len(found) > 1 for mode in found])
    return [
        change
        for family, found in programs.items()
        for change in _changes(sorted(found, key=lambda m: not m.endswith(suffix)), wanted[family])
        if change.chains
    ]


def apply(change: Change) -> None:
    """Each table changes in one step, so no packet meets a chain that is half written."""
    done = run([f"{change.mode}-restore", "--noflush", *_WAIT], change.script)
    if done.returncode:
        raise _failure(done)


def converge(wanted: Mapping[int, Rules]) -> list[Change]:
    changes = compare(wanted)
    for change in changes:
        apply(change)
    return changes


def generation() -> int | None:
    """While it is the same, so are the rules. None if that cannot be told, as in legacy mode."""
    if any(map(_legacy_tables, _PROGRAMS.values())):
        return None
    try:
        with closing(Netlink(NETLINK_NETFILTER)) as netlink:
            return nftcode.generation(netlink)
    except (KernelError, OSError):  # a kernel without nftables
        return None


def run(command: list[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace", timeout=60
        )
    except FileNotFoundError:
        raise KernelError(f"{command[0]} is not on the PATH", "install iptables") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"{command[0]} failed ({error})", "look at the node's load") from None


def _choose(candidates: Sequence[str]) -> str:
    # Before the kubelet has made its chains, stay where our rules are.
    for chain in (*_KUBELET_CHAINS, nat.SNAT):
        for mode in candidates:
            if _list(mode, chain) is not None:
                return _LEGACY if mode.endswith(_LEGACY) else _NFT
    return _LEGACY if "legacy" in os.path.realpath(shutil.which("iptables") or "") else _NFT


def _changes(programs: Sequence[str], wanted: Rules) -> Iterator[Change]:
    """The first program gets the rules. The other is cleared of ours, after it."""
    for mode in programs:
        found, kept = _read(mode), wanted
        if mode != programs[0]:
            # A packet passes the FORWARD chains of both modes, and Docker may use the other.
            drops = "-P FORWARD DROP" in found.get(nat.FORWARD, ())
            kept = {nat.FORWARD: wanted[nat.FORWARD]} if drops and wanted else {}
        for chain in kept.keys() - found.keys():
            if not chain.is_ours and not mode.endswith(_LEGACY):
                found[chain] = list(_present(mode, chain, kept[chain]))
        yield _difference(mode, kept, found)


def _present(mode: str, chain: Chain, rules: Sequence[str]) -> Iterator[str]:
    """A built-in chain cannot be listed once it holds a rule that only nft can read."""
    for rule in rules:
        if not run(
            [mode, *_WAIT, "-t", chain.table, "-C", chain.name, *shlex.split(rule)]
        ).returncode:
            yield f"-A {chain.name} {rule}"


def _read(mode: str) -> Rules:
    return {chain: lines for chain in nat.CHAINS if (lines := _list(mode, chain)) is not None}


def _list(mode: str, chain: Chain) -> list[str] | None:
    """One chain's lines, or None without it. iptables-save would read all of kube-proxy's too."""
    if mode.endswith(_LEGACY) and chain.table not in _legacy_tables(mode):
        return None  # listing would create the table, and nft's iptables warns of those for ever
    done = run([mode, *_WAIT, "-t", chain.table, "-S", chain.name])
    if done.returncode > 1:
        # A kernel without nf_tables has no rules there; anything else is worth a report.
        if mode.endswith(_NFT) and "Permission denied" not in done.stderr and _legacy_tables(mode):
            return None
        raise _failure(done)
    return None if done.returncode else done.stdout.splitlines()


def _legacy_tables(mode: str) -> list[str]:
    name = "ip6_tables_names" if mode.startswith(_PROGRAMS[6]) else "ip_tables_names"
    try:
        return Path("/proc/thread-self/net", name).read_text().split()
    except OSError:
        return []


def _difference(mode: str, wanted: Rules, found: Rules) -> Change:
    # In a table, our chains are filled before the jumps to them, and deleted after those.
    stages: dict[str, tuple[list[str], list[str], list[str]]] = {}
    chains = []
    for chain in nat.CHAINS:
        start = f"-A {chain.name} "
        present = [line for line in found.get(chain, ()) if line.startswith(start)]
        present = [line for line in present if chain.is_ours or nat.is_ours(line)]
        rules = [start + rule for rule in wanted.get(chain, ())]
        if present == rules and not (chain.is_ours and chain in found and not rules):
            continue
        chains.append(chain)
        declarations, edits, deletions = stages.setdefault(chain.table, ([], [], []))
        if chain.is_ours:
            declarations.append(f":{chain.name} - [0:0]")  # creates it, or empties it
            if not rules:
                deletions.append(f"-X {chain.name}")
        else:
            edits += ["-D" + line.removeprefix("-A") for line in present]
        edits += rules
    lines = [
        line
        for table, (declarations, edits, deletions) in stages.items()
        for line in (f"*{table}", *declarations, *edits, *deletions, "COMMIT")
    ]
    return Change(mode, chains, "\n".join(lines) + "\n")


def _failure(done: subprocess.CompletedProcess[str]) -> KernelError:
    return KernelError(
        f"{done.args[0]} failed ({' '.join(done.stderr.split())})",
        "run ipamd as root, on a kernel with iptables' nat, connmark, addrtype and comment modules",
    )
