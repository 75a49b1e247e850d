"""Debian's kernel, downloaded on first use and unpacked into the user's cache, not installed.

`python -m ipamd.lab.guest.image` fetches it ahead of time.
"""

import lzma
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ipamd.errors import Problem
from ipamd.lab.environment import program, search_path
from ipamd.lab.kubernetes.programs import cache_folder, locked

_DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# The guest has no hardware for the other nine tenths of the modules.
_KEPT = re.compile(
    r"(arch|crypto|lib|net|drivers/virtio|fs/(9p|fscache|netfs|overlayfs))/.*"
    r"|drivers/char/virtio_console\..*|drivers/net/((ipvlan|vxlan|bonding|wireguard)/)?[^/]*"
)
_XZ_MAGIC = b"\xfd7zXZ\0"


class Image(NamedTuple):
    root: Path

    @property
    def kernel(self) -> Path:
        return self.root / "kernel"

    @property
    def modules(self) -> Path:
        """The folder of modules. Its name is the kernel's release."""
        return next((self.root / "lib/modules").iterdir())

    def files_to_load(self, *modules: str) -> list[Path]:
        """The files of these modules and of their dependencies, in load order."""
        place = ["--dirname", str(self.root), "--set-version", self.modules.name]
        listed = _run("modprobe", *place, "--config=/dev/null", "--show-depends", "-a", *modules)
        return list(map(Path, dict.fromkeys(re.findall(r"^insmod (.*?) *$", listed, re.M))))


def fetch() -> Image:
    root = cache_folder() / "guest-1"
    if not root.exists():
        with locked("guest"):
            if not root.exists():
                _install(root)
    return Image(root)


def _install(root: Path) -> None:
    architecture = _DEBIAN_ARCHITECTURES.get(platform.machine())
    if architecture is None or shutil.which("apt-get", path=search_path()) is None:
        raise Problem(
            "the guest's kernel comes from Debian's archive, through apt, for x86-64 or Arm64",
            "run this on Debian, or in a container of it",
        )
    print(f"Fetching Debian's kernel into {root}", file=sys.stderr)
    work = root.with_name("guest-download")
    shutil.rmtree(work, ignore_errors=True)
    try:
        _run("dpkg-deb", "--extract", _download(architecture, work), work / "package")
        _pick(work / "package", work / "image")
        (work / "image").rename(root)
    except OSError as error:
        raise Problem(
            f"the guest's kernel could not be unpacked in {work} ({error.strerror})",
            "make 1 GB of room there, or set XDG_CACHE_HOME to another folder",
        ) from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _download(architecture: str, work: Path) -> Path:
    # Use new package lists: the machine's may name a kernel that is no longer in the archive.
    (work / "lists/partial").mkdir(parents=True)
    own = [f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}", "-oAPT::Sandbox::User=root"]
    _run("apt-get", *own, "-qq", "update")
    needs = _run("apt-cache", *own, "depends", f"linux-image-{architecture}")
    package = re.search(r"Depends: (linux-image-\S+)", needs)
    if package is None:
        raise Problem(
            f"apt's sources offer no linux-image-{architecture}", "add Debian's main archive"
        )
    _run("apt-get", *own, "-qq", "download", package[1], cwd=work)
    return next(work.glob("*.deb"))


def _pick(package: Path, image: Path) -> None:
    [modules] = (*package.glob("lib/modules/*"), *package.glob("usr/lib/modules/*"))
    kept = [*modules.glob("modules.*")]
    for file in modules.glob("kernel/**/*.ko*"):
        if _KEPT.fullmatch(str(file.relative_to(modules / "kernel"))):
            kept.append(file)
    for file in kept:
        place = image / "lib/modules" / file.relative_to(modules.parent)
        place.parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)
    _run("depmod", "--basedir", image, modules.name)
    kernel = (package / f"boot/vmlinuz-{modules.name}").read_bytes()
    Image(image).kernel.write_bytes(_unpacked(kernel))


def _unpacked(kernel: bytes) -> bytes:
    """Decompress the kernel once here. Under emulation it would take seconds at every boot."""
    try:
        inner = lzma.LZMADecompressor().decompress(kernel[kernel.index(_XZ_MAGIC) :])
    except (ValueError, lzma.LZMAError):
        return kernel
    return inner if inner.startswith(b"\x7fELF") else kernel


def _run(name: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(
        [program(name), *arguments],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        raise Problem(
            f"{name} failed on the guest's kernel ({said})",
            f"check that apt reaches Debian's archive, delete {cache_folder()}/guest-*, and retry",
        )
    return done.stdout


if __name__ == "__main__":
    try:
        fetch()
    except Problem as problem:
        sys.exit(str(problem))
