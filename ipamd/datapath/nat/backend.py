"""One interface to both NAT back ends. It compares the kernel's rules with the declared ones."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.namespace import scratch
from ipamd.datapath.nat import declared, iptables, iptables_nft, nft_table
from ipamd.datapath.nat.rules import Change, Rules, RulesByFamily
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import KernelError, is_host_shortage

NAMES = ("iptables", "nftables")

# amazon-vpc-cni-k8s may mark connections here. It would overwrite our marks.
_UPSTREAM_TABLE = "aws-cni"


def lacking(name: str, wanted: RulesByFamily) -> str | None:
    """Tests a back end in a temporary namespace. Returns why it failed, or None if it works."""
    try:
        namespace = scratch()
    except KernelError:
        return None  # we cannot test, so any error appears when the real rules are written
    try:
        with namespace:
            (iptables if name == "iptables" else nft_table).try_out(namespace, wanted)
    except (KernelError, OSError) as error:
        if is_host_shortage(error):
            raise
        if isinstance(error, OSError):  # there is no netlink for netfilter
            return f"the kernel has no {name} ({error.strerror})"
        return error.cause
    return None


class Backend:
    """Its methods may run programs. They raise KernelError."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.netlink = Netlink(NETLINK_NETFILTER)
        # The declared rules, and the digest of iptables' chains, when they last agreed.
        self._agreed: tuple[RulesByFamily, bytes] | None = None

    def close(self) -> None:
        self.netlink.close()

    def compare(self, wanted: RulesByFamily, rewrite: bool = False) -> list[Change]:
        """Compares the tables in which this back end keeps its rules."""
        if self.name == "iptables":
            return self._compare_iptables(wanted)
        return nft_table.compare(self.netlink, wanted, rewrite)

    def compare_elsewhere(self, wanted: RulesByFamily) -> Iterator[Change]:
        """Compares all other tables. Apply these changes last, so that rules are never missing."""
        yield from self.compare_other_nftables(wanted)
        yield from self.compare_legacy(wanted)

    def compare_legacy(self, wanted: RulesByFamily) -> list[Change]:
        """The part of `compare_elsewhere` that may have to wait for the xtables lock."""
        return iptables.compare_legacy(wanted) if self.name == "nftables" else []

    def compare_other_nftables(self, wanted: RulesByFamily) -> Iterator[Change]:
        for family in (4, nft.INET):
            table = nft.Table(family, _UPSTREAM_TABLE)
            if table.exists(self.netlink):
                what = f"nftables table {_UPSTREAM_TABLE}"
                delete = partial(nft.commit, self.netlink, [table.delete()], f"delete the {what}")
                yield Change(what, {declared.PREROUTING: False}, delete)
        if self.name == "iptables":
            yield from nft_table.compare(self.netlink, nothing(wanted))
        else:
            yield from iptables_nft.compare(self.netlink, wanted)

    def generation(self) -> int | None:
        """A counter that changes when any rule changes. None if unknown, as in legacy mode."""
        if any(map(iptables.legacy_tables, iptables.PROGRAMS)):
            return None
        try:
            return nft.generation(self.netlink)
        except (KernelError, OSError):  # a kernel without nftables
            return None

    def _compare_iptables(self, wanted: RulesByFamily) -> list[Change]:
        """Runs no program if the chains that we use are as they were at the last comparison."""
        if not wanted or self.generation() is None:
            return iptables.compare(wanted)
        before = self._digest(wanted)
        if (wanted, before) == self._agreed:
            return []
        changes = iptables.compare(wanted)
        is_proven = not changes and self._digest(wanted) == before
        self._agreed = (wanted, before) if is_proven else None
        return changes

    def _digest(self, families: Iterable[int]) -> bytes:
        """A digest of the iptables-nft chains that we use. kube-proxy's own chains are not read."""
        digest = hashlib.blake2b()
        for family in families:
            for chain in declared.CHAINS:
                for part in nft.Table(family, chain.table).contents(self.netlink, chain.name):
                    digest.update(part)
        return digest.digest()


def nothing(families: Iterable[int]) -> dict[int, Rules]:
    return {family: {} for family in families}
