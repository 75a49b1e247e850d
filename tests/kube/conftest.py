import pytest

from tests.kube.in_process import Cluster
from tests.kube.proxy import Proxy, private_network


@pytest.fixture
def cluster(api, tmp_path):
    with private_network(), Proxy(api, tmp_path) as proxy:
        yield Cluster(api, proxy, tmp_path)
