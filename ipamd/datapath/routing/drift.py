"""Finds where the kernel differs from the declared configuration, and repairs each difference."""

import errno
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ipamd.datapath import marks, sysctl
from ipamd.datapath.family import ANYWHERE, FORWARDING, VPC_GATEWAY6, Network, is_single
from ipamd.datapath.netlink import requests
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Address, Link, Route, Rule, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.routing import branches, declared
from ipamd.datapath.routing.declared import Node
from ipamd.datapath.routing.items import Item, LinkUp, Sysctl, VlanLink, forwards
from ipamd.errors import KernelError
from ipamd.model import is_egress

# Above what DHCP clients use, so that the host's own default route wins once it is back.
_FALLBACK_METRIC = 32000
_ALREADY_DONE = (errno.EEXIST, errno.ESRCH, errno.ENOENT)


class Drift(NamedTuple):
    kind: str  # link, address, route, rule or sysctl
    subject: str  # a pod, an ENI's ID, or "the node"
    cause: str
    fix: bytes | Sysctl
    link: str = ""  # the name of the link that it sets up
    # The fix removes a routing rule for marks. Packets need it until the NAT rules have changed.
    after_nat: bool = False
    # If network managers are known to cause it, what they change: addresses, routes or rules.
    sign: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}"


def compare(node: Node, found: Snapshot) -> list[Drift]:
    """Missing items come before removals, so that traffic always has a route during the repair."""
    wanted = declared.everything(node, found)
    if sysctl.read(FORWARDING[4]) == "0":  # setting ip_forward also sets it for every link
        wanted = {item: subject for item, subject in wanted.items() if not _is_per_link(item)}
    # A pod that was wired while the snapshot was being read may be in it only in part.
    unread = (pod for pod in node.pods if pod.ifindex not in found.links)
    skipped = {item for pod in unread for item in declared.for_pod(pod)}
    return [
        *filter(None, (missing(i, who, found) for i, who in wanted.items() if i not in skipped)),
        *_missing_main_rules(node, found),
        *aliases(node, found),
        *_routes_by_secondary_enis(node, found),
        *_stale_routes(node, found),
        *_stale_rules(node, found, wanted),
    ]


def repair(
    netlink: Netlink, drifts: Sequence[Drift]
) -> tuple[list[Drift], dict[Drift, KernelError]]:
    """Returns the drifts that it repaired, and those that it could not, each with the reason.

    One that had gone by itself is in neither.
    """
    failed = {}
    for drift in drifts:
        if isinstance(drift.fix, Sysctl):
            try:
                sysctl.write(*drift.fix)
            except KernelError as error:
                failed[drift] = error
    # A link that udev has renamed meanwhile missed its sysctls, which must be set before it is up.
    drifts = [d for d in drifts if not d.link or sysctl.read(forwards(d.link).name)]
    changes = [(drift, drift.fix) for drift in drifts if isinstance(drift.fix, bytes)]
    refusals = {changes[r.position][0]: r for r in netlink.attempt([fix for _, fix in changes])}
    done = [drift for drift in drifts if drift not in refusals and drift not in failed]
    for drift, refusal in refusals.items():
        if refusal.errno not in _ALREADY_DONE:
            cause = f"the kernel refused: {refusal.text}"
            failed[drift] = KernelError(cause, "look at `dmesg` and `ip link`", refusal.errno)
    return done, failed


def of_link(item: LinkUp, link: Link) -> tuple[str, bytes] | None:
    """The first thing that is wrong with a link, and the request that corrects it."""
    change = partial(requests.set_link, index=link.ifindex)
    if item.name not in ("", link.name):
        # Before Linux 6.2, a link must be down to be renamed. The next comparison sets it up.
        fix = change(False) if link.up else change(True, name=item.name)
        return f"has been renamed from {item.name}" + " and is down" * (not link.up), fix
    if not link.up or item.mtu not in (0, link.mtu):
        state = f"has MTU {link.mtu}, not {item.mtu}" if link.up else "is down"
        return state, change(True, mtu=item.mtu or None)
    if link.master and not item.may_be_port:
        return "is a port of a bridge, a bond or a VRF", change(None, master=0)
    if item.mac not in ("", link.mac):
        fix = change(None, mac=bytes.fromhex(item.mac.replace(":", "")))
        return f"has MAC {link.mac}, not {item.mac}", fix
    if not link.arp:
        return "has ARP turned off", requests.turn_arp_on(index=link.ifindex)
    if item.alias and item.alias.rstrip("\0") != link.alias:
        return "has lost the alias that names its sandbox", change(None, alias=item.alias)
    return None


