"""It need only run: tests are not timed."""

from ipamd.datapath.pods import ipvlan
from scripts.benchmarks import datapath
from scripts.benchmarks.figures import Options
from tests.thorough import thorough


@thorough
def test_the_datapath_benchmark_measures_each_path_or_says_that_it_left_it_out():
    figures = {figure.name: figure for figure in datapath.run(Options(seed=1, short=True))}
    left_out = figures.pop("ipvlan paths left out, for want of it in the kernel").value
    assert all(figure.value > 0 for figure in figures.values())
    assert figures["throughput, one node, veth against ptp"].at_least == 0.92
    assert "round trip, two nodes, veth against host" in figures
    assert ("throughput, two nodes, ipvlan" in figures) == (not left_out)
    assert bool(left_out) == bool(ipvlan.lacking((4,)))
