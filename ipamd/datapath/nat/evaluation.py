"""Predicts what all the node's iptables rules, and our nftables table, would do to a packet.

The kernel has no such query, so this module reads the rules and evaluates them. It skips a rule
with a match that it cannot evaluate, and lists that rule in the packet's `undecided`.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from ipaddress import ip_network
from typing import NamedTuple

from ipamd.datapath.family import Ip
from ipamd.datapath.nat import iptables, iptables_text
from ipamd.datapath.nat.rules import Chain, Rules

_ALL_BITS = 0xFFFFFFFF
_TRANSLATIONS = ("SNAT", "MASQUERADE", "DNAT", "REDIRECT")


class Ruleset(NamedTuple):
    """The rules for one family, in one mode of iptables or in our nftables table."""

    mode: str
    text: str
    rules: dict[Chain, list[str]]
    policies: dict[Chain, str]


@dataclass(frozen=True)
class Packet:
    source: Ip
    destination: Ip
    arrives_on: str
    to_host: bool
    state: str = "NEW"  # NEW for a connection's first packet, ESTABLISHED for later ones
    leaves_by: str = ""
    mark: int = 0
    connmark: int = 0
    undecided: tuple[str, ...] = ()


class Verdict(NamedTuple):
    target: str  # ACCEPT, DROP, REJECT, or a NAT target
    mode: str
    chain: Chain
    rule: str | None  # None for the chain's policy
    to: str | None = None

    def __str__(self) -> str:
        what = f"rule '{self.rule}'" if self.rule else f"the {self.chain.name} policy"
        return f"{what} ({self.mode}, table {self.chain.table})"


def read(family: int) -> list[Ruleset]:
    # If the kernel does not support a mode, its output is empty. That is correct: it has no rules.
    return [_parse(mode, iptables.run([f"{mode}-save"]).stdout) for mode in iptables.modes(family)]


def of_table(place: str, family: int, rules: Rules) -> Ruleset:
    """Converts our nftables table to iptables syntax."""
    lines = {c: [iptables_text.line(family, c, rule) for rule in each] for c, each in rules.items()}
    text = "".join(f"{chain.table} {line}\n" for chain, each in lines.items() for line in each)
    return Ruleset(place, text, lines, {})


def follow(rulesets: list[Ruleset], chain: Chain, packet: Packet) -> tuple[Packet, Verdict | None]:
    """Evaluates a built-in chain in each ruleset. The verdict is None if all accept the packet."""
    for ruleset in rulesets:
        packet, verdict = _walk(ruleset, chain, packet)
        policy = ruleset.policies.get(chain, "ACCEPT")
        verdict = verdict or Verdict(policy, ruleset.mode, chain, None)
        if verdict.target != "ACCEPT":
            return packet, verdict
    return packet, None


def _parse(mode: str, text: str) -> Ruleset:
    ruleset, table = Ruleset(mode, text, {}, {}), ""
    for line in text.splitlines():
        if line.startswith("*"):
            table = line[1:]
        elif line.startswith(":"):
            name, policy, *_ = line[1:].split()
            ruleset.rules[Chain(table, name)] = []
            ruleset.policies[Chain(table, name)] = policy
        elif line.startswith("-A "):
            ruleset.rules.setdefault(Chain(table, line.split()[1]), []).append(line)
    return ruleset


def _walk(ruleset: Ruleset, chain: Chain, packet: Packet) -> tuple[Packet, Verdict | None]:
    for line in ruleset.rules.get(chain, ()):
        matches, goto, target, options = _read_rule(line)
        answers = {_matches(*match, packet) for match in matches}
        if False in answers or not target:
            continue
        if None in answers:
            packet = replace(packet, undecided=(*packet.undecided, line))
        elif target == "RETURN":
            break
        elif target in ("ACCEPT", "DROP", "REJECT", *_TRANSLATIONS):
            to = options.get("--to-source") or options.get("--to-destination")
            return packet, Verdict(target, ruleset.mode, chain, line, to)
        elif (inner := Chain(chain.table, target)) in ruleset.rules:
            packet, verdict = _walk(ruleset, inner, packet)
            if verdict or goto:
                return packet, verdict
        else:
            packet = _marked(packet, target, options)
    return packet, None


@cache
def _read_rule(line: str) -> tuple[list[tuple[str, str, bool]], bool, str, dict[str, str]]:
    matches: list[tuple[str, str, bool]] = []
    options = _options(shlex.split(line)[2:])
    module = ""
    for name, value, negated in options:
        module = value if name == "-m" else module
        if (module, name) == ("connmark", "--mark"):
            name = "--connmark"
        if name in ("-j", "-g"):
            return matches, name == "-g", value, {name: value for name, value, _ in options}
        matches.append((name, value, negated))
    return matches, False, "", {}


def _options(words: list[str]) -> Iterator[tuple[str, str, bool]]:
    negated = False
    while words:
        name = words.pop(0)
        if name != "!":
            valued = words and (name == "--comment" or not words[0].startswith(("-", "!")))
            yield name, words.pop(0) if valued else "", negated
        negated = name == "!"


def _matches(name: str, value: str, negated: bool, packet: Packet) -> bool | None:
    match name:
        case "-m" | "--comment" | "--limit-iface-in":
            return True
        case "-s" | "-d":
            address = packet.source if name == "-s" else packet.destination
            try:
                fits = address in ip_network(value, strict=False)
            except ValueError:  # a netmask that is not contiguous
                return None
        case "-i" | "-o":
            link = packet.arrives_on if name == "-i" else packet.leaves_by
            fits = link.startswith(value[:-1]) if value.endswith("+") else link == value
        case "--dst-type" if value == "LOCAL":
            fits = packet.to_host
        case "--ctstate" | "--state":
            fits = packet.state in value.split(",")
        case "--ctstatus" if value == "CONFIRMED":
            fits = packet.state != "NEW"
        case "--mark" | "--connmark":
            wanted, mask = _masked(value)
            fits = (packet.mark if name == "--mark" else packet.connmark) & mask == wanted
        case _:
            return None
    return fits != negated


def _marked(packet: Packet, target: str, options: dict[str, str]) -> Packet:
    if target not in ("MARK", "CONNMARK"):
        return packet
    if "--set-xmark" in options:
        value, mask = _masked(options["--set-xmark"])
        if target == "MARK":
            return replace(packet, mark=packet.mark & ~mask ^ value)
        return replace(packet, connmark=packet.connmark & ~mask ^ value)
    ours, theirs = (int(options.get(name, "0"), 0) for name in ("--nfmask", "--ctmask"))
    if "--restore-mark" in options:
        return replace(packet, mark=packet.mark & ~ours ^ packet.connmark & theirs)
    return replace(packet, connmark=packet.connmark & ~theirs ^ packet.mark & ours)


def _masked(text: str) -> tuple[int, int]:
    value, _, mask = text.partition("/")
    return int(value, 0), int(mask, 0) if mask else _ALL_BITS
