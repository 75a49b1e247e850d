"""What a release holds, and what a security review looks for in its image."""

import json
import re
import subprocess
import tarfile

import pytest

from ipamd import __version__
from ipamd.lab.kubernetes import images
from scripts.releasing import contents, sbom

pytestmark = [pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(1500)]

NAME = f"routed-eni-{__version__}"


@pytest.fixture(scope="module")
def image():
    return contents.read(images.ours())


def release(*options):
    command = [images.CHECKOUT / "scripts/release", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_no_layer_has_the_lab_a_compiler_a_package_manager_or_a_setuid_program(image):
    unwanted = re.compile(
        r".*bin/(apt(-.*)?|dpkg(-.*)?|pip[\d.]*|uv|perl|(.*-)?(gcc|cc|g\+\+|as|ld|make|go))"
        r"|.*/(ipamd/(ctl/)?lab|pip|ensurepip|setuptools|moto|rattler)/.*\.py"
    )
    assert [path for path in image.paths if unwanted.fullmatch(path)] == []
    assert [
        path for path, each in image.paths.items() if each.isfile() and each.mode & 0o6000
    ] == []
    assert "opt/routed-eni/ipamd/takeover.py" in image.paths


def test_every_library_of_the_image_is_pinned_by_hash_and_has_its_notice(image):
    text = (images.CHECKOUT / "packaging/requirements.txt").read_text()
    pinned = set(re.findall(r"^(\S+)==(\S+).* \\\n +--hash=sha256:", text, re.M))
    found = list(sbom.components(image))
    assert {(c.name, c.version) for c in found if c.purl.startswith("pkg:pypi")} == pinned
    packages = [each for each in found if not each.purl.startswith("pkg:golang")]
    assert [each.name for each in packages if not (each.notices or each.licence)] == []


def test_one_script_builds_a_whole_release(tmp_path):
    out = tmp_path / "new folder"
    done = release("--image", images.ours(), "--repository=example.com/cni", "--out", out)
    assert done.returncode == 0, done.stderr
    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=out, text=True)
    assert {line.removesuffix(": OK") for line in checked.splitlines()} == {
        f"routed_eni-{__version__}-py3-none-any.whl",
        *(f"{NAME}{end}" for end in ("-image.tar", ".tgz", ".yaml", ".cdx.json")),
        "NOTICES.txt",
    }
    assert f"example.com/cni:{__version__}" in (out / f"{NAME}.yaml").read_text()
    with tarfile.open(out / f"{NAME}.tgz") as chart:
        assert b"example.com/cni" in chart.extractfile("routed-eni/values.yaml").read()
    listed = json.loads((out / f"{NAME}.cdx.json").read_text())["components"]
    names = {each["name"] for each in listed}
    assert names >= {"libc6", "iptables", "boto3", "cni-plugins", "github.com/vishvananda/netlink"}
    assert "apt" not in names
    notices = (out / "NOTICES.txt").read_text()
    assert all(word in notices for word in ("Amazon.com", "GNU C Library", "Python Software"))

    again = release("--image", images.ours(), "--out", out)
    assert (again.returncode, "is not an empty folder" in again.stderr) == (1, True)
    wrong = release("--image", out / f"{NAME}.tgz", "--out", tmp_path / "other")
    assert (wrong.returncode, "not an OCI archive" in wrong.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == [out]
