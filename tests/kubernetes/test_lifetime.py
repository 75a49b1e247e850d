"""How a Kubernetes lab starts and ends."""

import pytest

from ipamd.errors import Problem
from ipamd.lab import cgroups
from ipamd.lab.client import Lab, LabSpec
from ipamd.lab.folder import StateFolder
from tests.kubernetes.workloads import ON_THE_CLUSTER
from tests.thorough import thorough

pytestmark = ON_THE_CLUSTER


@thorough
def test_a_wrong_setting_ends_the_lab_with_the_daemons_words(tmp_path):
    spec = LabSpec(nodes=1, env={"WARM_IP_TARGET": "many"}, kubernetes=True)
    with pytest.raises(Problem, match=r"(?s)exited with status 1.*WARM_IP_TARGET"):
        Lab.up(spec, tmp_path / "lab")
    assert not (tmp_path / "lab").exists()


@thorough
def test_ending_a_lab_removes_its_cgroups(tmp_path):
    spec = LabSpec(nodes=1, start_daemons=False, kubernetes=True)
    with Lab.up(spec, tmp_path / "lab") as lab:
        groups = cgroups.recorded(StateFolder(lab.folder).cgroups).values()
        assert any((group / "node-1/kubepods").is_dir() for group in groups)
    assert not any(group.exists() for group in groups)


def test_a_plain_lab_says_how_to_get_kubernetes(lab):
    with pytest.raises(Problem, match="lab up --kubernetes"):
        lab.locate("control-plane")