def missing(item: Item, subject: str, found: Snapshot) -> Drift | None:
    match item:
        case LinkUp(ifindex) if (link := found.links.get(ifindex)) and (
            wrong := of_link(item, link)
        ):
            return Drift("link", subject, f"link {link.name} {wrong[0]}", wrong[1], link.name)
        case VlanLink(name) if not found.link_named(name):
            return Drift("link", subject, f"link {name} is missing", requests.add_vlan(*item))
        case VlanLink(name, parent) if (link := found.link_named(name)) and link.peer != parent:
            fix = requests.delete_link(index=link.ifindex, nsid=None)
            return Drift("link", subject, f"link {name} is not on the trunk", fix)
        case Sysctl(name, value) if (actual := sysctl.read(name)) not in (value, None):
            cause = f"{name.replace('/', '.')} is {actual}, not {value}"
            return Drift("sysctl", subject, cause, item)
        case Address() if item not in found.addresses:
            return Drift("address", subject, f"{item} is missing", item.add())
        case Route() if item not in found.routes:
            return Drift("route", subject, f"{item} is missing", item.add())
        case Rule() if item not in found.rules:
            sign = "rules" if item.priority == declared.TO_POD else ""
            return Drift("rule", subject, f"{item} is missing", item.add(), sign=sign)
    return None


def _is_per_link(item: Item) -> bool:
    return isinstance(item, Sysctl) and item == forwards(item.name.split("/")[-2])


def with_default_route(found: Snapshot) -> set[int]:
    """The families in which the host has a default route."""
    return {r.family for r in found.routes if r.table == MAIN_TABLE and r.is_default}


def stand_in_default_routes(node: Node, found: Snapshot, families: Collection[int]) -> list[Drift]:
    """For a host that has lost a default route: pods on the primary ENI have no other."""
    link = found.link_with_mac(node.instance.mac)
    lost = set(families).intersection(node.in_use.families) - with_default_route(found)
    if link is None or not lost:
        return []
    subnet = node.instance.subnet
    routes: list[Route] = []
    if subnet.cidr:
        routes += (
            Route(MAIN_TABLE, subnet.cidr, link.ifindex, metric=_FALLBACK_METRIC),
            Route(MAIN_TABLE, ANYWHERE[4], link.ifindex, subnet.gateway, _FALLBACK_METRIC),
        )
    routes.append(Route(MAIN_TABLE, ANYWHERE[6], link.ifindex, VPC_GATEWAY6, _FALLBACK_METRIC))
    drifts = (missing(route, "the node", found) for route in routes if route.family in lost)
    return list(filter(None, drifts))


def _missing_main_rules(node: Node, found: Snapshot) -> Iterator[Drift]:
    """`ip rule flush` also deletes the kernel's own rule for the main table."""
    for family in node.in_use.families:
        main = Rule.for_all(family, declared.MAIN, MAIN_TABLE)
        if not any(rule._replace(priority=declared.MAIN) == main for rule in found.rules):
            yield Drift("rule", "the node", f"{main} is missing", main.add())


def aliases(node: Node, found: Snapshot) -> Iterator[Drift]:
    """Some distributions give an ENI's link all of the ENI's addresses, so pods get no packets."""
    for own in sorted(found.addresses, key=str):
        if own.address.version not in node.in_use.native:
            continue  # no pod can get it, so the host may use it
        eni = next(
            (e for e in node.enis if own.address != e.address and e.holds(own.address)), None
        )
        if not (eni and (link := found.links.get(own.ifindex))):
            continue
        cause = f"the pod address {own.address} is also the host's, on {link.name}"
        promote = Sysctl(f"net/ipv4/conf/{link.name}/promote_secondaries", "1")
        if own.address.version == 4 and own.length < 32 and sysctl.read(promote.name) == "0":
            # First, or the kernel may delete the link's other addresses of that subnet with it.
            yield Drift("sysctl", eni.id, cause, promote, sign="addresses")
        else:
            yield Drift("address", eni.id, cause, own.delete(), sign="addresses")


