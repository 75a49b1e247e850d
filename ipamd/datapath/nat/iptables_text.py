"""Formats a rule exactly as `iptables -S` prints it."""

from typing import assert_never

from ipamd.datapath.nat import rules
from ipamd.datapath.nat.rules import Action, Chain, Is, Match, Rule, Verdict

_CONDITIONS = {
    Is.NEW: "-m conntrack --ctstate NEW",
    Is.FIRST_PACKET: "-m conntrack ! --ctstatus CONFIRMED",
    Is.INVALID: "-m conntrack --ctstate INVALID",
    Is.TRANSLATED: "-m conntrack --ctstate SNAT,DNAT",
    Is.FOR_THIS_LINK: "-m addrtype --dst-type LOCAL --limit-iface-in",
    Is.NOT_FOR_NODE: "-m addrtype ! --dst-type LOCAL",
}
_PORTS = {"prng": " --random-fully", "hashrandom": " --random", "none": ""}
_UNREACHABLE = {4: "icmp-port-unreachable", 6: "icmp6-port-unreachable"}


def line(family: int, chain: Chain, rule: Rule) -> str:
    matches = [_match(match) for match in rule.matches]
    words = [
        f"-A {chain.name}",
        *(text for text in matches if not text.startswith("-m ")),
        f'-m comment --comment "{rule.comment}"',
        *(text for text in matches if text.startswith("-m ")),
    ]
    if rule.action:
        words.append(f"-j {_target(family, rule.action)}")
    return " ".join(words)


def _match(match: Match) -> str:
    match match:
        case Is():
            return _CONDITIONS[match]
        case rules.Source(network):
            return f"-s {network}"
        case rules.Destination(network):
            return f"-d {network}"
        case rules.ArrivesOn(link):
            return f"-i {link}"
        case rules.LeavesBy(link, negated):
            return f"{'! ' * negated}-o {link}"
        case rules.HasMark(mark):
            return f"-m mark --mark {mark}"
        case rules.HasConnmark(mark):
            return f"-m connmark --mark {mark}"
        case rules.ReplyAs(address):
            return f"-m conntrack --ctstate DNAT --ctorigdst {address} --ctdir REPLY"
        case rules.SentAs(address):
            return f"-m conntrack --ctstate SNAT --ctrepldst {address} --ctdir ORIGINAL"
    assert_never(match)


def _target(family: int, action: Action) -> str:
    match action:
        case Verdict.REJECT:
            return f"REJECT --reject-with {_UNREACHABLE[family]}"
        case Verdict():
            return action.name
        case rules.Jump(chain):
            return chain.name
        case rules.SetMark(mark):
            return f"MARK --set-xmark {mark}"
        case rules.SetConnmark(mark):
            return f"CONNMARK --set-xmark {mark}"
        case rules.Snat(address, ports):
            return f"SNAT --to-source {address}{_PORTS[ports]}"
    assert_never(action)
