"""Finds the files that a runtime is assembled from, and names the runtime after their content."""

import encodings
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ipamd.errors import Problem
from ipamd.install import checksums, elf, zipapp
from ipamd.install.layout import COMPANIONS, OTHER_PLUGINS, PREBUILT

_INSTALLER = Path(__file__).parent


class Sources(NamedTuple):
    python: Path
    modules: dict[str, Path]  # standard library modules, by name
    libraries: list[Path]  # including the loader
    companions: list[Path]


def find(bundled: Path) -> Sources:
    """Finds the files of the running CPython, and the reference plugins in `bundled`."""
    python = Path(sys.executable).resolve()
    modules, mapped = _probe(python)
    # The host's locale decides which codec CPython loads at start, so include all codecs.
    for path in Path(encodings.__file__).parent.glob("[a-z]*.py"):
        modules[f"encodings.{path.stem}"] = path
    extensions = {path.resolve() for path in modules.values() if path.suffix == ".so"}
    libraries = sorted(mapped - extensions - {python})
    companions = [bundled / name for name in COMPANIONS if (bundled / name).is_file()]
    # Outside an image, `bundled` has the host's own plugins, which run on the host's libraries.
    if (bundled / PREBUILT).is_dir():
        companions += filter(elf.loader_of, (bundled / name for name in OTHER_PLUGINS))
    return Sources(python, modules, libraries, companions)


def runtime_name(sources: Sources, on_host: Path) -> str:
    """A digest of everything that decides the runtime's content.

    It cannot be a digest of the assembled files, because some of those contain the name.
    """
    paths = [
        sources.python,
        *(path for _, path in sorted(sources.modules.items())),
        *sources.libraries,
        *sources.companions,
        *sorted(zipapp.SOURCE.glob("*.py")),
        *sorted(_INSTALLER.glob("*.py")),
    ]
    listing = [str(on_host), *(f"{path.name} {checksums.sha256(path)}" for path in paths)]
    # Short, because kernels before 5.1 read only 128 bytes of the plugin's #! line.
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:8]


def _probe(python: Path) -> tuple[dict[str, Path], set[Path]]:
    # Drop all other variables, so that a library from LD_PRELOAD, for example, is not copied.
    environment = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
    # Use the same options as the plugin: from CPython 3.13, -c itself imports a module.
    program = (_INSTALLER / "probe.py").read_text()
    command = [str(python), "-ISc", program, str(zipapp.SOURCE.parent)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Problem(
            f"{python} cannot load the plugin's modules ({done.stderr.strip()[-300:]})",
            "run ipamd with a CPython that has its standard library",
        )
    modules, mapped = json.loads(done.stdout)
    return {name: Path(path) for name, path in modules.items()}, set(map(Path, mapped))
