"""The plugin's private Python: this interpreter, its loader and libraries, and a few modules.

Many hosts have no Python, or another libc, so nothing in it may lean on the host's files.
"""

import encodings
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from cni import spec
from ipamd import __version__
from ipamd.errors import Problem
from ipamd.server.install import elf, head_start, zipapp

log = logging.getLogger(__name__)

FOLDER = "aws-cni.d"
_MANIFEST = "checksums.json"
_LOADER = "ld.so"
# Asks a bare interpreter which modules and shared libraries the plugin makes it load.
_PROBE = """
import sys
sys.path.append(sys.argv[1])
specs = [getattr(module, "__spec__", None) for module in sys.modules.values()]
class Witness:  # a module may put another in its place in sys.modules
    def find_spec(*arguments):
        specs.append(sys.meta_path[-1].find_spec(*arguments))
sys.meta_path.insert(-1, Witness)
import cni.courier, cni.offline, json
for part in ("multibytecodec", "codecs_cn", "codecs_hk", "codecs_jp", "codecs_kr", "codecs_tw"):
    try:  # for the locales of East Asia
        __import__("_" + part)
    except ImportError:
        pass
modules = {s.name: s.origin for s in specs if s and s.has_location and s.parent != "cni"}
with open("/proc/self/maps") as maps:
    mapped = {line.split(None, 5)[-1].strip() for line in maps if " r-x" in line}
print(json.dumps([modules, sorted(path for path in mapped if path.startswith("/"))]))
"""


class Private(NamedTuple):
    here: Path  # as the daemon sees it
    on_host: Path

    def adopt(self, program: Path) -> bytes:
        """The program, made to run on these libraries if they are all that it needs."""
        image = program.read_bytes()
        if elf.loader(image) and all((self.here / name).exists() for name in elf.needed(image)):
            return elf.relocated(image, self.on_host / _LOADER, self.on_host)
        return image


def install(bin_folder: Path, on_host: Path) -> Private:
    """Each build has a folder of its own, so a running plugin keeps what it started with."""
    executable = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    name = _fingerprint(executable, on_host)
    private = Private(bin_folder / FOLDER / name, on_host / FOLDER / name)
    if not _is_whole(private.here):
        draft = private.here.with_name(f".{name}")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            _build(draft, executable, private.on_host)
            shutil.rmtree(private.here, ignore_errors=True)
            draft.rename(private.here)
        finally:
            shutil.rmtree(draft, ignore_errors=True)  # or a disk that it has filled would stay full
    if not (private.here / head_start.FROZEN).exists():
        log.warning(
            "the plugin gets no head start with %s, so an ADD takes longer; to try again, "
            "delete %s and restart ipamd",
            *(executable, private.on_host / _MANIFEST),
        )
    os.utime(private.here)
    return private


def remove_old(current: Private) -> None:
    """The one before stays, for plugins that began before the upgrade."""
    others = [path for path in current.here.parent.iterdir() if path != current.here]
    for path in sorted(others, key=lambda path: path.stat().st_mtime)[:-1]:
        shutil.rmtree(path, ignore_errors=True)


def _fingerprint(executable: Path, on_host: Path) -> str:
    """Short, since the #! line must fit in the 128 bytes that kernels before 5.1 read."""
    libc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else ""
    stat = executable.stat()
    facts = (__version__, sys.version, libc, stat.st_size, stat.st_mtime_ns, on_host)
    paths = [*zipapp.SOURCE.glob("*.py"), *Path(__file__).parent.glob("*.py")]
    sources = b"".join(path.read_bytes() for path in sorted(paths))
    return hashlib.sha256(repr(facts).encode() + sources).hexdigest()[:8]


def _is_whole(folder: Path) -> bool:
    try:
        sums = json.loads((folder / _MANIFEST).read_bytes())
        return all(_checksum(folder / name) == value for name, value in sums.items())
    except (OSError, ValueError, AttributeError):
        return False


def _checksum(path: Path) -> int:
    """Of its mode and content. A power cut can leave a new file with its size and no more."""
    with path.open("rb", buffering=0) as file:
        value = os.fstat(file.fileno()).st_mode
        while piece := file.read(1 << 16):
            value = zlib.crc32(piece, value)
    return value


def _build(draft: Path, executable: Path, on_host: Path) -> None:
    contents = _contents(executable, on_host)
    _write(draft, contents)
    trial = head_start.changes(contents, draft)
    if _starts_with(draft, trial, on_host):
        contents |= head_start.changes(contents, on_host)
    else:
        shutil.rmtree(draft / head_start.FROZEN, ignore_errors=True)
    # What the trial left there names the draft's path, or has failed.
    _write(draft, {name: data for name, data in contents.items() if trial.get(name, data) != data})
    (draft / _MANIFEST).write_text(json.dumps({name: _checksum(draft / name) for name in contents}))


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        (folder / name).chmod(0o755 if data.startswith(elf.MAGIC) else 0o644)


def _starts_with(draft: Path, changes: dict[str, bytes], on_host: Path) -> bool:
    """Whether the plugin answers VERSION, which takes both the head start and the usual one."""
    if not changes:
        return False
    _write(draft, changes)
    # Its own ELF header names the loader by the host's path.
    loader = [draft / _LOADER, "--library-path", draft] if (draft / _LOADER).exists() else []
    with tempfile.NamedTemporaryFile(dir=draft) as plugin:
        Path(plugin.name).write_bytes(zipapp.build(on_host / "python"))
        command = [*loader, draft / "python", "-ISc", zipapp.COMMAND, plugin.name]
        try:
            done = subprocess.run(
                list(map(str, command)),
                input=b"",
                env={"CNI_COMMAND": "VERSION"},
                capture_output=True,
                timeout=60,
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
    return done.returncode == 0 and done.stdout == spec.version_document(b"")


def _contents(executable: Path, on_host: Path) -> dict[str, bytes]:
    modules, mapped = _probe(executable)
    # The host's locale picks the codec that Python loads as it starts, so all of them come along.
    for path in Path(encodings.__file__).parent.glob("[a-z]*.py"):
        modules[f"encodings.{path.stem}"] = str(path)

    image = executable.read_bytes()
    contents = {"python._pth": b"lib\n", "python": image}
    seen = {executable}
    if loader := elf.loader(image):
        contents["python"] = elf.relocated(image, on_host / _LOADER, on_host)
        contents[_LOADER] = Path(loader).read_bytes()
        seen.add(Path(loader).resolve())
    for module, origin in modules.items():
        path = Path(origin)
        stem = "lib/" + module.replace(".", "/") + ("/__init__" if path.stem == "__init__" else "")
        if path.suffix == ".py":
            code = SourceFileLoader(module, origin).get_code(module)
            assert code
            contents[f"{stem}.pyc"] = zipapp.pyc(code)
        elif path.suffix == ".pyc":
            contents[f"{stem}.pyc"] = path.read_bytes()
        else:
            contents[f"lib/{path.name}"] = elf.without_search_path(path.read_bytes())
            seen.add(path.resolve())
    for path in set(map(Path, mapped)) - seen:
        library = path.read_bytes()
        contents[elf.soname(library) or path.name] = elf.without_search_path(library)
    return contents


def _probe(executable: Path) -> tuple[dict[str, str], list[str]]:
    environment = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
    command = [str(executable), "-ISc", _PROBE, str(zipapp.SOURCE.parent)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Problem(
            f"{executable} cannot load the plugin's modules ({done.stderr.strip()[-300:]})",
            "run ipamd with a CPython that has its standard library",
        )
    modules, mapped = json.loads(done.stdout)
    return modules, mapped
