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

    def passes(self, source, destination, protocol, port, dialled=None):
        """Of a packet that conntrack knows. `dialled` is its destination and port before DNAT."""
        family = ip_address(source).version
        views = {"translated": (destination, port), "dialled": dialled or (destination, port)}

        def key(which, view="translated"):
            packet = {
                "source": ip_address(source).packed,
                "destination": ip_address(views[view][0]).packed,
                "protocol": bytes([PROTOCOLS[protocol], 0, 0, 0]),
                "port": views[view][1].to_bytes(2, "big") + bytes(2),
            }
            return b"".join(packet[field] for field in which.key)

        def holds(which, view="translated"):
            found, elements = key(which, view), self.sets[which]
            if which.kind == "ranges":
                return which.family == family and any(a <= found <= z for a, z in elements)
            return which.family == family and found in elements

        def verdict(chain):
            """None if the packet returns from the chain."""
            for rule in self.chains[chain]:
                if (
                    rule.view in views
                    and not rule.log
                    and (not rule.within or holds(rule.within, rule.view))
                    and rule.protocol in (0, PROTOCOLS[protocol])
                    and (not rule.ports or rule.ports[0] <= views[rule.view][1] <= rule.ports[1])
                    and (found := verdict(rule.jump) if rule.jump else not rule.drop) is not None
                ):
                    return found
            return None

        maps = (ruleset.CHAIN_OF[direction][family] for direction in ("egress", "ingress"))
        return all(verdict(self.sets[each][key(each)]) for each in maps if holds(each))

    def _rules(self):
        return (rule for rules in self.chains.values() for rule in rules)
