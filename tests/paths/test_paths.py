"""Real connections by every way in `table.py`, beside each kube-proxy and on each back end."""

import itertools
import json
import subprocess
import sys

import pytest

from tests.datapath.test_ipvlan import GUEST, ROOT
from tests.paths import in_guest
from tests.paths.on_kubernetes import OnKubernetes
from tests.thorough import thorough


class InGuest:
    def __init__(self, guest):
        self._guest = guest
        self._failures = {}

    def failures(self, proxy, backend, external_snat, first):
        while (backend, external_snat) not in self._failures:
            line = self._guest.stdout.readline()
            assert line, "the guest ended before it came to this"
            *run, failures = json.loads(line)
            self._failures[tuple(run)] = failures
        return self._failures[backend, external_snat]


@pytest.fixture(scope="module")
def on_kubernetes():
    site = OnKubernetes()
    with site.lab:
        site.set_up()
        yield site
        site.site.close()


@pytest.fixture(scope="module")
def under_the_guest_kernel():
    command = [*GUEST, sys.executable, "-m", in_guest.__name__]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as guest:
        yield InGuest(guest)
        guest.kill()


def run(site, *choices):
    proxy, backend, external_snat, first = choices
    snat = "external SNAT" if external_snat else "SNAT"
    name = f"{proxy} proxy, {backend} back end, {snat}, {first} first"
    marks = [pytest.mark.xdist_group(site), *([] if choices in IN_EVERY_RUN else [thorough])]
    if site == "under_the_guest_kernel":
        marks.append(pytest.mark.emulated)
    return pytest.param(site, *choices, id=name, marks=marks)


MODES = ("iptables", "nftables")
IN_EVERY_RUN = [
    (*each, first)
    for each in (("iptables", "nftables", True), ("nftables", "iptables", False))
    for first in ("proxy", "daemon")
]
RUNS = [
    *(run("under_the_guest_kernel", "ipvs", *each, "daemon") for each in in_guest.RUNS),
    *(
        run("on_kubernetes", *each)
        for each in itertools.product(MODES, MODES, (False, True), ("proxy", "daemon"))
    ),
]


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("site", "proxy", "backend", "external_snat", "first"), RUNS)
def test_every_server_is_reached_and_sees_the_right_source(
    request, site, proxy, backend, external_snat, first
):
    failures = request.getfixturevalue(site).failures(proxy, backend, external_snat, first)
    assert not failures, "\n".join(failures)
