"""`ipamctl flows`: the connections that policies have denied or allowed on this node."""

import json
import time
from collections.abc import Callable, Iterator
from ipaddress import ip_address
from typing import Annotated, Any

import typer

from ipamd.ctl import where
from ipamd.ctl.output import Format, Output, coloured, note, show, wrapped
from ipamd.ctl.where import SYSTEM, Where
from ipamd.diagnose import daemon
from ipamd.errors import Problem, some

Flow = dict[str, Any]

app = typer.Typer()

_POLL_SECONDS = 0.5
_ENDS = ("source", "destination")


@app.command(epilog="Example: ipamctl flows shop/db --follow")
def flows(
    pod: Annotated[
        str | None, typer.Argument(help="NAME, NAMESPACE/NAME or an address, at either end.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing. JSON is then a line for each.")
    ] = False,
    denied: Annotated[bool, typer.Option("--denied", help="Leave out allowed ones.")] = False,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Show the connections that policies denied. With IPAMD_POLICY_LOG=all, also allowed ones."""
    end = None if pod is None else _normalised(pod)

    def is_wanted(flow: Flow) -> bool:
        return not (denied and flow["verdict"] == "allowed") and (not end or _has_end(flow, end))

    if follow and (node or kubeconfig or context):
        raise typer.BadParameter("--follow works only on the node; run it with `kubectl exec`")
    if follow:
        _follow(daemon.flows(), is_wanted, output)
    place = Where(node, kubeconfig, context, namespace)
    found = list(filter(is_wanted, place.answer(lambda: daemon.flows()["flows"], "flows")))
    nothing = wrapped(f"ipamd has logged no such connection{f' of {end}' if end else ''} lately.")
    show(output, found, [line for flow in found for line in _lines(flow)] or nothing)


def _follow(answer: dict[str, Any], is_wanted: Callable[[Flow], bool], output: Format) -> None:
    is_away = False
    while True:
        for flow in filter(is_wanted, answer["flows"]):
            text = json.dumps(flow) if output is Format.JSON else "\n".join(_lines(flow))
            print(text, flush=True)
        time.sleep(_POLL_SECONDS)
        try:
            answer, is_away = daemon.flows(answer["cursor"]), False
        except Problem as problem:  # go on while the daemon restarts
            if not is_away:
                note(f"{problem.cause}; waiting for it")
            answer, is_away = answer | {"flows": []}, True


def _normalised(text: str) -> str:
    try:
        return str(ip_address(text.strip()))
    except ValueError:
        return text.strip()


def _has_end(flow: Flow, name: str) -> bool:
    pods = [flow[f"{end}_pod"] or "" for end in _ENDS]
    return name in (*(flow[end] for end in _ENDS), *pods, *(p.partition("/")[2] for p in pods))


def _lines(flow: Flow) -> Iterator[str]:
    source, destination = (
        f"{flow[f'{end}_pod']} ({flow[end]})" if flow[f"{end}_pod"] else flow[end] for end in _ENDS
    )
    port = flow["protocol"] if flow["port"] is None else f"{flow['port']}/{flow['protocol']}"
    verdict = "audited" if flow["audit"] else flow["verdict"]
    start = f"{flow['time'][11:19]} {verdict:<8}"
    first, *rest = wrapped(f"{source} -> {destination} {port}", start)
    colour = {"allowed": "green", "denied": "red", "audited": "yellow"}[verdict]
    yield first.replace(verdict, coloured(verdict, colour), 1)
    yield from rest
    yield from wrapped(f"{flow['direction']}, {_reason(flow)}", " " * len(start))


def _reason(flow: Flow) -> str:
    tier, policies = flow["tier"], some(flow["policies"])
    if tier == "source-check":
        return "the source address is not the pod's"
    if tier == "default":
        return (
            f"tier default: {'no rule decides' if flow['verdict'] == 'allowed' else 'strict mode'}"
        )
    if tier == "network-policy" and flow["verdict"] == "denied":
        return f"tier {tier}: isolated by {policies or 'any policy, since the pod is unknown'}"
    return f"tier {tier}: {policies}" + (f", rule {flow['rule']!r}" if flow["rule"] else "")
