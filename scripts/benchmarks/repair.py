"""How long a pod on a secondary ENI is without traffic after others damage the host's network."""

import time

from ipamd.lab.client import INTERNET_ADDRESS, PEER_ADDRESS, Lab, LabSpec
from scripts.benchmarks.figures import Figure, Options, wait_for

_ROUTING = ("ip rule flush", "ip route flush table 2", "ip link set ens6 down")


def run(options: Options) -> list[Figure]:
    with Lab.up(LabSpec(nodes=1, instance_type="t3.small", env={"WARM_ENI_TARGET": "0"})) as lab:
        [node] = lab.nodes
        lab.pod_add(node, "a", "b", "c")
        [pod] = lab.pod_add(node, "far")
        target = f"{node}/far"

        def works() -> bool:
            assert pod.address
            inward = lab.connect("peer", target, pod.address, timeout=0.1) == PEER_ADDRESS
            return inward and bool(lab.connect(target, "internet", INTERNET_ADDRESS, timeout=0.1))

        def outage(damage: str) -> float:
            began = time.monotonic()
            lab.run(node, damage.split()).check_returncode()
            wait_for(works, 120, every=0.01)
            return time.monotonic() - began

        rounds = 1 if options.short else 3
        routing = max(outage(damage) for damage in _ROUTING * rounds)
        # Every flush but the first comes just after a periodic check, which is the worst case.
        iptables = max(outage("iptables -t nat -F") for _ in range(rounds))
        lab.daemon_stop(node)
        lab.daemon_start(node, {"IPAMD_NAT_BACKEND": "nftables"})
        nftables = max(outage("nft flush ruleset") for _ in range(rounds))
    return [
        Figure("rules, routes or a link, longest", routing, "s", 2),
        Figure("NAT, longest", iptables, "s", 30),
        Figure("NAT in nftables, longest", nftables, "s", 2),
    ]
