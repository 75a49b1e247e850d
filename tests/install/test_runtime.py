"""The plugin's runtime, installed in a temporary folder. None of this needs the lab."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ipamd import config, install
from ipamd.errors import Problem
from ipamd.install import runtime

BUNDLED = Path("/usr/lib/cni")
HOST_BIN = Path("/opt/cni/bin")
INSTALL = "import os; from ipamd import config, install; install.plugins(config.load(os.environ))"


@pytest.fixture
def folder():
    """pytest's own folders are too long for the plugin's #! line."""
    with tempfile.TemporaryDirectory() as made:
        yield Path(made, "bin")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The bundled plugins and the prebuilt runtime, as the image's build leaves them."""
    bundled = tmp_path_factory.mktemp("image")
    for name in ("loopback", "portmap", "static"):
        shutil.copy(BUNDLED / name, bundled)
    subprocess.run([sys.executable, "-m", "ipamd.install", bundled], check=True)
    return bundled


def install_in(folder, **env):
    """Returns the runtime that the plugin names."""
    install.plugins(config.load({"HOST_CNI_BIN_PATH": str(folder)} | env))
    return runtime_of(folder)


def runtime_of(folder):
    return Path((folder / "aws-cni").read_bytes().split()[0][2:].decode()).parent


def versions(plugin):
    done = subprocess.run([plugin], input=b"", env={"CNI_COMMAND": "VERSION"}, capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["supportedVersions"]


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder): (path.stat().st_mode, path.read_bytes()) for path in files}


def loaded_libraries(program):
    """The files that the program's loader picks, by name."""
    listed = subprocess.check_output([program], env={"LD_TRACE_LOADED_OBJECTS": "1"}, text=True)
    return {name: Path(path) for name, path in re.findall(r"(lib\S+) => (\S+)", listed)}


def test_the_plugins_load_only_unchanged_copies_of_the_machines_libraries(folder):
    current = install_in(folder)
    originals = loaded_libraries(sys.executable)
    for program in (current / "python", folder / "loopback", folder / "portmap"):
        copies = loaded_libraries(program)
        assert {path.parent for path in copies.values()} == {current}
        assert copies["libc.so.6"].read_bytes() == originals["libc.so.6"].read_bytes()


def test_the_interpreters_code_and_data_are_as_they_were_shipped(folder):
    def section(program, name):
        command = ["readelf", f"--hex-dump={name}", program]
        return subprocess.run(command, capture_output=True, check=True).stdout

    copy = install_in(folder) / "python"
    for name in (".text", ".rodata", ".data"):
        assert section(copy, name) == section(sys.executable, name) != b""


def test_the_interpreter_has_the_codecs_that_a_hosts_locale_may_ask_for(folder):
    codecs = ("EUC-JP", "EUC-KR", "GB18030", "GBK", "BIG5", "BIG5-HKSCS", "KOI8-R", "ISO-8859-15")
    program = f"for name in {codecs}: 'a'.encode(name)"
    done = subprocess.run([install_in(folder) / "python", "-ISc", program], capture_output=True)
    assert done.returncode == 0, done.stderr


def test_a_fixed_libc_of_the_same_version_size_and_date_reaches_the_host(folder, tmp_path):
    original = loaded_libraries(sys.executable)["libc.so.6"].read_bytes()
    libc = tmp_path / "libc.so.6"
    env = {"HOST_CNI_BIN_PATH": str(folder), "LD_LIBRARY_PATH": str(tmp_path)}
    runtimes = []
    for revision in (b"1", b"2", b"3"):
        libc.write_bytes(original + revision)
        os.utime(libc, (0, 0))
        subprocess.run([sys.executable, "-c", INSTALL], env=env, check=True)
        runtimes.append(runtime_of(folder))
        for program in (runtimes[-1] / "python", folder / "portmap"):
            assert loaded_libraries(program)["libc.so.6"].read_bytes() == original + revision
        assert "1.0.0" in versions(folder / "aws-cni")
    assert [path.exists() for path in runtimes] == [False, True, True]


def test_a_fixed_companion_reaches_the_host(folder, tmp_path):
    portmap = Path(shutil.copy(BUNDLED / "portmap", tmp_path))
    install_in(folder, IPAMD_BUNDLED_PLUGINS=str(tmp_path))
    portmap.write_bytes(portmap.read_bytes() + b"the fix")
    install_in(folder, IPAMD_BUNDLED_PLUGINS=str(tmp_path))
    assert b"the fix" in (folder / "portmap").read_bytes()
    assert "1.0.0" in versions(folder / "portmap")


