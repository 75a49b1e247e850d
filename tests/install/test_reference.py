"""Which of a host's reference plugins are replaced by ours, and which stay."""

import os
import shutil
from pathlib import Path

import pytest

from ipamd import config, install
from ipamd.install import reference
from ipamd.install.programs import Programs

REAL = Path("/usr/lib/cni/tuning").read_bytes()


def build(release, speaks="0.4.0", newest="1.0.0", more=""):
    """It answers as a reference plugin does: with no command, it names its release."""
    return f"""#!/bin/sh
if [ "$CNI_COMMAND" ]; then echo '{{"supportedVersions": ["{speaks}"]}}'
else printf 'CNI tuning plugin {release}\\nCNI protocol versions supported: 0.1.0, {newest}' >&2
fi
{more}""".encode()


OURS = build("v1.3.0", more="# the rest")


@pytest.fixture
def tuning(tmp_path):
    """The host's file, and a function that installs the other reference plugins."""
    (tmp_path / "image").mkdir()
    (tmp_path / "bin").mkdir()
    env = {"HOST_CNI_BIN_PATH": f"{tmp_path}/bin", "IPAMD_BUNDLED_PLUGINS": f"{tmp_path}/image"}

    def run(bundled=OURS):
        write(tmp_path / "image/tuning", bundled)
        return Programs(config.load(env)).install_others()

    return tmp_path / "bin/tuning", run


def write(path, content):
    path.write_bytes(content)
    path.chmod(0o755)


HOSTS = {
    "a newer release": (build("v1.10.0"), True),
    "another build of the same release": (build("v1.3.0"), True),
    "a build that names no release": (REAL, True),
    "one whose loader only the host has": (REAL.replace(b"/ld-linux", b"/ld-other"), True),
    "one that needs a library that only the host has": (REAL.replace(b"libc.so", b"libx.so"), True),
    "a wrapper of a program that only the host has": (b"#!/bin/sh\n/none/tuning\n", True),
    "one that speaks a later CNI": (build("version unknown", newest="1.1.0"), True),
    "one that speaks no CNI as late as ours": (build("version unknown", newest="0.4.0"), False),
    "an older release": (build("v1.2.9"), False),
    "one too old for the configuration": (build("version unknown", "0.3.1"), False),
    "an empty file": (b"", False),
    "zeros": (bytes(len(REAL)), False),
    "100 bytes of a program": (REAL[:100], False),
    "a page of a program": (REAL[:4096], False),
    "half a program": (REAL[: len(REAL) // 2], False),
    "one that only fails": (b"#!/bin/sh\nexit 1\n", False),
    "one that answers nothing": (b"#!/bin/sh\n", False),
    "ours, with some bytes changed": (OURS.replace(b"rest", b"r\0st"), False),
}


@pytest.mark.parametrize("kind", HOSTS)
def test_a_hosts_plugin_stays_unless_it_is_older_or_broken(tuning, kind):
    (path, run), (content, stays) = tuning, HOSTS[kind]
    write(path, content)
    run()
    assert path.read_bytes() == (content if stays else OURS)
    assert install.is_ours(path) != stays


def test_our_own_copy_follows_the_image_whatever_its_release(tuning):
    path, run = tuning
    for bundled in (build("v1.9.1"), build("v1.3.0"), REAL, OURS):
        assert (run(bundled), run(bundled), path.read_bytes()) == ([path], [], bundled)


def test_a_hosts_identical_copy_does_not_become_ours(tuning):
    path, run = tuning
    write(path, OURS)
    assert (run(), install.is_ours(path)) == ([], False)


def test_our_copy_gets_its_mode_back(tuning):
    path, run = tuning
    run()
    path.chmod(0o644)
    assert (run(), os.access(path, os.X_OK)) == ([path], True)


def test_a_link_to_a_plugin_of_the_host_stays(tuning, tmp_path):
    path, run = tuning
    path.symlink_to(shutil.copy("/usr/lib/cni/tuning", tmp_path))
    assert (run(), path.is_symlink(), reference.is_broken(path)) == ([], True, False)
