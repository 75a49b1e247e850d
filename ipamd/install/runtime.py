"""Installs the plugin's runtime on the host, and verifies it.

Many hosts have no Python, or a different libc. So the plugin has its own runtime: a folder with
CPython, its loader and libraries, and the plugins. The folder's name is a digest of its content. An
upgrade therefore adds a new folder, and a running plugin keeps the files that it started with.
"""

import os
import shutil
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path

from ipamd.errors import SettingsError
from ipamd.install import assembly, checksums, sources
from ipamd.install.layout import FOLDER, PREBUILT, PREBUILT_FOR
from ipamd.store import files


def install(bin_folder: Path, on_host: Path, bundled: Path) -> Path:
    """Returns the runtime's folder. `on_host` is the host's own path for `bin_folder`."""
    name, write = _choose(on_host, bundled)
    folder = bin_folder / FOLDER / name
    if not checksums.match(folder):
        draft = folder.with_name(f".{name}")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            write(draft)
            for path in [*draft.rglob("*"), draft]:
                files.sync(path)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
            files.sync(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)  # do not leave the disk full after a failure
    os.utime(folder)  # `remove_old` sorts by modification time
    return folder


def remove_old(current: Path, in_use: Container[str | None]) -> None:
    """Keeps the runtimes `in_use`, and the previous one for plugins that are still running."""
    others = [path for path in current.parent.iterdir() if path != current]
    for path in others:
        if path.name.startswith("."):  # a draft, left by a daemon that was killed
            shutil.rmtree(path, ignore_errors=True)
    for path in sorted(filter(Path.is_dir, others), key=lambda path: path.stat().st_mtime)[:-1]:
        if path.name not in in_use:
            shutil.rmtree(path, ignore_errors=True)


def _choose(on_host: Path, bundled: Path) -> tuple[str, Callable[[Path], None]]:
    """The runtime's name, and a function that writes its files to a new folder."""
    prebuilt = next((bundled / PREBUILT).glob("*"), None)
    if prebuilt and on_host == PREBUILT_FOR:
        return prebuilt.name, partial(_copy, prebuilt)
    # A wheel has no prebuilt runtime, and the image's runtime works only in /opt/cni/bin.
    found = sources.find(bundled)
    name = sources.runtime_name(found, on_host)
    return name, partial(assembly.assemble, found, on_host / FOLDER / name)


def _copy(prebuilt: Path, draft: Path) -> None:
    # shutil.copytree would also copy extended attributes, such as the container's SELinux label.
    for path in filter(Path.is_file, prebuilt.rglob("*")):
        copy = draft / path.relative_to(prebuilt)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    if not checksums.match(draft):
        raise SettingsError(
            f"the plugin's runtime in {prebuilt} does not match its checksums",
            "remove the image from this node and pull it again",
        )
