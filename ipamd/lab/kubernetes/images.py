"""Builds the lab's images with no registry, and keeps them in the cache by their content.

Ours comes from packaging/Containerfile, on a Debian base that mmdebstrap makes. This runs on the
machine, before the lab's namespaces exist, since apt and pip need its network.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ipamd import __version__
from ipamd.errors import Problem
from ipamd.lab import environment
from ipamd.lab.kubernetes.programs import cache_folder, locked

CHECKOUT = Path(__file__).parents[3]
OURS = f"localhost/routed-eni:{__version__}"
BUSYBOX = "localhost/busybox:latest"

_SUITE = "bookworm"
BASE = f"localhost/debian-minimal:{_SUITE}"
_FRESH = "localhost/routed-eni:fresh"
_SOURCES = (
    "cni/**/*.py",
    "ipamd/**/*.py",
    "ipamd/aws/data/**/*.json",
    "ipamd/aws/data/NOTICE",
    "packaging/Containerfile*",
    "packaging/*requirements.txt",
)
# Another lab may be about to load an older archive.
_KEEP_SECONDS = 600
# How this machine reaches its package mirrors. The build sees these, and the image keeps none.
_CLIENT_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pip.conf")
_CLIENT_VARIABLES = ("PIP_INDEX_URL", "PIP_TRUSTED_HOST")
# buildah makes a lock file in /etc/cni and caches in /var/lib, which are not ours to leave behind.
_PRIVATELY = """
mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /var/lib && mkdir /run/etc /run/work &&
mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work /etc &&
rm -f /etc/resolv.conf && printf %s "$0" >/etc/resolv.conf && exec "$@"
"""


def ours() -> Path:
    """An OCI archive of the image that this checkout makes."""
    if not (CHECKOUT / "packaging/Containerfile").is_file():
        raise Problem(
            f"{CHECKOUT} has no packaging/Containerfile to build the image from",
            "run the lab from a checkout, after scripts/setup",
        )
    paths = sorted(path for pattern in _SOURCES for path in CHECKOUT.glob(pattern))
    context = {str(path.relative_to(CHECKOUT)): path.read_bytes() for path in paths}
    return _archive(OURS, context, _build_on_own_base)


def build_afresh(base: str, archive: Path, arguments: Sequence[str]) -> None:
    """Builds our image with no cached layer. `arguments` are NAME=VALUE for the Containerfile."""
    with locked("images"):
        if base == BASE and _identity(BASE) is None:
            _make_base()
        options = [f"--build-arg={each}" for each in arguments]
        _build_ours(_FRESH, CHECKOUT, base, "--pull", "--no-cache", *options)
        _buildah("push", _FRESH, f"oci-archive:{archive}:{OURS}")
        _buildah("rmi", _FRESH)


def busybox() -> Path:
    """An image for test pods. It sleeps, so it serves as the sandbox image too."""
    program = environment.program("busybox")
    if subprocess.run(["ldd", program], capture_output=True).returncode == 0:
        raise Problem(f"{program} needs shared libraries", "install the package busybox-static")
    recipe = (
        "FROM scratch\nCOPY busybox /bin/\n"
        'RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install -s /bin; mkdir -pm 1777 /tmp"]\n'
        'ENV PATH=/bin\nCMD ["sleep", "2147483647"]\n'
    )
    context = {"busybox": Path(program).read_bytes(), "Containerfile": recipe.encode()}

    def build(folder: Path) -> None:
        (folder / "busybox").chmod(0o755)
        _build(BUSYBOX, folder, "--pull-never")

    return _archive(BUSYBOX, context, build)


def _archive(image: str, context: Mapping[str, bytes], build: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256()
    for name, content in context.items():
        digest.update(f"{name} {len(content)} ".encode() + content)
    stem = image.partition("/")[2].partition(":")[0]
    archive = cache_folder() / f"{stem}-{digest.hexdigest()[:16]}.tar"
    with locked("images"):
        if not archive.exists():
            print(f"Building {image}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
                folder, draft = Path(scratch, "context"), Path(scratch, "image.tar")
                for name, content in context.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(content)
                build(folder)
                _buildah("push", "--disable-compression", image, f"oci-archive:{draft}:{image}")
                draft.rename(archive)
        archive.touch()
        for other in cache_folder().glob(f"{stem}-*.tar"):
            if other.stat().st_mtime < time.time() - _KEEP_SECONDS:
                other.unlink()
    return archive


def _build_on_own_base(folder: Path) -> None:
    if _identity(BASE) is None:
        _make_base()
    _build_ours(OURS, folder, BASE, "--pull-never", "--layers")


def _build_ours(image: str, folder: Path, base: str, *options: str) -> None:
    recipe = folder / "packaging/Containerfile"
    volumes = [f"--volume={path}:{path}:ro" for path in _CLIENT_FILES if os.path.isfile(path)]
    with tempfile.NamedTemporaryFile("w", buffering=1, dir=cache_folder()) as settings:
        settings.write(f"[global]\ncert = {_CLIENT_FILES[0]}\n{_pip_mirror()}")
        volumes.append(f"--volume={settings.name}:/root/.pip/pip.conf:ro")
        files = (f"--file={recipe}", f"--ignorefile={recipe}.dockerignore")
        _build(image, folder, f"--build-arg=BASE={base}", *files, *volumes, *options)


def _pip_mirror() -> str:
    return "".join(
        f"{name.removeprefix('PIP_').lower()} = {os.environ[name]}\n"
        for name in _CLIENT_VARIABLES
        if name in os.environ
    )


def _build(image: str, folder: Path, *options: str) -> None:
    before = _identity(image)
    _buildah("bud", "--isolation=chroot", f"--tag={image}", *options, str(folder))
    if before not in (None, _identity(image)):
        _buildah("rmi", str(before))


def _make_base() -> None:
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        _bootstrap(tarball := Path(scratch, "base.tar"))
        container = _buildah("from", "scratch").strip()
        try:
            _buildah("add", container, str(tarball), "/")
            _buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
            _buildah("commit", container, BASE)
        finally:
            _buildah("rm", container)


def _bootstrap(tarball: Path) -> None:
    print(f"Making {BASE}, once", file=sys.stderr)
    mirrors: list[str] = []
    if shutil.which("apt-get"):
        query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"]
        mirrors = _run(query).split()[:1]
    _run(
        [
            *(environment.program("unshare"), "--mount", environment.program("mmdebstrap")),
            *("--variant=apt", "--include=ca-certificates"),
            *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")),
            "--dpkgopt=path-include=/usr/share/doc/*/copyright",
            *(_SUITE, str(tarball), *mirrors),
        ]
    )


def _identity(image: str) -> str | None:
    listed = _buildah("images", "--no-trunc", "--format={{.Name}}:{{.Tag}} {{.ID}}")
    return dict(line.split() for line in listed.splitlines()).get(image)


def _buildah(*arguments: str) -> str:
    resolver = Path("/etc/resolv.conf")
    return _run(
        [
            *(environment.program("unshare"), "--mount", "sh", "-c", _PRIVATELY),
            resolver.read_text() if resolver.exists() else "",
            *(environment.program("buildah"), f"--root={cache_folder() / 'layers'}"),
            *("--runroot=/run/buildah", "--storage-driver=overlay", *arguments),
        ]
    )


def _run(command: list[str]) -> str:
    env = os.environ | {"PATH": environment.search_path()}
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "\n".join([*done.stdout.splitlines()[-3:], *done.stderr.splitlines()[-12:]])
        raise Problem(
            f"the lab could not build its images:\n{said}\n",
            f"check that apt and pip work here, and that {cache_folder()} is not on an overlay",
        )
    return done.stdout
