"""Writes the declared rules to iptables, in the mode (legacy or nft) that the kubelet uses.

It runs programs, so the daemon calls it from a thread.
"""

import errno
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.nat import declared, iptables_text
from ipamd.datapath.nat.rules import Chain, Change, Rules, RulesByFamily
from ipamd.errors import KernelError, is_host_shortage

_KUBELET_CHAINS = (Chain("mangle", "KUBE-IPTABLES-HINT"), Chain("mangle", "KUBE-KUBELET-CANARY"))
PROGRAMS = {4: "iptables", 6: "ip6tables"}
NFT, LEGACY = "-nft", "-legacy"
_WAIT = ("--wait", "10")  # for the lock that legacy iptables shares with kube-proxy
# What iptables prints when it gives up on that lock, or when the host is short of memory.
_SHORTAGE = re.compile("xtables lock|temporarily unavailable|allocate memory|No buffer space")
_COMMENT = re.compile(r'--comment "([^"]*)"')

_Lines = dict[Chain, list[str]]


def modes(family: int) -> list[str]:
    """The programs for a family that are installed, one for each mode."""
    plain = PROGRAMS[family]
    named = [plain + suffix for suffix in (NFT, LEGACY) if shutil.which(plain + suffix)]
    return named or ([plain] if shutil.which(plain) else [])


def compare(wanted: RulesByFamily) -> list[Change]:
    """The changes write our rules in one mode, and then remove them from the other mode."""
    suffix = _choose_mode(wanted)
    changes: list[Change] = []
    for family, rules in wanted.items():
        chosen = _program(family, suffix)
        if rules or chosen in modes(family):
            changes += _compare(chosen, _lines(family, rules), _read(chosen))
        for other in (mode for mode in modes(family) if mode != chosen):
            changes += _compare_other_mode(other, family, rules)
    return changes


def compare_legacy(wanted: RulesByFamily) -> list[Change]:
    """For the nftables back end. It runs no program on a host without legacy tables."""
    return [
        change
        for family, rules in wanted.items()
        if legacy_tables(family) and (mode := PROGRAMS[family] + LEGACY) in modes(family)
        for change in _compare_other_mode(mode, family, rules)
    ]


def removal_beside_upstream(family: int) -> Iterator[Change]:
    """Removes the rules that only we use, in each mode where amazon-vpc-cni-k8s marks packets."""

    def is_own(line: str) -> bool:
        return "-j ROUTED-ENI-" in line or f'--comment "{declared.OWN}' in line

    for mode in modes(family):
        found = _read(mode)
        marking = found.get(declared.MANGLE_PREROUTING, ())
        if any("--restore-mark" in line and is_ours(line) for line in marking):
            shared = {chain: lines for chain, lines in found.items() if "AWS-" not in chain.name}
            yield from _compare(mode, {}, shared, is_own)


def try_out(namespace: PodNamespace, wanted: RulesByFamily) -> None:
    """Writes the rules in that namespace, in the mode that would be used on the host."""
    try:
        suffix = _choose_mode(wanted)
    except KernelError as error:
        if is_host_shortage(error):
            raise
        suffix = _default_mode()
    with namespace.entered():
        for family, rules in wanted.items():
            if rules:
                _, script = _difference(_lines(family, rules), {}, is_ours)
                _restore(_program(family, suffix), script, lock=False)


def is_ours(line: str) -> bool:
    comment = _COMMENT.search(line)
    return declared.is_ours(comment[1] if comment else "", f"-i {declared.BRANCH_LINKS} " in line)


def legacy_tables(family: int) -> list[str]:
    name = "ip_tables_names" if family == 4 else "ip6_tables_names"
    try:
        return Path("/proc/thread-self/net", name).read_text().split()
    except OSError:
        return []


