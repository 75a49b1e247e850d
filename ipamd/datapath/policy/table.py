"""Changes the nftables table that enforces policies, always in one transaction."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink, attributes
from ipamd.datapath.policy import hooks, messages, presence, to_daemon
from ipamd.datapath.policy.hooks import Options
from ipamd.datapath.policy.presence import POLICY
from ipamd.errors import KernelError
from ipamd.policy import ruleset
from ipamd.policy.ruleset import Change, Rule, Set


class Count(NamedTuple):
    packets: int
    size: int  # in bytes


class PolicyTable:
    """A method that fails raises KernelError and leaves the table unchanged."""

    def __init__(self, options: Options | None = None) -> None:
        self._options = options or Options()
        self._queue = b""  # the expression that gives a packet to the daemon, once it is in use
        self._netlink = Netlink(NETLINK_NETFILTER)
        self._rules = 0

    @property
    def port(self) -> int:
        return self._netlink.port

    def close(self) -> None:
        self._netlink.close()

    def apply(self, change: Change) -> None:
        if change:
            self._commit(self._encode(change))
            self._rules += _growth(change)

    def replace(self, whole: Change) -> None:
        """Keeps the hook chains if possible: while they are replaced, a packet could miss both."""
        fixed = hooks.rules(self._options)
        answers = hooks.answer_rules(self._queue) if self._queue else []
        content = [
            *map(messages.counter, hooks.counters(self._options)),
            *(POLICY.chain(name, hook) for name, hook in hooks.HOOKS.items()),
            *map(messages.new_set, ruleset.FIXED),
            *(to_daemon.log_limits(POLICY) if self._options.logs else ()),
            *fixed,
            *(hooks.answer_chain() if answers else ()),
            *answers,
            *self._encode(whole),
        ]
        try:
            self._commit([POLICY.create(exclusively=False), *self._delete_contents(), *content])
        except KernelError:
            if not presence.has_policy_table():
                raise
            self._commit([POLICY.delete(), POLICY.create(exclusively=False), *content])
        self._rules = len(fixed) + len(answers) + _growth(whole)

    def generation(self) -> int:
        return nft.generation(self._netlink)

    def has_all_rules(self) -> bool:
        return len(self._dump(nft.GET_RULE)) == self._rules

    def queue_answers(self, is_in_place: bool) -> None:
        """From now on, the table gives DNS answers to the daemon. Call this once.

        Unless the table `is_in_place`, that begins with the next `replace`.
        """
        queue = to_daemon.queue_expression()
        if is_in_place:
            self._commit([*hooks.answer_chain(), *(rules := hooks.answer_rules(queue))])
            self._rules += len(rules)
        self._queue = queue

    def lifetimes(self, which: Set) -> dict[bytes, float]:
        """The keys of an expiring set, each with the seconds that it has left."""
        return presence.elements(self._netlink, which.name)

    def counters(self) -> dict[str, Count]:
        found = {nft.text(each[2]): attributes(each[4]) for each in self._dump(nft.GET_OBJECT)}
        return {
            name: Count(int.from_bytes(found[name][2]), int.from_bytes(found[name][1]))
            for name in hooks.counters(self._options)
            if name in found
        }

    def _delete_contents(self) -> Iterator[bytes]:
        yield POLICY.delete_all_rules()
        if presence.has_policy_table():
            for found in self._dump(nft.GET_SET):
                yield messages.delete_set(nft.text(found[2]))
            for found in self._dump(nft.GET_CHAIN):
                if nft.text(found[3]) not in hooks.HOOKS:
                    yield POLICY.delete_chain(nft.text(found[3]))

    def _dump(self, kind: int) -> list[dict[int, bytes]]:
        return [attributes(body, 4) for body in POLICY.dump(self._netlink, kind)]

    def _commit(self, requests: Iterable[bytes]) -> None:
        nft.commit(
            self._netlink,
            requests,
            "take the rules of NetworkPolicy",
            "run ipamd with CAP_NET_ADMIN, on a kernel that has nf_tables for inet with "
            "nft_ct, nft_fib_inet and nft_objref, and see that it has memory to spare",
        )

    def _encode(self, change: Change) -> Iterator[bytes]:
        yield from map(messages.new_set, change.new_sets)
        for chain in change.new_chains:
            yield POLICY.chain(chain.name)
            for rule in chain.rules:
                yield POLICY.rule(chain.name, rule.comment, self._expressions(rule))
        for which, found in change.removed.items():
            yield from messages.without_keys(which, found)
        for which, found in change.added.items():
            yield from messages.keys(nft.NEW_ELEMENTS, which, found)
        for which, lifetimes in change.expiring.items():
            # Older kernels keep the old timeout of a key that is added again.
            yield from messages.without_keys(which, list(lifetimes))
            yield from messages.expiring_keys(which, lifetimes)
        for which, ranges in change.ranges.items():
            yield from messages.ranges(which, ranges)
        for which, chains in change.mapped.items():
            yield from messages.jumps(which, chains.items())
        yield from (POLICY.delete_chain(chain.name) for chain in change.old_chains)
        yield from (messages.delete_set(which.name) for which in change.old_sets)

    def _expressions(self, rule: Rule) -> bytes:
        if rule.log:
            return to_daemon.log(rule.log)
        verdict = nft.jump(rule.jump) if rule.jump else nft.ACCEPT
        return (
            (messages.UNTRACKED if rule.view == "untracked" else b"")
            + (nft.protocol(rule.protocol) if rule.protocol else b"")
            + (messages.ports(*rule.ports, rule.view) if rule.ports else b"")
            + (messages.within(rule.within, rule.view) if rule.within else b"")
            + (hooks.denial(rule.drop, self._options) if rule.drop else verdict)
        )


def _growth(change: Change) -> int:
    new, old = (sum(len(c.rules) for c in each) for each in (change.new_chains, change.old_chains))
    return new - old
