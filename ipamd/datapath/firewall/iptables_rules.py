"""Evaluates the rules of iptables, from the text that `iptables-save` prints."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from ipamd.datapath.family import Ip, Network
from ipamd.datapath.firewall.chains import BaseChain, Rule
from ipamd.datapath.firewall.host import Host
from ipamd.datapath.firewall.ipsets import Ipsets
from ipamd.datapath.firewall.packet import Action, Packet, RuleName, Step
from ipamd.datapath.nat.listing import Ruleset
from ipamd.datapath.nat.rules import Chain

_PRIORITIES = {"raw": -300, "mangle": -150, "nat": 0, "filter": 0, "security": 50}
_PROTOCOLS = {"tcp": 6, "udp": 17, "sctp": 132}
_TCP_FLAGS = {"FIN": 1, "SYN": 2, "RST": 4, "PSH": 8, "ACK": 16, "URG": 32, "ALL": 63, "NONE": 0}
_VERDICTS = {
    "ACCEPT": Action.ACCEPT,
    "RETURN": Action.RETURN,
    "DROP": Action.DROP,
    "REJECT": Action.DROP,
}
# These targets change nothing that decides a packet's way.
_HARMLESS = (
    *("", "LOG", "NFLOG", "TRACE", "AUDIT", "SET", "CT", "CHECKSUM", "CLASSIFY", "TCPMSS"),
    *("SECMARK", "CONNSECMARK", "TEE", "IDLETIMER", "RATEEST"),
)
# These options test nothing. Those of `statistic` choose at random, which is handled separately.
_NO_TEST = (
    *("-m", "--comment", "--nfacct-name", "--limit-iface-in", "--mode", "--probability"),
    *("--every", "--packet", "--name", "--rsource", "--rdest", "--mask", "--set", "--invert"),
    *("--validmark", "--loose", "--accept-local"),
)
# 10.0.0.7:80, [fd00::7]:80, fd00::7 or :80. A range has a "-", and is not matched.
_TARGET = re.compile(r"(?:\[(.+)\]|([\d.]*))(?::(\d+))?|([\da-f:]+)")


class _Parsed(NamedTuple):
    tests: list[tuple[str, str, bool]]  # the option, its value, and whether it is negated
    modules: dict[str, str]  # each module with an empty value, and all options of the matches
    jump: str  # "-j", "-g", or empty
    target: str
    options: dict[str, str]


class Iptables:
    """One mode's rules for one family."""

    def __init__(self, ruleset: Ruleset, host: Host, ipsets: Ipsets) -> None:
        self._ruleset, self._host, self._ipsets = ruleset, host, ipsets
        self._rules, self._rules_for = cache(self._read_rules), cache(self._select_rules)

    def base_chains(self, hook: str) -> Iterator[BaseChain]:
        for table, priority in _PRIORITIES.items():
            chain = Chain(table, hook)
            policy = self._ruleset.policies.get(chain)
            if policy and (policy == "DROP" or self._ruleset.rules[chain]):
                name = RuleName(self._ruleset.mode, table, hook)
                rules = partial(self._rules_for, table)
                yield BaseChain(priority, table == "nat", name, policy == "DROP", rules)

    def _select_rules(self, table: str, chain: str, destination: Ip) -> list[Rule]:
        """kube-proxy has a rule for each Service, and nearly all are for other destinations."""
        rules = self._rules(table, chain)
        return [rule for only_to, rule in rules if only_to is None or destination in only_to]

    def _read_rules(self, table: str, chain: str) -> list[tuple[Network | None, Rule]]:
        found = []
        for line in self._ruleset.rules.get(Chain(table, chain), ()):
            name, parsed = RuleName(self._ruleset.mode, table, chain, line), _parse(line)
            to = (text for option, text, negated in parsed.tests if option == "-d" and not negated)
            rule = Rule(name, partial(self._steps, name, parsed))
            found.append((next(map(_network, to), None), rule))
        return found

    def _steps(self, name: RuleName, rule: _Parsed, packet: Packet) -> Iterator[Step]:
        is_certain = True
        for option, value, negated in rule.tests:
            fits = self._fits(rule, option, value, packet)
            if fits is None:
                is_certain = False
            elif fits == negated:
                yield Step(packet)
                return
        if not is_certain or "statistic" in rule.modules:
            yield Step(packet)
        yield self._apply(name.table, rule, packet if is_certain else packet.assuming(name))

    def _fits(self, rule: _Parsed, option: str, value: str, packet: Packet) -> bool | None:
        """None if it cannot be known."""
        header = packet.header
        match option:
            case "-s" | "-d":
                return _is_in(header.source if option == "-s" else header.destination, value)
            case "--src-range" | "--dst-range":
                address = header.source if option == "--src-range" else header.destination
                first, _, last = value.partition("-")
                return int(ip_address(first)) <= int(address) <= int(ip_address(last or first))
            case "-i" | "-o":
                link = packet.arrives_on if option == "-i" else packet.leaves_by
                name = link.name if link else ""
                return name.startswith(value[:-1]) if value.endswith("+") else name == value
            case "-p":
                return value in ("all", str(packet.protocol)) or (
                    _PROTOCOLS.get(value) == packet.protocol
                )
            case "-f":
                return False
            case "--dport" | "--dports":
                return _has_port(header.port, value)
            case "--sport" | "--sports":
                return _has_port(header.source_port, value)
            case "--tcp-flags" if packet.tcp_flags is not None:
                mask, wanted = (
                    sum(map(_TCP_FLAGS.__getitem__, f.split(","))) for f in value.split()
                )
                return packet.tcp_flags & mask == wanted
            case "--dst-type" | "--src-type":
                address = header.source if option == "--src-type" else header.destination
                link = packet.arrives_on if "--limit-iface-in" in rule.modules else None
                kind = "LOCAL" if self._host.is_local(address, link) else "UNICAST"
                return kind in value.split(",")
            case "--pkt-type":
                return value == "unicast"
            case "--mark":
                wanted, mask = _masked(value)
                return packet.mark & mask == wanted
            case "--match-set":
                name, _, sides = value.rpartition(" ")
                return self._ipsets.contains(name, sides, packet)
            case "rpfilter":
                return self._host.routes_back(packet) and "--invert" not in rule.modules
        return _fits_connection(option, value, packet) if packet.is_tracked else None

    def _apply(self, table: str, rule: _Parsed, packet: Packet) -> Step:
        target, options = rule.target, rule.options
        if Chain(table, target) in self._ruleset.rules:
            return Step(packet, Action.GOTO if rule.jump == "-g" else Action.JUMP, target)
        if target in _VERDICTS:
            return Step(packet, _VERDICTS[target])
        if target in ("MARK", "CONNMARK"):
            return Step(_marked(packet, target, options))
        if target in _HARMLESS and "--notrack" not in options:
            return Step(packet)
        if target == "MASQUERADE" and (address := self._host.masquerade_address(packet)):
            return Step(packet.with_snat(address), Action.TRANSLATE)
        # With SNAT, the first address of a range stands for all, and the port does not matter.
        to = options.get("--to-destination") or options.get("--to-source", "").partition("-")[0]
        if target in ("DNAT", "SNAT") and (found := _TARGET.fullmatch(to)):
            text, port = found[1] or found[2] or found[4], int(found[3] or 0)
            if target == "DNAT":
                address = ip_address(text or packet.header.destination)
                return Step(packet.with_dnat(address, port), Action.TRANSLATE)
            return Step(
                packet.with_snat(ip_address(text or packet.header.source)), Action.TRANSLATE
            )
        return Step(packet, Action.UNKNOWN)


