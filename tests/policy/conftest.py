import pytest


@pytest.fixture
def wire():
    """A placeholder. `on_a_node` makes the real one, in the thread that runs the test."""


@pytest.fixture
def table():
    """A placeholder, like `wire`."""
