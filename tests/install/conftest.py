"""Here a daemon assembles the runtime itself, and has all the reference plugins to install."""

from functools import partial

import pytest


@pytest.fixture
def launch(launch):
    return partial(launch, IPAMD_BUNDLED_PLUGINS="/usr/lib/cni")
