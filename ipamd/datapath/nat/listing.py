"""Lists all the node's iptables rules, whoever wrote them."""

from typing import NamedTuple

from ipamd.datapath.nat import iptables, iptables_text
from ipamd.datapath.nat.rules import Chain, Rules


class Ruleset(NamedTuple):
    """The rules for one family, in one mode of iptables or in our nftables table."""

    mode: str
    text: str
    rules: dict[Chain, list[str]]
    policies: dict[Chain, str]


def read(family: int) -> list[Ruleset]:
    # If the kernel does not support a mode, its output is empty. That is correct: it has no rules.
    return [_parse(mode, iptables.run([f"{mode}-save"]).stdout) for mode in iptables.modes(family)]


def of_table(place: str, family: int, rules: Rules) -> Ruleset:
    """Converts our nftables table to iptables syntax."""
    lines = {c: [iptables_text.line(family, c, rule) for rule in each] for c, each in rules.items()}
    text = "".join(f"{chain.table} {line}\n" for chain, each in lines.items() for line in each)
    return Ruleset(place, text, lines, {})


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
