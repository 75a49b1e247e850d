"""Watches a kind of policy for as long as its CustomResourceDefinition is installed."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from ipamd.agent.wakeup import Wakeup
from ipamd.kube import policies
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError
from ipamd.kube.watch import Watch
from ipamd.policy.api import Policy
from ipamd.policy.kinds import Kind

log = logging.getLogger(__name__)

# An API server can report a definition a moment before it serves the kind.
_NOT_SERVED_SECONDS = 1.0


class CustomKind:
    def __init__(
        self,
        client: Client,
        kind: Kind,
        on_change: Callable[[Policy | None, Policy | None], None],
        on_update: Callable[[], None],
    ) -> None:
        self.name = f"{kind.plural}.{kind.group}"
        self.definition = policies.watch_definition(client, kind)
        self._client, self._kind = client, kind
        self._on_change, self._on_update = on_change, on_update
        self._version: str | None = None  # empty if the kind is not installed, None if unknown
        self._policies: Watch[Policy] | None = None
        self._wakeup = Wakeup()
        self.definition.on_update(self._wakeup.notify)

    @property
    def watch(self) -> Watch[Any] | None:
        """The watch that must be current for the kind to be known. None if it is not installed."""
        return self.definition if self._version is None else self._policies

    @property
    def is_known(self) -> bool:
        return self._version == "" or bool(self._policies and self._policies.synced)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            following = group.create_task(self._follow())
            while True:
                if (version := await self._served_version()) not in (None, self._version):
                    following.cancel()
                    self._switch_to(version or "")
                    following = group.create_task(self._follow())
                await self._wakeup.wait()

    async def _served_version(self) -> str | None:
        definition = self.definition
        if definition.failure and definition.failure.status == 403:
            # We may not watch definitions. So each time that watch fails, ask for the kind.
            with contextlib.suppress(ApiError):
                served = await policies.is_served(self._client, self._kind)
                return self._kind.version if served else ""
            return None
        return next(iter(definition.objects.values()), "") if definition.synced else None

    def _switch_to(self, version: str) -> None:
        known = self._policies.objects if self._policies else {}
        self._version, self._policies = version, None
        if version:
            log.info("reading %s in version %s", self.name, version)
            self._policies = watch = policies.watch(self._client, self._kind, version)
            watch.objects = known  # they stay in force until the first list
            watch.on_change(self._on_change)
            watch.on_update(self._on_update)
        else:
            for policy in known.values():
                self._on_change(policy, None)
        self._on_update()

    async def _follow(self) -> None:
        while self._policies:
            await self._policies.run()
            await asyncio.sleep(_NOT_SERVED_SECONDS)
