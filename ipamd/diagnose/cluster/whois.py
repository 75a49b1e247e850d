"""`ipamctl whois` for a cluster. It asks every node, since an address moves between nodes."""

from typing import Any

from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster, Pace, Question
from ipamd.diagnose.times import Span, as_text
from ipamd.errors import Problem
from ipamd.model import Address


def on_nodes(
    cluster: Cluster, nodes: list[Node], address: Address, span: Span | None, pace: Pace
) -> dict[str, Any]:
    words = ["whois", str(address), *([f"--at={span}"] if span else [])]
    answers = cluster.ask_all([Question(node, words) for node in nodes], pace)
    holders, silent, beginnings = [], [], []
    for node, answer in zip(nodes, answers, strict=True):
        if isinstance(answer, Problem):
            silent.append({"node": node.name, "why": str(answer)})
        else:
            holders += [{"node": node.name, **holder} for holder in answer["holders"]]
            beginnings.append(answer["history_since"])
    return {
        "address": str(address),
        "at": span and {"from": as_text(span.first), "to": as_text(span.last)},
        "holders": sorted(holders, key=lambda holder: holder["since"], reverse=True),
        "history_since": max(beginnings, default=None),  # every node's history covers from here
        "nodes": len(nodes),
        "no_answer": silent,
    }
