"""A model of the table: applies the compiler's changes, and refuses what the kernel would."""

from ipaddress import ip_address

from ipamd.policy import ruleset
from ipamd.policy.api import PROTOCOLS


class Table:
    def __init__(self):
        self.sets = {each: {} for each in ruleset.FIXED}
        self.chains = {}

    def apply(self, change):
        for each in change.new_sets:
            assert each not in self.sets
            self.sets[each] = {}
        for name, rules in change.new_chains:
            assert name not in self.chains
            assert all(not rule.jump or rule.jump in self.chains for rule in rules)
            assert all(not rule.within or rule.within in self.sets for rule in rules)
            self.chains[name] = rules
        for each, keys in change.removed.items():
            for key in keys:
                del self.sets[each][key]
        for each, keys in (*change.added.items(), *change.ranges.items()):
            for key in keys:
                assert key not in self.sets[each]
                self.sets[each][key] = None
        for each, chains in change.mapped.items():
            assert self.sets[each].keys().isdisjoint(chains)
            self.sets[each] |= chains
        for name, _ in change.old_chains:
            del self.chains[name]
            assert all(rule.jump != name for rule in self._rules())
            assert all(name not in elements.values() for elements in self.sets.values())
        for each in change.old_sets:
            del self.sets[each]
            assert all(rule.within != each for rule in self._rules())

    def passes(self, source, destination, protocol, port):
        family = ip_address(source).version
        packet = {
            "source": ip_address(source).packed,
            "destination": ip_address(destination).packed,
            "port": port.to_bytes(2, "big") + bytes(2),
        }

        def holds(which):
            key, elements = b"".join(packet[field] for field in which.key), self.sets[which]
            if which.kind == "ranges":
                return which.family == family and any(a <= key <= z for a, z in elements)
            return which.family == family and key in elements

        def accepts(chain):
            return any(
                (not rule.within or holds(rule.within))
                and rule.protocol in (0, PROTOCOLS[protocol])
                and (not rule.ports or rule.ports[0] <= port <= rule.ports[1])
                and (not rule.jump or accepts(rule.jump))
                for rule in self.chains[chain]
            )

        return holds(ruleset.HAIRPINS[family]) or all(
            accepts(self.sets[ruleset.CHAIN_OF[direction][family]][packet[own]])
            for direction, own in (("egress", "source"), ("ingress", "destination"))
            if holds(ruleset.ISOLATED[direction][family])
        )

    def _rules(self):
        return (rule for rules in self.chains.values() for rule in rules)
