"""The programs that the lab needs, and environment variables that keep them off the real AWS."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from ipamd.errors import Problem

# Set under `lab guest`, where Python is some thirty times slower and the lab waits longer for it.
GUEST = "ROUTED_ENI_GUEST"
TIMEOUT_FACTOR = 10 if GUEST in os.environ else 1
# The lab's cloud lets this key do everything.
AWS_ADMINISTRATOR = {
    "AWS_ACCESS_KEY_ID": "AKIALABADMINISTRATOR",
    "AWS_SECRET_ACCESS_KEY": "lab",
    "AWS_DEFAULT_REGION": "us-east-1",
}

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_PACKAGES = {
    "ip": "iproute2",
    "iptables-restore": "iptables",
    "nft": "nftables",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
_KUBERNETES_PACKAGES = {
    "buildah": "buildah",
    "busybox": "busybox-static",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ctr": "containerd",
    "mmdebstrap": "mmdebstrap",
    "runc": "runc",
}
_GUEST_PACKAGES = {
    "busybox": "busybox-static",
    "depmod": "kmod",
    "modprobe": "kmod",
    "setpriv": "util-linux",
}
_EMULATOR_PACKAGES = {"x86_64": "qemu-system-x86", "aarch64": "qemu-system-arm"}


def search_path() -> str:
    """The caller's PATH, plus our own programs and sbin, which an ordinary user's PATH lacks."""
    folders = (*os.get_exec_path(), str(Path(sys.executable).parent), *_SYSTEM_PATH)
    return os.pathsep.join(dict.fromkeys(folders))


def program(name: str) -> str:
    path = shutil.which(name, path=search_path())
    if path is None:
        package = (_PACKAGES | _KUBERNETES_PACKAGES | _GUEST_PACKAGES).get(name, "that has it")
        raise Problem(
            f"the lab needs the program {name}, which is not on PATH",
            f"install the package {package}",
        )
    return path


def check_programs() -> None:
    for name in _PACKAGES:
        program(name)


def check_kubernetes() -> None:
    if os.geteuid() != 0:
        raise Problem("the lab's Kubernetes needs root, for its cgroups and images", "use sudo")
    _check_packages("Kubernetes", _PACKAGES | _KUBERNETES_PACKAGES)


def check_guest(architecture: str) -> str:
    """Returns the emulator's path."""
    if architecture not in _EMULATOR_PACKAGES:
        raise Problem(f"the lab has no guest for {architecture}", "use an x86-64 or Arm64 machine")
    emulator = f"qemu-system-{architecture}"
    _check_packages("guest", _GUEST_PACKAGES | {emulator: _EMULATOR_PACKAGES[architecture]})
    return program(emulator)


def _check_packages(part: str, packages: Mapping[str, str]) -> None:
    missing = {
        package
        for name, package in packages.items()
        if shutil.which(name, path=search_path()) is None
    }
    if missing:
        raise Problem(
            f"the lab's {part} needs these Debian packages: {' '.join(sorted(missing))}",
            "install them, or run scripts/setup --all",
        )


def clean() -> dict[str, str]:
    """Just enough of the caller's environment to start this same Python with this same code."""
    kept = ("HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "TMPDIR", GUEST)
    env = {name: os.environ[name] for name in kept if name in os.environ}
    if folders := os.environ.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))
    return env | {"PATH": search_path()}


def inherited(lab_variables: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment, with the lab's AWS variables in place of the caller's.

    A PATH among those is added to the caller's.
    """
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
    }
    path = os.pathsep.join(filter(None, [search_path(), lab_variables.get("PATH")]))
    return {**env, **lab_variables, "PATH": path}


def aws(ec2_url: str, metadata_url: str, sts_url: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": ec2_url,
        "AWS_ENDPOINT_URL_EC2": ec2_url,
        "AWS_ENDPOINT_URL_STS": sts_url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata_url,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
