"""`ipamctl cluster doctor`: doctor on every node, with the findings grouped by their cause."""

import re
from collections.abc import Sequence
from typing import Any

from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster, Pace, Question
from ipamd.errors import Problem

Json = dict[str, Any]

# The same cause names other things on each node: IDs, links, addresses, pods and numbers. The IDs
# of subnets and security groups stay, because nodes share those, and each needs its own remedy.
_PARTICULAR = re.compile(
    r"(?P<shared>\b(?:subnet|sg)-[0-9a-f]+)"
    r"|\b(?:eni|i)-[0-9a-f]+|\b[a-z]{1,4}[0-9a-f]{11}\b|\baws-node-\w+"
    r"|[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){2,}|\d+"
)


def of_cluster(cluster: Cluster, selector: str, pace: Pace) -> Json:
    nodes = cluster.nodes(selector)
    answers = cluster.ask_all([Question(node, ["doctor"]) for node in nodes], pace, digest)
    return document(nodes, answers)


def digest(result: Json) -> Json:
    unexamined = [c for c in result["checks"] if c["state"] in ("skipped", "unknown")]
    return {"findings": result["findings"], "unexamined": unexamined}


def document(nodes: Sequence[Node], answers: Sequence[Json | Problem]) -> Json:
    """A node that does not answer is a finding, since nothing shows that it is healthy."""
    causes: dict[tuple[str, str], Json] = {}
    unexamined: dict[str, Json] = {}
    for node, answer in zip(nodes, answers, strict=True):
        if isinstance(answer, Problem):
            answer = {"findings": [_silence(answer)], "unexamined": []}
        for finding in answer["findings"]:
            example = {key: finding[key] for key in ("check", "cause", "remedy")}
            kind = finding["check"], _PARTICULAR.sub(lambda m: m["shared"] or "", finding["cause"])
            group = causes.setdefault(kind, example | {"nodes": {}, "findings": []})
            group["nodes"][node.name] = None
            group["findings"].append({"node": node.name, **finding})
        for check in answer["unexamined"]:
            example = {"check": check["name"], "why": "; ".join(check["notes"]), "nodes": []}
            unexamined.setdefault(check["name"], example)["nodes"].append(node.name)
    groups = [group | {"nodes": list(group["nodes"])} for group in causes.values()]
    return {
        "healthy": not groups,
        "nodes": len(nodes),
        "nodes_with_findings": len({name for group in groups for name in group["nodes"]}),
        "causes": sorted(groups, key=lambda group: -len(group["nodes"])),
        "unexamined": list(unexamined.values()),
    }


def _silence(problem: Problem) -> Json:
    return {
        "check": "answer",
        "subject": "the node",
        "cause": problem.cause,
        "remedy": problem.remedy,
        "pods": [],
        "fixable": False,
    }