def test_a_second_install_rewrites_nothing(folder):
    def identities():
        return {path: path.stat().st_ctime_ns for path in folder.rglob("*") if path.is_file()}

    install_in(folder)
    before = identities()
    install_in(folder)
    assert identities() == before


@pytest.mark.parametrize(
    "damage",
    [
        "chmod -x python",
        "dd if=/dev/zero of=lib/encodings/utf_8.pyc bs=100 count=1 conv=notrunc status=none",
        "rm libc.so.6",
        "echo 'raise SystemExit(1)' > lib/enum.py",
        "echo {} > checksums.json; rm ld.so",
        ": > checksums.json",
        ": > ../../aws-cni",
    ],
)
def test_the_next_install_repairs_damage(folder, damage):
    current = install_in(folder)
    before = contents(folder)
    subprocess.run(damage, shell=True, cwd=current, check=True)
    assert install_in(folder) == current
    assert contents(folder).keys() == before.keys()
    assert json.loads((current / "checksums.json").read_text())
    assert "1.0.0" in versions(folder / "aws-cni")


def test_a_disabled_bandwidth_plugin_still_runs_after_many_upgrades(folder, tmp_path):
    portmap = Path(shutil.copy(BUNDLED / "portmap", tmp_path))
    bandwidth = Path(shutil.copy(BUNDLED / "bandwidth", tmp_path))
    runtimes = set()
    for upgrade in range(5):
        if upgrade == 3:
            bandwidth.unlink()  # the host's copy now depends on a runtime that is getting old
        portmap.write_bytes(portmap.read_bytes() + b"newer")
        env = {"IPAMD_BUNDLED_PLUGINS": str(tmp_path), "ENABLE_BANDWIDTH_PLUGIN": str(not upgrade)}
        runtimes.add(install_in(folder, **env))
        assert "0.4.0" in versions(folder / "bandwidth")
    assert (len(runtimes), sum(path.exists() for path in runtimes)) == (5, 3)


def test_every_file_is_synced_before_it_gets_its_name(folder, tmp_path):
    trace = tmp_path / "trace"
    calls = "--trace=fsync,rename,renameat,renameat2"
    command = ["strace", "--decode-fds=path", calls, "-o", trace, sys.executable, "-c", INSTALL]
    subprocess.run(command, env=os.environ | {"HOST_CNI_BIN_PATH": str(folder)}, check=True)
    synced, durable = set(), set()
    for line in trace.read_text().splitlines():
        if found := re.match(r"fsync\(\d+<(.*)>\)", line):
            synced.add(Path(found[1]))
        elif line.startswith("rename"):
            old, new = map(Path, re.findall(r'"(.*?)"', line))
            durable |= {new / path.relative_to(old) for path in synced if path.is_relative_to(old)}
    assert {folder / path for path in contents(folder)} <= durable
    assert folder / "aws-cni" in durable


def test_a_bundled_companion_that_cannot_use_our_libraries_is_copied_unchanged(folder, tmp_path):
    (tmp_path / "loopback").write_text("#!/bin/sh\n")
    shutil.copy(shutil.which("ip"), tmp_path / "portmap")  # it needs libmnl
    install_in(folder, IPAMD_BUNDLED_PLUGINS=str(tmp_path))
    for name in ("loopback", "portmap"):
        assert (folder / name).read_bytes() == (tmp_path / name).read_bytes()


def test_a_prebuilt_runtime_is_only_copied(folder, image, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/none")  # so nothing could be assembled
    current = runtime.install(folder, HOST_BIN, image)
    assert contents(current) == contents(image / "aws-cni.prebuilt" / current.name)


def test_a_damaged_prebuilt_runtime_is_refused(folder, image, tmp_path):
    damaged = shutil.copytree(image, tmp_path / "image")
    next(damaged.rglob("libc.so.6")).write_bytes(b"")
    with pytest.raises(Problem, match="does not match its checksums"):
        runtime.install(folder, HOST_BIN, damaged)
    assert contents(folder) == {}


def test_the_image_also_serves_a_host_with_another_bin_folder(folder, image):
    current = install_in(folder, IPAMD_BUNDLED_PLUGINS=str(image))
    for plugin in ("aws-cni", "loopback", "portmap", "static"):
        assert "1.0.0" in versions(folder / plugin)
    assert loaded_libraries(folder / "static")["libc.so.6"].parent == current


def test_a_bin_folder_too_long_for_the_plugins_first_line_is_refused(folder):
    with pytest.raises(Problem, match="set HOST_CNI_BIN_PATH to a shorter path"):
        install_in(folder / ("x" * 200))