def _fits_connection(option: str, value: str, packet: Packet) -> bool | None:
    original, reply = packet.original, packet.translated.reversed()
    match option:
        case "--ctstate" | "--state":
            states = {"SNAT": packet.has_snat, "DNAT": packet.has_dnat}
            states |= {"NEW": packet.is_first, "ESTABLISHED": not packet.is_first}
            return any(map(states.get, value.split(",")))
        case "--ctstatus" if value in ("CONFIRMED", "SEEN_REPLY"):
            return not packet.is_first
        case "--ctdir":
            return packet.is_reply == (value == "REPLY")
        case "--ctorigsrc" | "--ctreplsrc":
            return _is_in((original if "orig" in option else reply).source, value)
        case "--ctorigdst" | "--ctrepldst":
            return _is_in((original if "orig" in option else reply).destination, value)
        case "--ctorigdstport":
            return _has_port(original.port, value)
        case "--connmark":
            wanted, mask = _masked(value)
            return packet.connmark & mask == wanted
    return None


def _parse(line: str) -> _Parsed:
    tests: list[tuple[str, str, bool]] = []
    modules: dict[str, str] = {}
    try:
        options = _options(shlex.split(line)[2:])
    except ValueError:  # a line break in a comment has cut the line
        return _Parsed([("unreadable", "", False)], {}, "-j", "unreadable", {})
    module = ""
    for name, value, negated in options:
        if name in ("-j", "-g"):
            # What `options` has not yielded yet are the options of the target.
            return _Parsed(tests, modules, name, value, {name: value for name, value, _ in options})
        module = value if name == "-m" else module
        modules[module if name == "-m" else name] = ""
        if (module, name) == ("connmark", "--mark"):
            tests.append(("--connmark", value, negated))
        elif name == "-m" and module in ("rpfilter", "socket"):  # they need no option to test
            tests.append((module, "", False))
        elif name not in _NO_TEST:
            tests.append((name, value, negated))
    return _Parsed(tests, modules, "", "", {})


def _options(words: list[str]) -> Iterator[tuple[str, str, bool]]:
    """An option's values are joined with spaces."""
    negated = False
    while words:
        name = words.pop(0)
        if name != "!":
            values = [words.pop(0)] if words and name in ("--comment", "--log-prefix") else []
            while words and not words[0].startswith(("-", "!")):
                values.append(words.pop(0))
            yield name, " ".join(values), negated
        negated = name == "!"


@cache
def _network(text: str) -> Network | None:
    try:
        return ip_network(text, strict=False)
    except ValueError:  # a netmask that is not contiguous
        return None


def _is_in(address: Ip, text: str) -> bool | None:
    network = _network(text)
    return None if network is None else address in network


def _has_port(port: int | None, text: str) -> bool | None:
    if port is None:
        return None
    ranges = (each.split(":") for each in text.split(","))
    return any(int(each[0]) <= port <= int(each[-1]) for each in ranges)


def _marked(packet: Packet, target: str, options: dict[str, str]) -> Packet:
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
    return int(value, 0), int(mask, 0) if mask else 0xFFFFFFFF
