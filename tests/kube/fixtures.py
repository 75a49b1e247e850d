"""One API server for each test process, and nodes that join it."""

import pytest

from tests.kube.administrator import Administrator
from tests.kube.apiserver import ApiServer
from tests.kube.member import Member, rights


@pytest.fixture(scope="session")
def api(lab, tmp_path_factory):
    server = ApiServer(lab, tmp_path_factory.mktemp("apiserver"))
    yield server
    server.remove()


@pytest.fixture
def admin(api):
    made = Administrator(api)
    yield made
    made.remove_configs()


@pytest.fixture
def join(api, launch):
    """Launches a node with a Node and a service account. Arguments in capitals are settings."""
    members = []

    def join(start=True, granted=None, **settings):
        node = launch(start=False, **settings)
        members.append(Member(api, node, granted or rights(settings)))
        if start:
            members[-1].start()
        return members[-1]

    yield join
    for member in members:
        member.leave()
