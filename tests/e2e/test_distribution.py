"""The demo, from the script and from installations outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.thorough import usually

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*argv, cwd):
    return subprocess.run(argv, cwd=cwd, capture_output=True, text=True)


def succeeds(*argv, cwd):
    done = run(*argv, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_fails_when_a_check_does(tmp_path):
    done = run(ROOT / "scripts/demo", "--env", "AWS_VPC_K8S_CNI_EXTERNALSNAT=true", cwd=tmp_path)
    assert done.returncode == 1
    assert "pod to internet" in done.stdout


@pytest.mark.parametrize("source", usually(["wheel", "git"], 0))
def test_the_demo_passes_from_an_installation(tmp_path, source):
    if source == "wheel":
        succeeds(UV, "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
        [wheel] = tmp_path.glob("*.whl")
        requirement = f"{wheel}[lab]"
    else:
        requirement = f"routed-eni[lab] @ git+{ROOT.as_uri()}"
    succeeds(UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    pins = ROOT / "requirements-dev.txt"
    succeeds(
        UV, "pip", "install", "--python", "venv", "--constraint", pins, requirement, cwd=tmp_path
    )
    assert "All checks passed" in succeeds("venv/bin/ipamctl", "lab", "demo", cwd=tmp_path)
