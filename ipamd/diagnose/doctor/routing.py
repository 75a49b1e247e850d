"""Compares the host's links, addresses, routes, rules and sysctls with the declared ones."""

from functools import partial

from ipamd.datapath import sysctl
from ipamd.datapath.routing import drift
from ipamd.datapath.routing.declared import tables_by_link
from ipamd.datapath.routing.drift import Drift
from ipamd.datapath.routing.items import loose
from ipamd.diagnose.doctor import network_managers
from ipamd.diagnose.doctor.finding import EC2_GRACE, FIX, KERNEL_GRACE, Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot, eni_with

_LIKELY_CAUSES = {
    "sysctl": "look for what sets it in /etc/sysctl.d",
    "link": "tell the host's network manager to leave secondary ENIs and pod veths alone",
    "rule": "if systemd-networkd runs, set ManageForeignRoutingPolicyRules=no",
}


def check(node: NodeSnapshot) -> Results:
    declared, found = node.declared, node.kernel
    for eni in declared.enis:
        leaving = node.stored.node and eni.id in node.stored.node.confirmed.leaving
        link = found.link_with_mac(eni.mac)
        if not leaving and (link is None or (link.up and not link.carrier)):
            yield Finding(
                eni.id,
                f"link {link.name} has no carrier" if link else f"no link has its MAC {eni.mac}",
                "run this in the host's network; look for the ENA driver's messages in `dmesg`",
                grace=EC2_GRACE,
                pods=pods_on(node, eni.id),
            )
    if 6 in declared.in_use.egress and declared.instance.address6 is None:
        yield Finding(
            "the node",
            "its primary ENI has no IPv6 address, so pods' IPv6 egress has no source",
            "assign it one and restart ipamd, or unset ENABLE_V6_EGRESS",
            grace=0,
        )
    yield from _strict_unmanaged_enis(node)
    families = declared.in_use.native | declared.in_use.egress
    drifts = [each for each in drift.compare(declared, found) if each.sign != "addresses"]
    drifts += drift.stand_in_default_routes(declared, found, families)
    for difference in drifts:
        advice = _LIKELY_CAUSES.get(difference.kind, _LIKELY_CAUSES["link"])
        pods = pods_on(node, difference.subject)
        idle_eni = difference.subject.startswith("eni-") and not pods  # attaching, or detaching
        yield Finding(
            difference.subject,
            difference.cause,
            f"{FIX}; if it comes back, {advice}",
            partial(_repair, node, difference),
            EC2_GRACE if idle_eni else KERNEL_GRACE,
            pods=pods,
        )
    yield "links, MTUs, routes, rules and sysctls are as declared"
    if declared.eni_mtu != declared.settings.eni_mtu:
        yield f"the ENIs keep MTU {declared.eni_mtu} until the pods that have it are gone"


def check_aliases(node: NodeSnapshot) -> Results:
    """Some distributions add all of an ENI's addresses to its link, so pods get no packets."""
    enis, manager = list(node.declared.enis), network_managers.suspect(node)

    def remove() -> None:
        for kind in ("sysctl", "address"):
            for difference in list(drift.aliases(node.declared, node.kernel)):
                if difference.kind == kind:
                    _repair(node, difference)

    for own in sorted(node.kernel.addresses, key=str):
        eni, link = eni_with(enis, own.address), node.kernel.links.get(own.ifindex)
        for_pods = own.address.version in node.declared.in_use.native
        if eni and link and for_pods and own.address != eni.address:
            yield Finding(
                str(node.pod_addresses.get(own.address, eni.id)),
                f"the pod address {own.address} is also the host's, on {link.name}, so the host "
                "keeps its packets",
                f"{FIX}; the usual cause here is {manager.name}, so {manager.remedy}",
                remove,
            )
    yield "no pod address is on a link of the host"


def pods_on(node: NodeSnapshot, eni_id: str) -> tuple[str, ...]:
    return tuple(
        str(pod.allocation)
        for pod in node.declared.pods
        if any(eni and eni.id == eni_id for eni in (pod.eni, pod.eni6))
    )


def _strict_unmanaged_enis(node: NodeSnapshot) -> Results:
    """The daemon does not change the sysctls of an ENI that it does not manage."""
    with_tables = tables_by_link(node.kernel)
    for eni in node.declared.unmanaged if node.declared.marks_replies else ():
        link = node.kernel.link_with_mac(eni.mac)
        if link and (link.ifindex, 4) in with_tables:
            values = {sysctl.read(loose(name).name) for name in (link.name, "all")}
            if "1" in values and "2" not in values:  # the kernel uses the larger of the two
                yield Finding(
                    eni.id,
                    f"{link.name} has a strict rp_filter, so NodePorts do not work on this ENI",
                    f"run `sysctl net.ipv4.conf.{link.name}.rp_filter=2`",
                    grace=0,
                )


def _repair(node: NodeSnapshot, difference: Drift) -> None:
    for error in drift.repair(node.netlink, [difference])[1].values():
        raise error
