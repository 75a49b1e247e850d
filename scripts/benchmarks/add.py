"""One node: a warm ADD and a DEL, beside Debian's ptp with host-local and a bare interpreter."""

from ipamd.lab.client import Lab, LabSpec
from scripts.benchmarks import add_crowd, nodes
from scripts.benchmarks.figures import Figure, Options, median, percentile, progress

_LABELS = {"ours": "aws-cni", "whole": "the whole configuration", "ptp": "ptp + host-local"}


def run(options: Options) -> list[Figure]:
    figures = []
    parts = (
        one_pod,
        add_crowd.at_once,
        add_crowd.crowded,
        add_crowd.restart,
    )
    for part in parts:
        progress(part.__doc__ or "")
        with Lab.up(LabSpec(nodes=0, instance_type="m5.4xlarge", seed=options.seed)) as lab:
            figures += part(lab, options)
    return figures


def one_pod(lab: Lab, options: Options) -> list[Figure]:
    """One pod at a time."""
    rounds = 12 if options.short else 300
    node = nodes.for_timing(lab)
    samples = nodes.stopwatch(lab, node, "interleaved", rounds, options.seed)
    memory = nodes.resident_mib(lab, node)
    lab.remove_node(node.name)
    both = nodes.for_timing(lab, {"ENABLE_IPv6": "true"})
    dual = nodes.stopwatch(lab, both, "interleaved", rounds // 3, options.seed)

    figures = []
    for command in ("ADD", "DEL"):
        for name, label in _LABELS.items():
            values = samples[f"{name} {command}"]
            figures.append(Figure(f"{command}, {label}, median", median(values), "ms"))
            figures.append(Figure(f"{command}, {label}, 99th", percentile(values, 99), "ms"))
    middle = {name: median(values) for name, values in samples.items()}
    add, ptp, bare = middle["ours ADD"], middle["ptp ADD"], middle["bare ADD"]
    dual_add = median(dual["ours ADD"])
    return [
        *figures,
        Figure("bare interpreter, median", bare, "ms"),
        Figure("bare interpreter, 99th", percentile(samples["bare ADD"], 99), "ms"),
        Figure("ADD against ptp + host-local", add / ptp, "x", 1.15),
        Figure("ADD against the interpreter", add / bare, "x", 1.3),
        Figure("the whole configuration against ptp", middle["whole ADD"] / ptp, "x", 1.7),
        Figure(
            "dual-stack ADD against the interpreter", dual_add / median(dual["bare ADD"]), "x", 1.6
        ),
        Figure("DEL against ptp + host-local", middle["ours DEL"] / middle["ptp DEL"], "x", 0.33),
        Figure("daemon's resident memory", memory, "MiB", 92),
    ]
