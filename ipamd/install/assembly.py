"""Assembles the plugin's runtime (see `runtime`) from the files that `sources` found.

No machine code changes. patchelf sets the paths of each program's loader and libraries, so that the
runtime does not use the host's. The plugin's #! line cannot run the loader directly instead: the
kernel passes only one argument, and CPython's options need that argument.
"""

import os
import shutil
import subprocess
import sysconfig
from importlib.machinery import SourceFileLoader
from pathlib import Path

from ipamd.errors import Problem, SettingsError
from ipamd.install import checksums, zipapp
from ipamd.install.layout import LOADER, PLUGIN, PROGRAMS, PYTHON
from ipamd.install.sources import Sources

_MODULES = "lib"


def assemble(sources: Sources, on_host: Path, folder: Path) -> None:
    """Writes a runtime to `folder`. The runtime works only at the host path `on_host`."""
    loader = _loader_of(sources.python)
    for library in sources.libraries:
        if library == loader:
            _copy(library, folder / LOADER)
        else:
            _add_library(library, folder / _soname(library))
    for module, path in sources.modules.items():
        _add_module(module, path, folder / _MODULES)
    # A ._pth file makes CPython search for modules only in the folder that the file lists.
    _write(folder / f"{PYTHON}._pth", f"{_MODULES}\n".encode(), 0o644)

    _copy(sources.python, folder / PYTHON)
    if loader:
        _relocate(folder / PYTHON, on_host)
    provided = {_soname(library) for library in sources.libraries}
    for companion in sources.companions:
        copy = folder / PROGRAMS / companion.name
        _copy(companion, copy)
        # Do not patch a static companion, or one that needs a library that the runtime lacks.
        if _loader_of(copy) and provided.issuperset(_needed(copy)):
            _relocate(copy, on_host)
    _write(folder / PROGRAMS / PLUGIN, zipapp.build(on_host / PYTHON), 0o755)
    checksums.record(folder)


def _add_library(source: Path, copy: Path) -> None:
    _copy(source, copy)
    # A library's own RPATH would point to the host's files. Without it, the program's applies.
    if _patchelf(copy, "--print-rpath"):
        _patchelf(copy, "--remove-rpath")


def _add_module(module: str, source: Path, folder: Path) -> None:
    if source.suffix == ".so":
        _add_library(source, folder / source.name)
        return
    stem = module.replace(".", "/") + ("/__init__" if source.stem == "__init__" else "")
    if source.suffix == ".pyc":
        bytecode = source.read_bytes()
    else:
        code = SourceFileLoader(module, str(source)).get_code(module)
        assert code
        bytecode = zipapp.pyc(code)
    _write(folder / f"{stem}.pyc", bytecode, 0o644)


def _relocate(program: Path, on_host: Path) -> None:
    """Points a program at the runtime's loader and libraries."""
    for name in _needed(program):
        if "/" in name:  # some builds of CPython refer to libpython by its path
            _patchelf(program, "--replace-needed", name, Path(name).name)
    _patchelf(program, "--set-interpreter", str(on_host / LOADER))
    # Unlike DT_RUNPATH, DT_RPATH also applies to what libraries and extension modules need.
    _patchelf(program, "--force-rpath", "--set-rpath", str(on_host))


def _needed(program: Path) -> list[str]:
    return _patchelf(program, "--print-needed").splitlines()


def _soname(library: Path) -> str:
    return _patchelf(library, "--print-soname") or library.name


def _loader_of(program: Path) -> Path | None:
    """Returns None for a static program or a script: patchelf fails on those."""
    done = _run_patchelf(program, "--print-interpreter")
    return None if done.returncode else Path(done.stdout.strip()).resolve()


def _patchelf(path: Path, *options: str) -> str:
    done = _run_patchelf(path, *options)
    if done.returncode:
        raise Problem(
            f"patchelf {' '.join(options)} failed on {path} ({done.stderr.strip()[-300:]})",
            "check that its folder has room, and run ipamd with a usual build of CPython",
        )
    return done.stdout.strip()


def _run_patchelf(path: Path, *options: str) -> subprocess.CompletedProcess[str]:
    # pip installs patchelf next to ipamd, in a folder that may not be on PATH.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    patchelf = shutil.which("patchelf", path=folders)
    if not patchelf:
        raise SettingsError(
            "patchelf is missing, and the plugin's runtime cannot be assembled without it",
            "install routed-eni with its dependencies, or install the package patchelf",
        )
    return subprocess.run([patchelf, *options, path], capture_output=True, text=True)


def _copy(source: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, copy)
    copy.chmod(0o755)


def _write(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
