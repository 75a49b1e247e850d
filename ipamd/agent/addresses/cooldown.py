"""Ends the cooldown of freed addresses, and clears conntrack of the pods that had them."""

import asyncio
import logging
import math
from collections.abc import Callable

from ipamd import metrics
from ipamd.agent.addresses.events import AddressesFreed
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.datapath import conntrack
from ipamd.errors import KernelError
from ipamd.model import Address

log = logging.getLogger(__name__)

Forget = Callable[[list[Address]], object]

# Each clearing reads the whole conntrack table. These pauses let several addresses share one.
_AFTER_DEL_SECONDS = 0.25
_BETWEEN_ENDS_SECONDS = 0.05


async def end_flows(state: NodeState) -> None:
    """Makes conntrack forget a pod soon after its DEL.

    Otherwise a UDP sender whose packets were translated to that pod would keep sending there.
    """
    freed = state.events.wakeup(AddressesFreed)
    done: dict[Address, float] = {}  # with the end of the cooldown, which tells two DELs apart
    while True:
        began, cooling = now(), dict(state.cooling)
        if new := [address for address, until in cooling.items() if done.get(address) != until]:
            await clear_conntrack(new)
        done, took = cooling, now() - began
        await freed.wait()
        await asyncio.sleep(max(_AFTER_DEL_SECONDS, min(4 * took, 2.0)))


async def end_cooldowns(state: NodeState, forget: Forget = conntrack.forget) -> None:
    """Conntrack is cleared once more, since traffic for the old pod has kept arriving."""
    freed = state.events.wakeup(AddressesFreed)
    while True:
        if over := state.past_cooldown():
            await clear_conntrack(over, forget)
            # A sticky pod may have taken one of them back meanwhile.
            state.end_cooldown([a for a in over if state.cooling.get(a, math.inf) <= now()])
            await asyncio.sleep(_BETWEEN_ENDS_SECONDS)
        await freed.wait(state.next_cooldown_end())


async def clear_conntrack(addresses: list[Address], forget: Forget = conntrack.forget) -> None:
    """A failure is only logged, because stale entries expire by themselves."""
    try:
        await asyncio.to_thread(forget, addresses)
    except (KernelError, OSError) as error:
        metrics.ERRORS.labels("conntrack").inc()
        log.error("cannot clear conntrack for %d addresses: %s", len(addresses), error)
