"""A trace from each pod, which finds what others have put in its way: a rule, a route, a DROP."""

from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address

from ipamd.ctl import journey
from ipamd.ctl.doctor import routing
from ipamd.ctl.doctor.finding import Finding, Seen
from ipamd.ctl.facts import Facts, Unknown
from ipamd.datapath.routing.declared import WiredPod
from ipamd.model import Address

# Reserved for documentation, so no host has a route or a rule that is meant for it alone.
_OUTSIDE = IPv4Address("198.51.100.1")
_OUTSIDE6 = IPv6Address("2001:db8:ffff:ffff::1")
# What these drop is a NetworkPolicy at work.
_POLICY_CHAINS = ("cali-", "KUBE-")


def check(facts: Facts) -> Seen:
    earlier = (*routing.check(facts), *routing.check_aliases(facts))
    troubled = {item.subject for item in earlier if isinstance(item, Finding)}
    pods = [
        pod
        for pod in facts.node.pods
        if all(map(pod.eni_of, pod.allocation.vpc_addresses))
        if troubled.isdisjoint((str(pod.allocation), *(e.id for e in (pod.eni, pod.eni6) if e)))
    ]
    primary = {eni.id for eni in facts.node.enis if eni.is_primary}
    if facts.nat_changes or troubled & {"the node", *primary}:
        raise Unknown("the host is not as declared, or is changing", "mend that first")
    for pod in pods:
        for address, destination in _probes(facts, pod):
            try:
                found = journey.follow(facts, pod, address, destination)
            except Unknown:
                break  # the pods check tells of namespaces that cannot be found
            leg = found.back or found.out
            by_policy = leg.verdict and leg.verdict.chain.name.startswith(_POLICY_CHAINS)
            if not found.dropped or (leg.dropped and leg.verdict and (by_policy or leg.undecided)):
                continue
            link = facts.again().kernel.links.get(pod.ifindex)
            if not (link and link.up):
                break  # deleted while we looked; its successor of that name could be so too
            where = "outside" if destination in (_OUTSIDE, _OUTSIDE6) else "in"
            rule = found.out.way.rule if found.out.way and not found.back else None
            yield Finding(
                str(pod.allocation),
                f"for a packet to a host {where} the VPC, {found.dropped}"
                + (f"; {rule} chose its way" if rule and not found.out.dropped else ""),
                "remove the rule or route at fault, which is not ours; "
                f"`ipamctl trace {address} {destination}` shows the way",
            )
            break
    yield f"traced {len(pods)} of {len(facts.node.pods)} pods to the VPC and beyond, and back"


def _probes(facts: Facts, pod: WiredPod) -> Iterator[tuple[Address, Address]]:
    for address in pod.allocation.addresses:
        if address.version == 4:
            # The VPC keeps the address after the router's for itself, so it is never a pod's.
            yield address, facts.instance.subnet.gateway + 1
        yield address, _OUTSIDE if address.version == 4 else _OUTSIDE6