def run(
    command: list[str], stdin: str = "", lock: bool = False
) -> subprocess.CompletedProcess[str]:
    """`lock` takes the xtables lock, which only a change needs. A listing is atomic without it."""
    environment = None if lock else os.environ | {"XTABLES_LOCKFILE": os.devnull}
    try:
        return subprocess.run(
            command,
            input=stdin,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except FileNotFoundError:
        raise KernelError(f"{command[0]} is not on the PATH", "install iptables") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        number = (error.errno or 0) if isinstance(error, OSError) else errno.EAGAIN
        cause = f"{command[0]} failed ({error})"
        raise KernelError(cause, "look at the node's load", number) from None


def _choose_mode(wanted: RulesByFamily) -> str:
    candidates = [mode for family in wanted if len(modes(family)) > 1 for mode in modes(family)]
    # Until the kubelet has created its chains, keep the mode that already has our rules.
    for chain in (*_KUBELET_CHAINS, declared.SNAT):
        for mode in candidates:
            if _list(mode, chain) is not None:
                return LEGACY if mode.endswith(LEGACY) else NFT
    return _default_mode()


def _default_mode() -> str:
    return LEGACY if "legacy" in os.path.realpath(shutil.which("iptables") or "") else NFT


def _program(family: int, suffix: str) -> str:
    installed = modes(family) or [PROGRAMS[family]]
    return next((mode for mode in installed if mode.endswith(suffix)), installed[0])


def _lines(family: int, rules: Rules) -> _Lines:
    return {
        chain: [iptables_text.line(family, chain, rule) for rule in listed]
        for chain, listed in rules.items()
    }


def _compare_other_mode(mode: str, family: int, rules: Rules) -> Iterator[Change]:
    """A packet passes the FORWARD chains of both modes, and Docker may use the other."""
    found = _read(mode)
    drops = "-P FORWARD DROP" in found.get(declared.FORWARD, ())
    kept = {declared.FORWARD: declared.accepts(rules)} if drops else {}
    return (c._replace(can_wait=True) for c in _compare(mode, _lines(family, kept), found))


def _compare(
    mode: str, wanted: _Lines, found: _Lines, owns: Callable[[str], bool] = is_ours
) -> Iterator[Change]:
    for chain in wanted.keys() - found.keys():
        if not chain.is_ours and not mode.endswith(LEGACY):
            found[chain] = list(_present(mode, chain, wanted[chain]))
    chains, script = _difference(wanted, found, owns)
    unused = [chain for chain in found if chain.is_ours and not wanted.get(chain)]
    chains += [chain for chain in unused if chain not in chains and not _has_jumps(mode, chain)]
    if chains:
        needed = {chain: bool(wanted.get(chain)) for chain in chains}
        yield Change(mode, needed, partial(_apply, mode, script, unused))


def _has_jumps(mode: str, chain: Chain) -> bool:
    listed = run([mode, *_WAIT, "-t", chain.table, "-n", "-L", chain.name])
    return "(0 references)" not in listed.stdout


def _apply(mode: str, script: str, unused: Sequence[Chain]) -> None:
    _restore(mode, script)
    for chain in unused:  # it stays, empty, if a rule of other software jumps to it
        run([mode, *_WAIT, "-t", chain.table, "-X", chain.name], lock=True)


def _restore(mode: str, script: str, lock: bool = True) -> None:
    """Each table changes in one step, so a packet never sees a partly written chain."""
    done = run([f"{mode}-restore", "--noflush", *_WAIT], script, lock)
    if done.returncode:
        raise _failure(done)


def _present(mode: str, chain: Chain, lines: Sequence[str]) -> Iterator[str]:
    """Checks each line, because iptables cannot list a chain with a rule that only nft can read."""
    for line in lines:
        if not run([mode, *_WAIT, "-t", chain.table, "-C", *shlex.split(line)[1:]]).returncode:
            yield line


def _read(mode: str) -> _Lines:
    return {chain: lines for chain in declared.CHAINS if (lines := _list(mode, chain)) is not None}


def _list(mode: str, chain: Chain) -> list[str] | None:
    """A chain's lines, or None if it is missing. iptables-save would also read kube-proxy's."""
    legacy = legacy_tables(6 if mode.startswith(PROGRAMS[6]) else 4)
    if mode.endswith(LEGACY) and chain.table not in legacy:
        return None  # listing would create the table, and iptables-nft would then always warn
    done = run([mode, *_WAIT, "-t", chain.table, "-S", chain.name])
    if done.returncode not in (0, 1):
        # A kernel without nf_tables has no rules there; report any other failure.
        failure = _failure(done)
        lacks_nftables = "Permission denied" not in done.stderr and not is_host_shortage(failure)
        if mode.endswith(NFT) and lacks_nftables and legacy:
            return None
        raise failure
    return None if done.returncode else done.stdout.splitlines()


def _difference(
    wanted: _Lines, found: _Lines, owns: Callable[[str], bool]
) -> tuple[list[Chain], str]:
    """The chains that differ, and the input for iptables-restore that corrects them."""
    # In a table, our chains are declared before the jumps to them.
    stages: dict[str, tuple[list[str], list[str]]] = {}
    chains = []
    for chain in declared.CHAINS:
        present = [line for line in found.get(chain, ()) if line.startswith(f"-A {chain.name} ")]
        present = [line for line in present if chain.is_ours or owns(line)]
        rules = wanted.get(chain, [])
        if present == rules:
            continue
        chains.append(chain)
        declarations, edits = stages.setdefault(chain.table, ([], []))
        if chain.is_ours:
            declarations.append(f":{chain.name} - [0:0]")  # creates it, or empties it
        else:
            edits += ["-D" + line.removeprefix("-A") for line in present]
        if chain == declared.PREROUTING:  # first, since no rule after a DNAT is reached
            rules = ["-I" + line.removeprefix("-A") for line in reversed(rules)]
        edits += rules
    lines = [
        line
        for table, (declarations, edits) in stages.items()
        for line in (f"*{table}", *declarations, *edits, "COMMIT")
    ]
    return chains, "\n".join(lines) + "\n"


def _failure(done: subprocess.CompletedProcess[str]) -> KernelError:
    cause = f"{done.args[0]} failed ({' '.join(done.stderr.split()) or 'it was killed'})"
    if done.returncode < 0 or _SHORTAGE.search(done.stderr):
        remedy = "if this lasts, look at the node's memory, and for /run/xtables.lock in `lslocks`"
        return KernelError(cause, remedy, errno.EBUSY)
    return KernelError(
        cause,
        "run ipamd as root, on a kernel with iptables' modules for nat, conntrack, marks, addrtype "
        "and comments; or set IPAMD_NAT_BACKEND to nftables",
    )
