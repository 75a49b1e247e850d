"""A short chaos run is judged in full. A benchmark of speed need only run: tests are not timed."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.thorough import thorough

BENCH = Path(__file__).parents[2] / "scripts/bench"
pytestmark = pytest.mark.timeout(900)


def bench(*arguments):
    done = subprocess.run(
        [BENCH, *arguments, "--short", "-o", "json"], capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)[arguments[0]]


def test_a_short_chaos_run_keeps_every_invariant():
    done, figures = bench("chaos", "--check")
    assert [figure for figure in figures if figure["met"] is False] == [], done.stderr
    assert done.returncode == 0


@thorough
def test_the_add_benchmark_times_every_contender():
    _, figures = bench("add")
    medians = [figure["value"] for figure in figures if figure["name"].endswith(", median")]
    assert len(medians) == 7  # an ADD and a DEL for each of three, and the bare interpreter
    assert all(medians)


@thorough
def test_the_footprint_benchmark_measures_memory_and_cpu_beside_kube_proxy():
    _, figures = bench("footprint")
    values = {figure["name"]: figure["value"] for figure in figures}
    assert all(values.values())
    assert values["of that in grpcio's own threads"] < values["idle CPU, with kube-proxy running"]


@thorough
def test_a_short_soak_leaves_nothing_of_its_pods():
    done, figures = bench("soak")
    counts = [figure for figure in figures if figure["target"] == "<= 0"]
    assert counts
    assert all(figure["met"] for figure in counts), done.stderr
