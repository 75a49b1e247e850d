"""Loaded into a daemon through PYTHONPATH, to SIGKILL it just after a lasting effect.

It replaces nothing: each real call is made. /run/tripwire says after which: a count of effects from
then on, or the names of the last few. They are listed in /run/tripwire.log.
"""

import os
import signal
import sys
from pathlib import Path

ARMED, LOG = Path("/run/tripwire"), Path("/run/tripwire.log")
effects = []


def effect(name):
    if ARMED.exists():
        effects.append(name)
        with LOG.open("a") as log:
            print(name, file=log)
        fatal = ARMED.read_text()
        if fatal == str(len(effects)) or (
            " ".join(effects).endswith(f" {fatal}") and not fatal.isdigit()
        ):
            ARMED.unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def trip_after(owner, method, describe):
    real = getattr(owner, method)

    def wrapper(self, *arguments, **options):
        result = real(self, *arguments, **options)
        if name := describe(*arguments):
            effect(name)
        return result

    setattr(owner, method, wrapper)


def one_by_one(netlink, requests, attempt):
    """The kernel may be part of the way through a batch when the daemon dies."""
    refusals = []
    for position, request in enumerate(requests):
        refusals += [r._replace(position=position) for r in attempt(netlink, [request])]
        effect(f"netlink {int.from_bytes(request[4:6], sys.byteorder)}")
    return refusals


if "ipamd" in sys.orig_argv:
    from ipamd.aws.client import Client
    from ipamd.datapath.netlink.sockets import Netlink
    from ipamd.store.database import Database

    if os.environ["TRIPWIRE"] == "pod":
        trip_after(Database, "put", lambda *_: "store")
        trip_after(Database, "drop", lambda *_: "unstore")
        attempt = Netlink.attempt
        Netlink.attempt = lambda netlink, requests: one_by_one(netlink, requests, attempt)
    else:
        trip_after(Client, "call", lambda action: not action.startswith("Describe") and action)
        trip_after(Database, "put_node", lambda *_: "note")
