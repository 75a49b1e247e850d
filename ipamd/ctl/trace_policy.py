"""What `ipamctl trace` says of NetworkPolicy. The daemon is asked, since it knows both ends."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cni import grpc
from ipamd.ctl.facts import Facts
from ipamd.ctl.output import wrapped
from ipamd.errors import Problem, some
from ipamd.model import Address
from ipamd.policy.api import LAST_PORT

Ruling = dict[str, Any]

_PORT = re.compile(r"(?:(TCP|UDP|SCTP)[/:])?([0-9]{1,5})(?(1)|(?:/(TCP|UDP|SCTP))?)")
_POLICIES_NAMED = 5


class Service(NamedTuple):
    protocol: str
    port: int

    def __str__(self) -> str:
        return f"{self.port}/{self.protocol}"


def read_port(text: str) -> Service:
    match = _PORT.fullmatch(text.strip().upper())
    if not match or not 0 < int(match[2]) <= LAST_PORT:
        raise Problem(
            f"{text[:40]!r} is not a port",
            f"give 1 to {LAST_PORT}, and a protocol unless it is TCP: 80, 53/udp or 9000/sctp",
        )
    return Service(match[1] or match[3] or "TCP", int(match[2]))


def rulings(facts: Facts, source: Address, destination: Address, service: Service) -> list[Ruling]:
    if not facts.settings.network_policy:
        return []
    question = {"source": str(source), "destination": str(destination), **service._asdict()}
    request = grpc.encode(1, json.dumps(question).encode())
    try:
        reply = grpc.call(grpc.SOCKET_PATH, b"/routedeni.v1.Ipamd/Explain", request, timeout=5)
    except OSError as error:
        raise Problem(
            f"ipamd, which knows the policies, does not answer ({error.strerror or error})",
            "start it, or trace without a port; its last rules stay in force meanwhile",
        ) from None
    answer = json.loads(grpc.decode(reply)[1][1])
    if "cause" in answer:
        raise Problem(answer["cause"], answer["remedy"])
    return list(answer["rulings"])


def denial(found: Iterable[Ruling]) -> str | None:
    return next((_sentence(ruling) for ruling in found if not ruling["allowed"]), None)


def lines(trace: dict[str, Any]) -> Iterator[str]:
    if trace["policy"]:
        yield ""
        yield f"NetworkPolicy, for {trace['port']}"
        for ruling in trace["policy"]:
            yield from wrapped(_sentence(ruling), "  ", "    ")
    elif trace["policy_enforced"]:
        yield ""
        yield (
            "NetworkPolicy goes by the real destination: trace to that."
            if trace["port"]
            else "NetworkPolicy is not checked without a port."
        )
    elif trace["port"]:
        yield ""
        yield "routed-eni enforces no NetworkPolicy here: IPAMD_NETWORK_POLICY is off."


def _sentence(ruling: Ruling) -> str:
    way = "egress from" if ruling["direction"] == "egress" else "ingress to"
    what = f"{way} {ruling['pod']}{'' if ruling['local'] else ' (on another node)'}"
    policies = ruling["policies"]
    names = some(policies, _POLICIES_NAMED)
    if not ruling["isolated"]:
        return f"{what} is open: no policy selects the pod"
    if ruling["allowed"]:
        return f"{what} is allowed by {names}"
    if policies:
        return f"{what} is denied: it is isolated by {names}, and no rule there allows this"
    return f"{what} is denied: no policy allows it, and the mode is strict or the pod unknown"
