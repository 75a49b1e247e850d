"""Reads and writes the network configuration. `chain` decides its content."""

import contextlib
import json
import logging
import socket
from pathlib import Path
from typing import NoReturn

from ipamd.config import Settings
from ipamd.errors import Problem, some
from ipamd.install import chain, folders, reference
from ipamd.install.chain import Json
from ipamd.install.layout import BACKUP, COMPANIONS, CONFLIST, DAMAGED, OTHER_PLUGINS
from ipamd.store import files

log = logging.getLogger(__name__)

_SETTING = "HOST_CNI_CONFDIR_PATH"
# Container runtimes read only the files that have these endings.
_ENDINGS = (".conf", ".conflist", ".json")
_RENAMED_BY_CILIUM = f"{CONFLIST}.cilium_bak"


def write(settings: Settings) -> list[Path]:
    """Writes the configuration unless it is right already. Returns its path if it wrote it."""
    folder, programs = Path(settings.conf_folder), Path(settings.bin_folder)
    with folders.writing_in(folder, _SETTING):
        _require_chained_plugins(settings)
        path = location(folder)
        content = _content(path)
        existing = _parse(content)
        installed = [name for name in COMPANIONS if reference.is_present(programs / name)]
        limited = any(name.startswith("bwp") for _, name in socket.if_nameindex())
        wanted = chain.document(settings, existing or _restored(settings), installed, limited)
        text = json.dumps(wanted, indent=2).encode() + b"\n"
        # Python also reads UTF-16 and a byte order mark. Container runtimes do not.
        changed = wanted != existing or json.detect_encoding(content) != "utf-8"
        if changed:
            mode = path.stat().st_mode & 0o644 | 0o600 if path.is_file() else 0o644
            files.replace(path, text, mode)
        # A full folder is no reason to keep pods from starting, so these two may fail.
        with contextlib.suppress(OSError):
            if content.strip(b"\0") and not existing:
                files.replace(folder / DAMAGED, content, 0o600)
                log.warning("%s was not a valid configuration; it is now %s", path, DAMAGED)
            if not chain.added_by_others(settings, wanted):
                (folder / BACKUP).unlink(missing_ok=True)
            elif _content(folder / BACKUP) != text:
                files.replace(folder / BACKUP, text, 0o600)
    return [path] if changed else []


def make_folder(settings: Settings) -> None:
    """Finds a wrong setting at start, long before the configuration is written."""
    with folders.writing_in(Path(settings.conf_folder), _SETTING):
        pass


def location(folder: Path) -> Path:
    """With cni-exclusive, Cilium renames our file each time, and reads the renamed one."""
    ours, renamed = folder / CONFLIST, folder / _RENAMED_BY_CILIUM
    if not ours.exists() and renamed.is_file():
        called = (name for other in configurations(folder) for name in plugin_types(other))
        return renamed if "cilium-cni" in called else ours
    return ours


def called_plugins(settings: Settings) -> list[str]:
    """The plugins that the configuration calls, or will call once it is written."""
    folder = Path(settings.conf_folder)
    found = plugin_types(location(folder)) or plugin_types(folder / BACKUP)
    return found + [entry["type"] for entry in settings.chained_plugins]


def configurations(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in _ENDINGS and path.is_file())


def read(path: Path) -> Json:
    """The configuration, as a list of plugins. Empty if the file is unreadable or invalid."""
    try:
        return _parse(_content(path))
    except OSError:
        return {}


def plugin_types(path: Path) -> list[str]:
    return [entry["type"] for entry in read(path).get("plugins", [])]


def _restored(settings: Settings) -> Json:
    """The last good configuration, without the entries whose program has been removed since."""
    last = _parse(_content(Path(settings.conf_folder, BACKUP)))

    def is_usable(entry: Json) -> bool:
        path = Path(settings.bin_folder, entry["type"])
        we_install_it = path.name in (*COMPANIONS, *OTHER_PLUGINS)
        bundled = Path(settings.bundled_plugins, path.name)
        return reference.is_present(path) or (we_install_it and bundled.is_file())

    return last | {"plugins": list(filter(is_usable, last.get("plugins", [])))}


def _require_chained_plugins(settings: Settings) -> None:
    paths = [Path(settings.bin_folder, entry["type"]) for entry in settings.chained_plugins]
    if missing := [path for path in paths if not reference.is_present(path)]:
        raise Problem(
            f"IPAMD_CHAINED_PLUGINS calls {some(missing)}, which the host does not have",
            "install that plugin, or correct the setting",
        )


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except (FileNotFoundError, PermissionError):
        return b""


def _parse(content: bytes) -> Json:
    try:
        document = json.loads(content, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(document, dict):
        return {}
    if "plugins" not in document:  # a .conf file, which is one plugin's entry
        document = {"plugins": [document]}
    entries = document["plugins"]
    is_valid = isinstance(entries, list) and all(
        isinstance(entry, dict) and isinstance(entry.get("type"), str) for entry in entries
    )
    return document if is_valid and entries else {}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
