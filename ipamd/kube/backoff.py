"""Exponential backoff. It has jitter, because all nodes lose the API server at the same time."""

import asyncio
import random

_FIRST_SECONDS = 0.5
_LONGEST_SECONDS = 30.0


class Backoff:
    def __init__(self) -> None:
        self._seconds = _FIRST_SECONDS

    async def pause(self) -> None:
        await asyncio.sleep(self._seconds * random.uniform(0.5, 1.5))
        self._seconds = min(2 * self._seconds, _LONGEST_SECONDS)

    def reset(self) -> None:
        self._seconds = _FIRST_SECONDS
