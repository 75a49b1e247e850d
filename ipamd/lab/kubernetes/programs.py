"""Kubernetes, etcd, Helm and CoreDNS, installed from conda-forge on first use into a cache.

`python -m ipamd.lab.kubernetes.programs` installs them ahead of time.
"""

import asyncio
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ipamd.errors import Problem

VERSION = "1.34.3"
_COREDNS = "1.8.4"
_PACKAGES = (
    f"kubernetes-server=={VERSION}",
    f"kubernetes-node=={VERSION}",
    f"kubernetes-client=={VERSION}",
    "kubernetes-helm>=4.2,<5",
    "etcd>=3.4,<4",
)


def cache_folder() -> Path:
    """Outside the checkout, so that every clone shares it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "routed-eni").resolve()


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other processes from making the same thing in the cache at the same time."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        lock = (cache_folder() / f"{name}.lock").open("w")
    except OSError as error:
        raise Problem(
            f"the lab cannot write in {cache_folder()} ({error.strerror})",
            "set XDG_CACHE_HOME to a folder that you can write",
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def folder() -> Path:
    """The folder that holds Kubernetes, etcd and Helm."""
    return _installed(f"kubernetes-{VERSION}", f"Kubernetes {VERSION}", _PACKAGES)


def coredns() -> Path:
    """Only the tests of domain names use it."""
    return _installed(f"coredns-{_COREDNS}", "CoreDNS", (f"coredns=={_COREDNS}",)) / "coredns"


def _installed(name: str, what: str, packages: tuple[str, ...]) -> Path:
    prefix = cache_folder() / name
    whole = prefix / ".installed"
    if not whole.exists():
        with locked("programs"):
            if not whole.exists():
                _install(prefix, what, packages)
                whole.touch()
    return prefix / "bin"


def find(name: str) -> Path:
    """One of etcd, helm, kubectl, kubelet, kube-apiserver, kube-proxy and their like."""
    path = folder() / name
    if not path.is_file():
        raise Problem(f"{path} is missing", f"delete {path.parents[1]}, and try again")
    return path


def _install(prefix: Path, what: str, packages: tuple[str, ...]) -> None:
    try:
        import rattler
        from rattler import exceptions
    except ImportError:
        raise Problem(
            f"the lab needs py-rattler to install {what}",
            "install this package with its lab extra, as routed-eni[lab]",
        ) from None
    downloads = prefix.with_name("downloads")

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, downloads / "packages", show_progress=False)

    print(f"Installing {what} in {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        asyncio.run(install())
    except (
        exceptions.GatewayError,
        exceptions.InstallerError,
        exceptions.SolverError,
        OSError,
    ) as error:
        raise Problem(
            f"{what} could not be installed from conda-forge ({error})",
            "check that this machine reaches conda-forge and has 2 GB free, and try again",
        ) from None
    shutil.rmtree(downloads, ignore_errors=True)


if __name__ == "__main__":
    try:
        folder()
        coredns()
    except Problem as problem:
        sys.exit(str(problem))