def _routes_by_secondary_enis(node: Node, found: Snapshot) -> Iterator[Drift]:
    secondary = {
        link.ifindex: eni
        for eni in node.enis
        if not eni.is_primary and (link := found.link_with_mac(eni.mac))
    }
    families = node.in_use.families
    for route in found.routes:
        eni = next(filter(None, map(secondary.get, (route.ifindex, *route.hops))), None)
        if eni and route.table == MAIN_TABLE and route.family in families:
            cause = f"{route} sends the node's traffic out by this secondary ENI"
            sign = "routes" if route.is_default else ""
            yield Drift("route", eni.id, cause, route.delete(), sign=sign)


def _stale_routes(node: Node, found: Snapshot) -> Iterator[Drift]:
    for eni in node.enis if 6 not in node.in_use.native else ():
        link = None if eni.is_primary else found.link_with_mac(eni.mac)
        if link and (route := declared.default_route6(eni, link)) in found.routes:
            yield Drift("route", eni.id, f"{route} serves no pod", route.delete())


def _stale_rules(node: Node, found: Snapshot, wanted: dict[Item, str]) -> Iterator[Drift]:
    for rule in found.rules:
        if rule not in wanted and _is_ours(rule, node, found):
            cause, for_marks = f"{rule} serves no pod or ENI", rule.priority in declared.FOR_MARKS
            yield Drift("rule", "the node", cause, rule.delete(), after_nat=for_marks)


def is_for_marks(rule: Rule) -> bool:
    """Whether the rule has the form of one of our rules for marks, under any settings."""
    if not rule.plain or rule.source.prefixlen:
        return False
    has_bits = rule.mark is not None and rule.mark.value == rule.mark.mask
    match rule.priority:
        case declared.MARKED_FOR_ENI:
            return rule.mark is not None and marks.could_be_by_eni(rule.mark)
        case declared.SNAT_EXCLUDED:
            return rule.mark is not None and rule.goto == declared.AFTER_MARKED
        case declared.MARKED:
            return has_bits and rule.table == MAIN_TABLE
        case declared.TO_LOCAL_NETWORK:
            return has_bits and rule.table == MAIN_TABLE and rule.destination.prefixlen > 0
        case declared.AFTER_MARKED:
            return rule.goto == 0
    return False


def _is_ours(rule: Rule, node: Node, found: Snapshot) -> bool:
    """A rule does not record its owner, so we recognise ours by their priority and form."""
    subject = rule.destination if rule.priority == declared.TO_POD else rule.source
    address = subject.network_address
    ranges: list[Network] = [*node.instance.vpc_cidrs, *(p for e in node.enis for p in e.prefixes6)]
    in_vpc = is_single(subject) and any(address in cidr for cidr in ranges)
    match rule.priority:
        case _ if is_for_marks(rule):
            return True
        case priority if priority in branches.PRIORITIES:
            return branches.is_stale(rule, node.strict_families, found)
        case _ if not rule.plain or rule.mark or rule.goto is not None:
            return False
        case declared.TO_POD:
            of_pod = in_vpc or (is_single(subject) and is_egress(address))
            return of_pod and rule.table == MAIN_TABLE and not rule.source.prefixlen
        case declared.TO_EXTERNAL_SERVICE if rule.family == 4:
            return rule.table == MAIN_TABLE and not rule.source.prefixlen
        case declared.FROM_POD:
            # While we do not know a pod's ENI, keep its existing rule.
            return (in_vpc or branches.is_from_pod(rule)) and not any(
                address in pod.allocation.addresses and pod.eni_of(address) is None
                for pod in node.pods
                if not pod.allocation.branch
            )
        case declared.FROM_ENI if rule.family == 4:
            # `ip rule add` picks this priority too, for an ENI that other software manages.
            return in_vpc and all(own.address != address for own in found.addresses)
    return False
