"""Deletes the ENIs and security groups that a cluster left, in the order that EC2 requires.

A listing runs the same code without the calls that delete, so it shows what a deletion would do.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ipamd.aws import leaked_enis, owned_groups
from ipamd.aws.account import Account
from ipamd.aws.leaked_enis import DetachedEni
from ipamd.aws.owned_groups import Group, Rule
from ipamd.errors import Ec2Error

ACTIONS = leaked_enis.ACTIONS + owned_groups.ACTIONS
# After one of these errors the next call would fail too, so deletion stops.
_FATAL = ("AuthFailure", "EndpointConnectionError", "RequestExpired", "RequestLimitExceeded")

State = Literal["leaked", "kept", "deleted", "revoked", "failed"]


@dataclass(frozen=True)
class Outcome:
    resource: DetachedEni | Group | Rule
    state: State
    reason: str | None = None
    error: Ec2Error | None = None

    def document(self) -> dict[str, Any]:
        """The outcome, as `ipamctl cleanup -o json` gives it."""
        fields: dict[str, Any]
        match self.resource:
            case DetachedEni(created=created) as eni:
                fields = {"kind": "eni", **vars(eni), "created": created and created.isoformat()}
                del fields["spared"]
            case Rule() as rule:
                fields = {"kind": "rule", **vars(rule)}
            case Group(group_id, name, vpc_id):
                fields = {"kind": "security-group", "id": group_id, "name": name, "vpc_id": vpc_id}
        reason = self.error.cause if self.error else self.reason
        return fields | {"state": self.state, "reason": reason}


class Teardown:
    def __init__(self, account: Account, deleting: bool) -> None:
        self._account = account
        self._deleting = deleting
        self._deleted: set[str] = set()  # the ENIs and groups that are deleted, or would be

    def run(self, cluster: str, vpc: str | None, with_groups: bool) -> Iterator[Outcome]:
        """ENIs go first, because they use groups. Each group is followed by the rules naming it."""
        enis = leaked_enis.find(self._account, cluster, vpc)
        groups = owned_groups.find(self._account, cluster, vpc) if with_groups else []
        for eni in enis:
            yield self._recorded(self._eni(eni))
        deletable = {group.id for group in groups if not group.spared(self._deleted)}
        for group in groups:
            outcome, rules = self._group(group)
            yield self._recorded(outcome)
            for rule, of_rule in zip(group.referrers, rules, strict=True):
                # Do not list a rule as kept if the group that contains it is deleted.
                if of_rule.state != "kept" or rule.group_id not in deletable:
                    yield of_rule

    def _recorded(self, outcome: Outcome) -> Outcome:
        if outcome.state in ("leaked", "deleted"):
            self._deleted.add(outcome.resource.id)
        return outcome

    def _eni(self, eni: DetachedEni) -> Outcome:
        if eni.spared:
            return Outcome(eni, "kept", eni.spared)
        if not self._deleting:
            return Outcome(eni, "leaked")
        try:
            deleted = leaked_enis.delete(self._account, eni)
        except Ec2Error as error:
            return self._failed(eni, error)
        return Outcome(eni, "deleted") if deleted else Outcome(eni, "kept", "in use")

    def _group(self, group: Group) -> tuple[Outcome, list[Outcome]]:
        rules = [Outcome(rule, "leaked") for rule in group.referrers]
        spared = group.spared(self._deleted)
        try:
            if self._deleting and not spared:
                spared = owned_groups.in_use_now(self._account, group, self._deleted)
            if spared:
                kept = [
                    Outcome(rule, "kept", "the group that it refers to stays")
                    for rule in group.referrers
                ]
                return Outcome(group, "kept", spared), kept
            if not self._deleting:
                return Outcome(group, "leaked"), rules
            rules = [self._rule(rule) for rule in group.referrers]
            if any(rule.state != "revoked" for rule in rules):
                return Outcome(group, "failed", "a rule still refers to it"), rules
            owned_groups.delete(self._account, group)
        except Ec2Error as error:
            return self._failed(group, error), rules
        return Outcome(group, "deleted"), rules

    def _rule(self, rule: Rule) -> Outcome:
        if not self._deleting:  # an earlier rule met a fatal error
            return Outcome(rule, "leaked")
        try:
            if rule.group_id not in self._deleted:  # else it was deleted with its group
                owned_groups.revoke(self._account, rule)
        except Ec2Error as error:
            return self._failed(rule, error)
        return Outcome(rule, "revoked")

    def _failed(self, resource: DetachedEni | Group | Rule, error: Ec2Error) -> Outcome:
        self._deleting = error.code not in _FATAL
        return Outcome(resource, "failed", error=error)
