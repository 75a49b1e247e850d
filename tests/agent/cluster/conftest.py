import pytest

from tests.kube.tenancy import ON, Tenancy


@pytest.fixture
def tenancy(join):
    made = []

    def tenancy(start=True, **settings):
        made.append(Tenancy(join(start, **ON | settings)))
        return made[-1]

    yield tenancy
    for each in made:
        each.remove()
