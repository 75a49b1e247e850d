"""Checks that each ENI's security groups let pods talk to the pods of other nodes."""

from ipamd.aws.security_groups import End, SecurityGroups
from ipamd.diagnose.doctor.finding import Finding, Results, Unjudged
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.errors import DENIED, Ec2Error
from ipamd.model import NODE_POOL


def check(node: NodeSnapshot) -> Results:
    """Assumes that other nodes have the same groups. Named pools may be isolated, so skip them."""
    described = node.cloud.require_ec2_enis()
    pods = [pod for pod in node.declared.pods if pod.allocation.pool == NODE_POOL]
    addresses = {e.id: p.allocation.address for p in pods if (e := p.eni_of(p.allocation.address))}
    ends = [End(addresses[e.id], e.id, e.groups) for e in described if e.id in addresses]
    groups, is_limited = SecurityGroups(node.cloud.client, node.instance.vpc_id), False
    for own in ends:
        for side in ("inbound", "outbound"):
            try:
                verdicts = {
                    groups.ruling(own, own, side, protocol, None).verdict
                    for protocol in ("TCP", "UDP")
                }
            except Ec2Error as error:
                denied = "these credentials may not call ec2:DescribeSecurityGroups"
                raise Unknown(
                    denied if error.code == DENIED else error.cause, error.remedy
                ) from None
            is_limited |= verdicts != {"passes"}
            if verdicts == {"dropped"}:
                yield Finding(
                    str(own.eni),
                    f"its security groups ({', '.join(sorted(own.groups))}) have no {side} rule "
                    "for pods with the same groups, so pods on different nodes cannot talk",
                    f"give one of them an {side} rule for that group itself",
                    grace=0,
                )
    if is_limited:
        yield Unjudged("they let pods talk only on some ports; `ipamctl trace` checks one")
    else:
        yield f"those of {len(ends)} ENIs with pods let pods talk between nodes"
