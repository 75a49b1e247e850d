"""Reads a list as the first events of a watch, where the API server can send it so.

The server then sends from its cache, one object at a time. A list in pages may come from etcd.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from weakref import WeakKeyDictionary

from ipamd.errors import printable
from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource, decode
from ipamd.kube.errors import ApiError, TooMany

log = logging.getLogger(__name__)

_QUERY = {
    "watch": "true",
    "sendInitialEvents": "true",
    "allowWatchBookmarks": "true",
    "resourceVersionMatch": "NotOlderThan",  # without a version, that means "as of now"
}
_LONGEST_SECONDS = 900
_SILENCE_SECONDS = 30
_NEXT_TRY_SECONDS = 3600
# A list in pages would meet these too.
_GENERAL_FAILURES = (0, 401, 403, 404, 429)

_not_before = WeakKeyDictionary[Client, float]()


async def read(
    client: Client, resource: Resource, selectors: Mapping[str, str], take: Callable[[Json], None]
) -> str | None:
    """Passes each object to `take`, and returns the list's resource version. Raises ApiError.

    None if the list must be read in pages. Forget the objects that were taken then.
    """
    if time.monotonic() < _not_before.get(client, 0):
        return None
    query = {**selectors, **_QUERY, "timeoutSeconds": _LONGEST_SECONDS}
    try:
        async with (
            client.open("watch", resource, None, query, _LONGEST_SECONDS) as stream,
            aclosing(stream.lines()) as lines,
            asyncio.timeout(_SILENCE_SECONDS) as silence,
        ):
            async for line in lines:
                silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)
                if version := _handle(decode(line), take):
                    return version
        reason = "the stream ended early"
    except ApiError as error:
        if error.status in _GENERAL_FAILURES or isinstance(error, TooMany):
            raise
        reason = error.cause  # 422 from a server that lacks the feature
    except (*shapes.FAULTS, TimeoutError) as fault:
        reason = printable(str(fault)[:200]) or "the stream stalled"
    log.debug("lists are read in pages, since a streaming list of %s failed: %s", resource, reason)
    _not_before[client] = time.monotonic() + _NEXT_TRY_SECONDS
    return None


def _handle(event: Json, take: Callable[[Json], None]) -> str | None:
    """Returns the resource version at the end of the list."""
    kind, item = event["type"], event["object"]
    if kind == "ADDED":
        take(item)
        return None
    if kind != "BOOKMARK":  # such as the error of a server whose etcd is too old for this
        raise ValueError(item.get("message", kind))
    shapes.check(metadata := item["metadata"], shapes.METADATA)
    is_end = metadata.get("annotations", {}).get("k8s.io/initial-events-end") == "true"
    return str(metadata["resourceVersion"]) if is_end else None
