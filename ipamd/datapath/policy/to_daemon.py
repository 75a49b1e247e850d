"""The expressions that send a packet to the daemon: a copy for the flow log, or a DNS answer.

The kernel limits their rate, so a flood of packets costs the daemon little.
"""

import struct
from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER, NLM_F_CREATE

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.nftcode import Table, encode, expression
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import KernelError, is_host_shortage
from ipamd.policy.api import DIRECTIONS
from ipamd.policy.ruleset import FORGED, Decision

NUMBER = 61678  # of the NFLOG group and of the queue

# Packets per second, and in a burst. Denied and allowed connections each have these limits.
LOGGED_FOR_A_POD = 20, 100
LOGGED_FOR_THE_NODE = 100, 500
ANSWERS_FOR_A_POD = 500, 1000

_LIMIT_OBJECT = 4
_TIMEOUT_AND_UPDATES = 0x10 | 0x20  # flags of a set
_LINK_INDEX_TYPE = 20
_MOST_LINKS, _LINK_MILLISECONDS = 8192, 60_000
_BYPASS = 1  # without a daemon at the queue, a packet goes on
_ANSWER_RATES = "dns-rates"
_TRIAL = Table(nft.INET, "routed-eni-trial")


def log(decision: Decision) -> bytes:
    """The prefix is the decision's name. A limit that is reached ends the rule before the copy."""
    link = nft.IN_LINK if decision.direction == "egress" else nft.OUT_LINK
    return (
        _for_each_link(_rates(decision.direction, decision.allowed), link, LOGGED_FOR_A_POD)
        + expression("objref", (1, _LIMIT_OBJECT), (2, _rates("all", decision.allowed)))
        + expression("log", (1, NUMBER.to_bytes(2)), (2, decision.name))
    )


def log_limits(table: Table) -> list[bytes]:
    found = []
    for allowed in (False, True):
        limit = (2, _rates("all", allowed)), (3, _LIMIT_OBJECT), (4, _limit(*LOGGED_FOR_THE_NODE))
        found.append(table.message(nft.NEW_OBJECT, NLM_F_CREATE, *limit))
        found += [_rates_by_link(table, _rates(way, allowed)) for way in DIRECTIONS]
    return found


def check_logging() -> None:
    """Raises KernelError if this kernel cannot log flows."""
    remedy = "use a kernel that has nft_log, nft_limit and nfnetlink_log"
    _try(log_limits(_TRIAL), log(FORGED), "log flows", remedy)


def queue_limits(table: Table) -> bytes:
    return _rates_by_link(table, _ANSWER_RATES)


def queue_expression() -> bytes:
    """nftables' own `queue`, or else iptables' NFQUEUE target. Raises KernelError."""
    limit = _for_each_link(_ANSWER_RATES, nft.OUT_LINK, ANSWERS_FOR_A_POD)
    own = expression(
        "queue", (1, NUMBER.to_bytes(2)), (2, (1).to_bytes(2)), (3, _BYPASS.to_bytes(2))
    )
    revision3 = struct.pack("=HHH2x", NUMBER, 1, _BYPASS)  # struct xt_NFQ_info_v3
    of_iptables = expression("target", (1, "NFQUEUE"), (2, 3), (3, revision3))
    remedy = "use a kernel that has nfnetlink_queue, nft_limit, and nft_queue or xt_NFQUEUE"
    try:
        return _try([queue_limits(_TRIAL)], limit + own, "queue DNS answers", remedy)
    except KernelError as error:
        if is_host_shortage(error):
            raise
    return _try([queue_limits(_TRIAL)], limit + of_iptables, "queue DNS answers", remedy)


def _try(objects: list[bytes], rule: bytes, what: str, remedy: str) -> bytes:
    """One transaction makes a table with the rule and deletes it, so nothing is left behind."""
    content = [*objects, _TRIAL.chain("trial"), _TRIAL.rule("trial", "", rule)]
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        nft.commit(netlink, [_TRIAL.create(), *content, _TRIAL.delete()], what, remedy)
    return rule


def _rates(of: str, allowed: bool) -> str:
    return f"log-{of}-{'allowed' if allowed else 'denied'}"


def _limit(per_second: int, burst: int) -> bytes:
    return encode((1, per_second.to_bytes(8)), (2, (1).to_bytes(8)), (3, burst))


def _rates_by_link(table: Table, name: str) -> bytes:
    key = (4, _LINK_INDEX_TYPE), (5, 4)
    size, timeout = (9, encode((1, _MOST_LINKS))), (11, _LINK_MILLISECONDS.to_bytes(8))
    shape = (3, _TIMEOUT_AND_UPDATES), *key, size, (10, 0), timeout
    return table.message(nft.NEW_SET, NLM_F_CREATE, (2, name), *shape)


def _for_each_link(rates: str, link: int, rate: tuple[int, int]) -> bytes:
    """Each pod has a limit of its own, so that one pod cannot use up that of the others."""
    limit = encode((1, "limit"), (2, _limit(*rate)))
    update = (1, rates), (3, 1), (4, nft.FIRST_REGISTER), (7, limit)
    return nft.packet(link) + expression("dynset", *update)
