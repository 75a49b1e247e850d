"""Ten steady pods on an m5.4xlarge: the addresses kept spare, and the EC2 calls made."""

import time

from ipamd.lab.client import Lab, LabSpec
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, progress

_PODS = 10
_SETTLE_SECONDS = 90


def run(options: Options) -> list[Figure]:
    quiet_seconds = 10 if options.short else 120
    spec = LabSpec(nodes=0, instance_type="m5.4xlarge", ec2_latency="realistic", seed=options.seed)
    with Lab.up(spec) as lab:
        # The leak sweep runs about once an hour, and not in a node's first six minutes.
        both = lab.add_node(), lab.add_node(env={"WARM_ENI_TARGET": "1"})
        failed = sum(
            bool(pod.error)
            for node in both
            for pod in lab.pod_add(node.name, *(f"pod-{n}" for n in range(_PODS)))
        )
        progress(f"{_SETTLE_SECONDS} s to settle, then {quiet_seconds} s of watching")
        time.sleep(_SETTLE_SECONDS)
        lab.reset_calls()
        time.sleep(quiet_seconds)
        calls = sum(lab.calls().values())
        default, by_eni = (len(nodes.held(lab, node)) - _PODS for node in both)
    return [
        Figure("spare addresses, default", default),
        Figure("spare addresses, WARM_ENI_TARGET=1", by_eni),
        Figure("default against WARM_ENI_TARGET=1", default / by_eni, "x", 0.2),
        Figure(f"EC2 calls in {quiet_seconds} quiet seconds", calls, "", 0),
        Figure("failed ADDs", failed, "", 0),
    ]
