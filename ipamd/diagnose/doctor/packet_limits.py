"""Checks the limits beyond which a node loses packets: conntrack, and EC2's network allowances."""

import time

from ipamd.datapath import allowances, conntrack
from ipamd.datapath.allowances import Allowances
from ipamd.diagnose.doctor.finding import Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot

_WATCH_SECONDS = 1.0
_LARGER = "use a larger instance type, or spread the busiest pods over more nodes"
_REMEDIES = {
    "conntrack": f"let pods reuse their connections, or {_LARGER}",
    "linklocal": "cache DNS answers on the node, and find the pods that poll instance metadata",
}


def check(node: NodeSnapshot) -> Results:
    if fill := conntrack.fill():
        if fill.is_nearly_full:
            yield Finding(
                "the node",
                f"the conntrack table has over 90% of its {fill.limit} entries in use; when it is "
                "full, new connections are dropped",
                "raise net.netfilter.nf_conntrack_max, or conntrack.maxPerCore of kube-proxy, "
                "which sets it; `conntrack -L` shows who opens the connections",
                grace=0,
            )
        yield f"conntrack has {fill.entries} of {fill.limit} entries"
    before = after = allowances.read(node.attached_enis, node.kernel)
    if any(any(reading.exceeded.values()) for reading in before.values()):
        time.sleep(_WATCH_SECONDS)
        after = allowances.read(node.attached_enis, node.kernel)
    yield from judge(before, after)


def judge(before: dict[str, Allowances], after: dict[str, Allowances]) -> Results:
    """Nearly every instance has had a short burst, so only a rising counter is a fault."""
    earlier = set()
    for eni, reading in after.items():
        for name, packets in reading.exceeded.items():
            if packets > before.get(eni, reading).exceeded.get(name, packets):
                cause = f"{name}_allowance_exceeded is rising, so EC2 queues or drops packets"
                yield Finding(eni, cause, _REMEDIES.get(name, _LARGER))
            elif packets:
                earlier.add(name)
    if not after:
        yield "no link has the ENA driver's allowance counters"
    elif earlier:
        yield f"EC2's allowances were exceeded earlier, not now: {', '.join(sorted(earlier))}"
    else:
        yield "no allowance of EC2 has been exceeded"
