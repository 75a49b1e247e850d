"""botocore's descriptions of AWS, cut down to what we call.

All of EC2's would be a fifth of the daemon's memory, and reading it a fifth of its start.
"""

import contextlib
import gzip
import hashlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import botocore
from botocore.loaders import JSONFileLoader

from ipamd import __version__

# The database shares the file system, and no ADD works once that is full.
_ROOM_TO_LEAVE = 1 << 20


class SlimLoader(JSONFileLoader):  # type: ignore[misc]
    def __init__(self, operations: Collection[str], cache: Path | None) -> None:
        """`cache` is a folder of its own, in which it keeps what it has cut for the next start."""
        self._operations = operations
        self._cache = cache
        versions = (__version__, botocore.__version__, sorted(operations))
        self._edition = _digest(repr(versions))

    def load_file(self, file_path: str) -> Any:
        for ending in (".json", ".json.gz"):
            if os.path.isfile(path := file_path + ending):
                name = f"{self._edition}-{_digest(path)}.json"
                if self._cache:
                    with contextlib.suppress(OSError, ValueError):
                        return json.loads((self._cache / name).read_bytes())
                # What is kept lies scattered among what is not, and would pin all its pages. So it
                # is made anew once the rest is freed.
                text = json.dumps(self._slimmed(_read(path)))
                self._keep(name, text)
                return json.loads(text)
        return None

    def _keep(self, name: str, text: str) -> None:
        """A file that is cut short is not JSON, and so is made again."""
        if self._cache:
            with contextlib.suppress(OSError):
                self._cache.mkdir(0o700, exist_ok=True)
                for other in self._cache.iterdir():
                    if not other.name.startswith(self._edition):
                        other.unlink()
                if shutil.disk_usage(self._cache).free >= len(text) + _ROOM_TO_LEAVE:
                    (self._cache / name).write_text(text)

    def _slimmed(self, data: dict[str, Any]) -> dict[str, Any]:
        for partition in data.get("partitions", ()):
            if services := partition.get("services"):
                partition["services"] = {s: services[s] for s in ("ec2", "sts") if s in services}
        if data.get("metadata", {}).get("serviceId") != "EC2":
            return data
        operations = {name: data["operations"][name] for name in self._operations}
        shapes: dict[str, Any] = {}
        unread: list[Any] = [operations]
        while unread:
            part = unread.pop()
            if isinstance(name := part.get("shape"), str) and name not in shapes:
                shapes[name] = data["shapes"][name]
                unread.append(shapes[name])
            unread += [value for value in part.values() if isinstance(value, dict)]
        return data | {"operations": operations, "shapes": shapes}


def _without_prose(item: dict[str, Any]) -> dict[str, Any]:
    if isinstance(item.get("documentation"), str) and "type" not in item:
        del item["documentation"]
    elif "documentation" in item and "type" in item:
        item["documentation"] = ""  # endpoint rules require the key
    return item


def _read(path: str) -> Any:
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return json.loads(file.read(), object_hook=_without_prose)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
