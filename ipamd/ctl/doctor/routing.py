"""Checks of the host's links, addresses, routes, rules and sysctls against what is declared."""

from functools import partial

from ipamd.ctl.doctor.finding import FIX, MOMENT, SETTLING, Finding, Seen
from ipamd.ctl.facts import Facts, holder
from ipamd.datapath import removal, sysctl
from ipamd.datapath.routing import drift
from ipamd.datapath.routing.declared import Sysctl
from ipamd.datapath.routing.drift import Drift
from ipamd.errors import KernelError

_CULPRITS = {
    "sysctl": "look for what sets it in /etc/sysctl.d",
    "link": "tell the host's network manager to leave secondary ENIs and pod veths alone",
    "rule": "if systemd-networkd runs, set ManageForeignRoutingPolicyRules=no",
}


def check(facts: Facts) -> Seen:
    node, found = facts.node, facts.kernel
    for eni in node.enis:
        leaving = facts.stored.node and eni.id in facts.stored.node.confirmed.leaving
        if found.link_with_mac(eni.mac) is None and not leaving:
            yield Finding(
                eni.id,
                f"no link has its MAC {eni.mac}",
                "run this in the host's network; look for the ENA driver's messages in `dmesg`",
                patience=SETTLING,
                pods=pods_on(facts, eni.id),
            )
    if 6 in node.in_use.egress and node.instance.address6 is None:
        yield Finding(
            "the node",
            "its primary ENI has no IPv6 address, so pods' IPv6 egress has no source",
            "assign it one and restart ipamd, or unset ENABLE_V6_EGRESS",
            patience=0,
        )
    drifts = [
        *drift.compare(node, found),
        *drift.stand_in_default_routes(node, found, node.in_use.native | node.in_use.egress),
        *_links_that_do_not_forward(facts),
    ]
    for difference in drifts:
        culprit = _CULPRITS.get(difference.kind, _CULPRITS["link"])
        pods = pods_on(facts, difference.subject)
        idle_eni = difference.subject.startswith("eni-") and not pods  # it may be coming or going
        yield Finding(
            difference.subject,
            difference.cause,
            f"{FIX}; if it comes back, {culprit}",
            partial(_mend, facts, difference),
            SETTLING if idle_eni else MOMENT,
            pods=pods,
        )
    yield "links, MTUs, routes, rules and sysctls are as declared"
    if node.eni_mtu != node.settings.eni_mtu:
        yield f"the ENIs keep MTU {node.eni_mtu} until the pods that have it are gone"


def check_aliases(facts: Facts) -> Seen:
    """Some distributions put each of an ENI's addresses on its link, and so take the pods' own."""
    enis = list(facts.node.enis)
    for own in sorted(facts.kernel.addresses, key=str):
        eni, link = holder(enis, own.address), facts.kernel.links.get(own.ifindex)
        if eni and link and own.address != eni.address:
            yield Finding(
                str(facts.users.get(own.address, eni.id)),
                f"the pod address {own.address} is also the host's, on {link.name}, so the host "
                "keeps its packets",
                f"{FIX}, and turn off what adds such aliases: amazon-ec2-net-utils, "
                "nm-cloud-setup or cloud-init's network hotplug",
                partial(removal.carry_out, facts.netlink, [removal.of_address(own)]),
            )
    yield "no pod address is on a link of the host"


def pods_on(facts: Facts, eni_id: str) -> tuple[str, ...]:
    return tuple(
        str(pod.allocation)
        for pod in facts.node.pods
        if any(eni and eni.id == eni_id for eni in (pod.eni, pod.eni6))
    )


def _links_that_do_not_forward(facts: Facts) -> list[Drift]:
    """ip_forward sets this on every link, and each can be turned off again by itself."""
    if sysctl.read("net/ipv4/ip_forward") != "1":
        return []
    found = facts.kernel
    links = [(eni.id, found.link_with_mac(eni.mac)) for eni in facts.node.enis]
    links += [(str(pod.allocation), found.links[pod.ifindex]) for pod in facts.node.pods]
    drifts = (
        drift.missing(Sysctl(f"net/ipv4/conf/{link.name}/forwarding", "1"), subject, found)
        for subject, link in links
        if link
    )
    return list(filter(None, drifts))


def _mend(facts: Facts, difference: Drift) -> None:
    for _, reason in drift.mend(facts.netlink, [difference]):
        raise KernelError(f"the kernel refused ({reason})", "look at `dmesg` and `ip link`")
