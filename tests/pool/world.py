"""A pool in virtual time, with pods on one side and a small EC2 on the other.

A step takes effect and is answered at different moments, so replies can be late or lost, and a
restart can come between the two.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from ipaddress import IPv4Network, IPv6Network

from ipamd.errors import SHORTAGES, Ec2Error
from ipamd.model import (
    NODE_POOL,
    PRIMARY_PLACE,
    Allocation,
    Attachment,
    Confirmed,
    Eni,
    Limits,
    Ownership,
    PoolSpec,
    Sandbox,
    Subnet,
)
from ipamd.pool import shortage
from ipamd.pool.address_table import AddressTable
from ipamd.pool.eni_states import EniState
from ipamd.pool.pool import NEVER, Pool
from ipamd.pool.steps import (
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Describe,
    Reclaim,
    Remove,
    SetDeleteOnTermination,
    Unassign,
)

T3_SMALL = Limits(enis=3, addresses_per_eni=4, prefixes=True)
STICKY_SECONDS = 90
M5_4XLARGE = Limits(enis=8, addresses_per_eni=30, prefixes=True)


def error(code, transient=True, uncertain=False):
    return Ec2Error(
        f"{code} happened", "mend it", code=code, transient=transient, uncertain=uncertain
    )


LOST = error("ConnectionClosedError", uncertain=True)
THROTTLED = error("RequestLimitExceeded")
DENIED = error("UnauthorizedOperation", transient=False)


class Cloud:
    def __init__(self, limits, cidr):
        self.limits = limits
        cidrs = (cidr, "10.0.1.0/28", "10.0.2.0/26")
        self.subnets = [Subnet(f"subnet-{n}", IPv4Network(c)) for n, c in enumerate(cidrs)]
        self.subnet = self.subnets[0]
        self._usable = {subnet: list(subnet.cidr)[4:-1] for subnet in self.subnets}
        self.others = set()  # addresses that other people hold
        self._ids = itertools.count()
        self.enis = {}
        primary = self._create(Create(PRIMARY_PLACE, 0, False, self.subnet))
        attachment = Attachment("attach-0", PRIMARY_PLACE, deleted_on_termination=True)
        self.enis[primary.id] = replace(primary, ownership=Ownership.ADOPTED, attachment=attachment)

    def assigned(self):
        return {
            address
            for eni in self.enis.values()
            if eni.attachment
            for block in eni.blocks
            for address in block
        }

    def holder(self, address):
        return next(
            (
                eni
                for eni in self.enis.values()
                if eni.attachment
                and any(address in block for block in (*eni.blocks, *eni.prefixes6))
            ),
            None,
        )

    def free(self, subnet=None):
        taken = self.others | {eni.address for eni in self.enis.values()}
        taken |= {a for eni in self.enis.values() for block in eni.blocks for a in block}
        return [address for address in self._usable[subnet or self.subnet] if address not in taken]

    def apply(self, step):
        if isinstance(step, Describe):
            return [eni for eni in self.enis.values() if eni.attachment or step.with_detached]
        if isinstance(step, Create):
            return self._create(step)
        if step.eni_id not in self.enis:
            raise error("InvalidNetworkInterfaceID.NotFound")
        eni = self.enis[step.eni_id]
        match step:
            case Assign(_, count, prefixes):
                return self._add(
                    eni, self._pick(count, prefixes, eni.subnet, self.free(eni.subnet))
                )
            case AssignPrefix6(_, wanted):
                block = IPv6Network(f"2001:db8:0:{self.subnets.index(eni.subnet)}::/64")
                if (wanted and not wanted.subnet_of(block)) or any(
                    wanted in other.prefixes6 for other in self.enis.values() if other is not eni
                ):
                    raise error("InvalidParameterValue", transient=False)
                prefix = wanted or IPv6Network((block[next(self._ids) << 48], 80))
                self.enis[eni.id] = replace(eni, prefixes6=eni.prefixes6 | {prefix})
                return prefix
            case Reclaim(_, block):
                if not set(block) <= set(self.free(eni.subnet)):
                    raise error("InvalidParameterValue", transient=False)
                return self._add(eni, frozenset([block]))
            case Unassign(_, blocks):
                if not blocks <= eni.blocks:
                    raise error("InvalidParameterValue")
                self.enis[eni.id] = replace(eni, blocks=eni.blocks - blocks)
            case Attach(_, place):
                places = [other.place for other in self.enis.values() if other.attachment]
                if eni.attachment or place in places or len(places) >= self.limits.enis:
                    raise error("InvalidParameterValue")
                self.enis[eni.id] = replace(eni, attachment=Attachment(f"attach-{eni.id}", place))
                return self.enis[eni.id].attachment
            case SetDeleteOnTermination():
                if not eni.attachment:
                    raise error("InvalidAttachmentID.NotFound")
                bound = replace(eni.attachment, deleted_on_termination=True)
                self.enis[eni.id] = replace(eni, attachment=bound)
            case Remove():
                del self.enis[eni.id]
        return None

    def _create(self, step):
        free = self.free(step.subnet)
        if not free:
            raise error(SHORTAGES[0], transient=False)
        blocks = self._pick(step.count, step.prefixes, step.subnet, free[1:])
        name = f"eni-{next(self._ids)}"
        self.enis[name] = Eni(
            name,
            name,
            step.subnet,
            free[0],
            blocks,
            Ownership.CREATED,
            None,
            step.groups,
            step.pool,
        )
        return self.enis[name]

    def _pick(self, count, prefixes, subnet, free):
        if prefixes:
            available = set(free)
            blocks = [b for b in subnet.cidr.subnets(new_prefix=28) if set(b) <= available]
        else:
            blocks = [IPv4Network(address) for address in free[:count]]
        if len(blocks) < count:
            raise error(SHORTAGES[prefixes], transient=False)
        return frozenset(blocks[:count])

    def _add(self, eni, blocks):
        if len(eni.blocks | blocks) > self.limits.slots:
            raise error("PrivateIpAddressLimitExceeded")
        self.enis[eni.id] = replace(eni, blocks=eni.blocks | blocks)
        return blocks


@dataclass(eq=False)
class Call:
    step: object
    applied: bool = False
    outcome: object = None
    orphan: bool = False  # the daemon restarted after sending it


class World:
    def __init__(self, targets, limits=T3_SMALL, cidr="10.0.0.0/24", families=(4,)):
        self.targets, self.now = targets, 1000.0
        self.cloud = Cloud(limits, cidr)
        first, second, third = self.cloud.subnets
        self.specs = {
            NODE_POOL: PoolSpec((first,), families=families),
            **{
                name: PoolSpec(
                    subnets,
                    frozenset([f"sg-{name}"]),
                    families,
                    name,
                    any_subnet=False,
                    primary=False,
                )
                for name, subnets in (("red", (second, third)), ("blue", (first,)))
            },
        }
        self.calls, self.history = [], []
        self.transitions = set()  # of ENIs, as pairs of states
        self.pods, self.waiting, self.refused = {}, [], []
        self.freed_at = {}
        self.kept = {}  # by sticky pod, its last addresses and until when they are its own
        self.links_come_up = True
        self.taken_from_outside = set()
        self._names = itertools.count()
        self._saved = Confirmed()
        self._start(AddressTable())

    def _start(self, table):
        cloud = self.cloud
        self.pool = Pool(self.specs, cloud.limits, self.targets, table, self._saved, self.now)
        self._states, self.ever_linked = {}, set()
        self.turn()

    def restart(self, targets=None):
        self.targets = targets or self.targets
        for call in self.calls:
            call.orphan = True
        self.waiting = [(self.now, *rest) for _, *rest in self.waiting]  # their plugins ask again
        self._start(AddressTable(self.pods.values(), self.pool.table.cooling, self.pool.table.kept))

    def add(self, count=1, pool=NODE_POOL):
        for _ in range(count):
            self.pool.arrive(pool, self.now)
            self.waiting.append((self.now, pool, None))
        self.turn()

    def add_sticky(self, pod, pool=NODE_POOL):
        """A sticky pod that returns for its addresses does not queue."""
        own, until = self.kept.get(pod, ((), 0))
        picked = self.pool.pick(pool, pod) or ()
        if until > self.now and picked:
            for address in own:
                entry = self.pool.table.entry_of(address)
                if (
                    entry
                    and entry.pool == pool
                    and self.pool.state_of(entry.eni.id) is EniState.READY
                ):
                    assert address in picked
        if set(picked) & set(self.pool.table.kept_for(pod)):
            self._give(picked, pool, pod)
        else:
            self.pool.arrive(pool, self.now)
            self.waiting.append((self.now, pool, pod))
        self.turn()

    def reserved(self, but=None):
        """The addresses that sticky pods may still come back to."""
        return [
            address
            for pod, (own, until) in self.kept.items()
            for address in own
            if pod != but and until > self.now
        ]

    def delete(self, sandbox):
        gone = self.pods.pop(sandbox)
        self.freed_at |= dict.fromkeys(gone.addresses, self.now)
        keep_until = self.now + STICKY_SECONDS if gone.pod else None
        if gone.pod:
            self.kept[gone.pod] = gone.addresses, keep_until
        self.pool.depart(gone.pool, self.now)
        self.pool.table.release(sandbox, self.now + self.targets.cooldown, keep_until)
        self.turn()

    def scale(self, pods):
        for sandbox in list(self.pods)[pods:]:
            self.delete(sandbox)
        while len(self.pods) < pods:
            self.add()
            self.answer_all()
            assert not self.refused

    def turn(self):
        """What the daemon does after any event."""
        pool = self.pool
        self._note_states()
        pool.table.end_cooldown(pool.table.cooled_down(self.now))
        attached = {
            eni.id
            for eni in self.cloud.enis.values()
            if eni.is_primary or (eni.attachment and self.links_come_up)
        }
        if any(pool.state_of(id) is EniState.READY for id in pool.inventory.enis.keys() - attached):
            pool.resync_at(self.now)
        self.linked = {eni.id for eni in pool.managed()} & attached
        self.ever_linked = (self.ever_linked | self.linked) & pool.inventory.enis.keys()
        pool.set_linked(self.linked, self.now)
        self._note_states()
        while self._answer_a_pod():
            pass
        for step in self.next_steps():
            self.calls.append(Call(step))
            self.history.append(step)
        self._note_states()
        self._saved = pool.confirmed()

    def _note_states(self):
        before = self._states
        self._states = {id: self.pool.state_of(id) for id in {*before, *self.pool.inventory.enis}}
        pairs = {(before.get(id, EniState.ABSENT), state) for id, state in self._states.items()}
        self.transitions |= {(old, new) for old, new in pairs if old is not new}

    def next_steps(self):
        last = self.waiting[-1][0] if self.waiting else None
        return self.pool.next_steps(self.now, Counter(name for _, name, _ in self.waiting), last)

    def _answer_a_pod(self):
        """Only the first pod in each pool's queue is served or refused."""
        blocked = set()
        for ticket in list(self.waiting):
            arrived, name, pod = ticket
            if name in blocked:
                continue
            if addresses := self.pool.pick(name):
                self._give(addresses, name, pod)
            elif why := shortage.reason_to_fail(
                self.pool, "t", 0, arrived, self.now + 60, self.now, name
            ):
                self.refused.append(why)
                self.pool.refuse(name)
            else:
                blocked.add(name)
                continue
            self.waiting.remove(ticket)
            return True
        return False

    def _give(self, addresses, name, sticky):
        spec = self.specs[name]
        own, until = self.kept.get(sticky, ((), 0))
        assert tuple(address.version for address in addresses) == spec.families
        for address in addresses:
            assert all(address not in pod.addresses for pod in self.pods.values())
            assert address not in self.reserved(but=sticky)
            if address not in own:
                assert self.now >= self.freed_at.get(address, -NEVER) + self.targets.cooldown
            if not self.was_taken(address):
                eni = self.cloud.holder(address)
                assert (eni.pool, eni.groups, eni.subnet in spec.subnets) == (
                    name,
                    spec.groups,
                    True,
                )
                assert address != eni.address
        sandbox = Sandbox(f"c{next(self._names)}", "eth0")
        second = addresses[1] if len(addresses) > 1 else None
        self.pods[sandbox] = Allocation(
            sandbox, addresses[0], "veth", sticky, second=second, pool=name
        )
        if sticky in self.kept:
            self.kept[sticky] = tuple(set(own) - set(addresses)), until
        self.pool.table.hold(self.pods[sandbox])

    def was_taken(self, address):
        return any(address in block for block in self.taken_from_outside)

    def apply(self, call):
        if call.applied:
            return
        call.applied = True
        try:
            call.outcome = self.cloud.apply(call.step)
        except Ec2Error as refusal:
            call.outcome = refusal
        if isinstance(call.step, Unassign | Remove):
            used = [address for pod in self.pods.values() for address in pod.addresses]
            used += self.reserved()
            assert all(self.cloud.holder(address) or self.was_taken(address) for address in used)

    def answer(self, call, failure=None):
        """A lost reply comes after the effect. Any other failure is instead of it."""
        if failure is None or failure is LOST or call.applied:
            self.apply(call)
            failure = (
                LOST if failure else call.outcome if isinstance(call.outcome, Ec2Error) else None
            )
        self.calls.remove(call)
        self.now += 0.01
        if call.orphan:
            pass
        elif failure:
            free = None
            if failure.code in SHORTAGES:
                free = len(self.cloud.free(self.pool.subnet_of(call.step)))
            self.pool.failed(call.step, failure, self.now, 0.5, free)
        else:
            self.pool.succeeded(call.step, call.outcome, self.now)
        self.turn()

    def answer_all(self, failing=None):
        for _ in range(1000):
            if not self.calls:
                return
            call = self.calls[0]
            self.answer(call, (failing or {}).get(type(call.step)))
        raise AssertionError(f"the pool never stops calling: {self.history[-6:]}")

    def wait(self, seconds, failing=None):
        """Time passes, and the pool is woken only when it has asked to be."""
        end = self.now + seconds
        self.answer_all(failing)
        while (due := min([self.pool.wake_at, *self.pool.table.cooling.values()])) <= end:
            self.now = max(self.now, due)
            self.turn()
            self.answer_all(failing)
        self.now = max(self.now, end)

    def shape(self):
        """ENIs, and addresses held for pods, as EC2 has them."""
        return len(self.cloud.enis), len(self.cloud.assigned())

    def count(self, *kinds):
        return sum(isinstance(step, kinds) for step in self.history)
