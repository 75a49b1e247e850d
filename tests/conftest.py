"""One lab for each test process, and fresh nodes in it for each test."""

import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from ipamd.install.layout import COMPANIONS
from ipamd.lab.client import Lab, LabSpec
from tests import seeds
from tests.kube.fixtures import admin, api, join  # noqa: F401
from tests.nodes import LabNode
from tests.thorough import THOROUGH
from tests.vpc import Vpc

settings.register_profile(
    "seeded",
    max_examples=seeds.scaled(100),
    derandomize=not seeds.SEED,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["PATH"] += ":/usr/sbin:/sbin"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if seeds.SEED:
        config.option.hypothesis_seed = str(seeds.SEED)


def pytest_collection_modifyitems(config, items):
    if not THOROUGH:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Its daemons copy a prebuilt runtime, as the image's do. That saves a third of each start."""
    bundled = tmp_path_factory.mktemp("bundled")
    for name in COMPANIONS:
        shutil.copy(f"/usr/lib/cni/{name}", bundled)
    subprocess.run([sys.executable, "-m", "ipamd.install", bundled], check=True)
    with Lab.up(LabSpec(nodes=0, env={"IPAMD_BUNDLED_PLUGINS": str(bundled)})) as running:
        yield running


@pytest.fixture
def vpc(lab):
    with Vpc(lab) as additions:
        yield additions


@pytest.fixture
def subnet(vpc):
    """`subnet(size=24, tags=None, zone="us-east-1a", secondary=False)` gives (ID, CIDR)."""
    return vpc.subnet


@pytest.fixture
def group(vpc):
    """`group(admits=[group IDs or CIDRs])` gives the ID of a new security group."""
    return vpc.group


@pytest.fixture
def launch(lab, vpc):  # `vpc`, so that nodes go before the subnets and groups that they use
    """Launches a node. Keyword arguments in capitals are its daemon's settings.

    Those in lower case are for `Lab.add_node`.
    """
    nodes = []

    def launch(instance_type="t3.small", start=True, **env):
        options = {name: env.pop(name) for name in list(env) if name.islower()}
        nodes.append(LabNode(lab, instance_type, {k: str(v) for k, v in env.items()}, **options))
        if start:
            nodes[-1].start()
        return nodes[-1]

    yield launch
    lab.clear_faults()
    lab.set_policy(None)
    logs = [node.log() for node in nodes]
    for node, log in zip(nodes, logs, strict=True):
        print(f"--- {node.name}\n{log}")
        node.remove()
    assert not any("Traceback" in log for log in logs)
