"""The fleet's simulation, at a hundredth of its size. It checks each address that a pod gets."""

import asyncio
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from ipamd import config
from scripts.benchmarks import charts, fleet
from scripts.benchmarks.figures import Figure
from scripts.benchmarks.fleet import daemon, day
from scripts.benchmarks.fleet.account import THROTTLED, Account, Range, Refusal
from scripts.benchmarks.fleet.clock import VirtualLoop
from scripts.benchmarks.fleet.scenarios import SCENARIOS, UNTUNED, Arrival, Node, Scenario
from scripts.benchmarks.fleet.simulation import BY_ADDRESS, BY_ENI, OURS, POLICIES, simulate
from tests.thorough import thorough


def one_node(pods, arrivals, seconds=300):
    return Scenario(seconds, 1, [Node(pods, 1)], arrivals, range(1))


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_pod_starts_with_fewer_calls_and_idle_addresses_than_the_models_need(name):
    scenario = SCENARIOS[name](random.Random(1), 0.01)
    outcomes = {policy: simulate(scenario, policy, 1) for policy in POLICIES}
    figures = {figure.name: figure for figure in fleet.judge(name, scenario, outcomes)}
    assert figures[f"{name}: pods never started, ours"].met
    assert figures[f"{name}: idle addresses, ours"].met
    assert outcomes[OURS].calls.total() < outcomes[BY_ADDRESS].calls.total()
    assert outcomes[BY_ADDRESS].throttled.total() > 0


@thorough
@pytest.mark.parametrize("name", ["rolling update", "churn", "full subnet", "outage"])
def test_a_tenth_of_the_fleet_makes_few_more_calls_than_the_model_that_keeps_an_eni(name):
    scenario = SCENARIOS[name](random.Random(1), 0.1)
    ours, model = (simulate(scenario, policy, 1).calls.total() for policy in (OURS, BY_ENI))
    assert ours <= 1.25 * model


@pytest.mark.parametrize("name", UNTUNED)
def test_every_pod_starts_in_the_scenarios_that_the_pool_was_not_tuned_to(name):
    scenario = UNTUNED[name](random.Random(1), 0.001)
    for policy in (OURS, BY_ENI):
        outcome = simulate(scenario, policy, 1)
        assert (outcome.unstarted, len(outcome.waits) > 50) == (0, True)


def test_a_node_ends_each_hour_of_churn_and_outage_with_the_same_tasks_and_few_more_entries():
    first, *later = day.play(seed=1, nodes=1, hours=4)
    assert all(hour.tasks == first.tasks and hour.calls > 0 for hour in later)
    assert later[-1].entries < 1.5 * first.entries


def test_the_footprint_counts_what_a_nested_collection_gains():
    node = SimpleNamespace(parts=[{"history": []}])
    entries, size = day.footprint(node)
    node.parts[0]["history"] += range(1000, 1100)
    assert day.footprint(node)[0] == entries + 100
    assert day.footprint(node)[1] > size + 100 * 8


def test_the_chart_shows_every_value_of_every_policy(tmp_path):
    kinds = "p99 wait", "EC2 calls", "idle addresses"
    names = [f"{s}: {kind}, {p}" for s in SCENARIOS | UNTUNED for kind in kinds for p in POLICIES]
    figures = [Figure(name, value, at_most=1) for value, name in enumerate(names, 700)]
    charts.draw_fleet(figures, tmp_path / "fleet.svg")
    shown = re.findall(r">(7\d\d)(?:\.0)?</text>", (tmp_path / "fleet.svg").read_text())
    assert sorted(map(int, shown)) == [figure.value for figure in figures]


def test_a_seed_gives_one_outcome_in_any_process():
    script = (
        "import random; from scripts.benchmarks.fleet import SCENARIOS, simulate;"
        "scenario = SCENARIOS['join'](random.Random(1), 0.005);"
        "print([simulate(scenario, 'ours', seed) for seed in (1, 2)])"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )
        for hash_seed in "12"
    )
    assert first == second
    _, one_seed, another = first.split(b"Outcome")
    assert one_seed.partition(b"unstarted")[0] != another.partition(b"unstarted")[0]


def test_the_account_grants_fifty_changes_at_once_and_then_five_a_second():
    loop = VirtualLoop(0)
    account = Account(loop, 1, lambda _: False)
    machine = account.launch("i-1", Range(1, "zone"), 0)

    async def granted_by_second():
        granted = []
        for _ in range(3):
            granted.append(0)
            for _ in range(80):
                try:
                    query = {"NetworkInterfaceId": "eni-0"}
                    account.call(machine, "ModifyNetworkInterfaceAttribute", query)
                    granted[-1] += 1
                except Refusal as refusal:
                    codes.add(refusal.code)
            await asyncio.sleep(1)
        return granted

    codes = set()
    assert loop.run(granted_by_second()) == [50, 5, 5]
    assert (codes, account.throttled.total()) == ({THROTTLED}, 180)


def test_a_pod_that_needs_a_new_eni_waits_for_a_create_an_attach_and_the_link():
    outcome = simulate(one_node(0, [Arrival(0, 0)] * 40), OURS, 1)
    assert sorted(set(outcome.waits)) == pytest.approx([0, 0.5, 0.4 + 0.75 + 0.5])


def test_a_quiet_node_makes_no_call_but_for_the_sweep():
    outcome = simulate(one_node(10, [Arrival(0, 0)], seconds=3600), OURS, 1)
    assert outcome.calls.keys() <= {"DescribeNetworkInterfaces"}
    assert outcome.calls.total() <= 2


@pytest.mark.parametrize(
    ("policy", "prefixes", "held"),
    [(BY_ENI, False, 87), (BY_ADDRESS, False, 42), (BY_ENI, True, 64), (BY_ADDRESS, True, 48)],
)
def test_the_model_settles_where_its_setting_says(policy, prefixes, held):
    arrivals = [Arrival(at, 0, 400 if at >= 40 else 9999) for at in range(70)]
    outcome = simulate(replace(one_node(0, arrivals, 1200), prefixes=prefixes), policy, 1)
    assert (outcome.unstarted, outcome.held) == (0, held)


def test_an_address_that_is_handed_out_too_soon_ends_the_run(monkeypatch):
    monkeypatch.setattr(daemon, "_SETTINGS", config.load({"IP_COOLDOWN_PERIOD": "0"}))
    with pytest.raises(AssertionError, match="while it was cooling"):
        simulate(one_node(0, [Arrival(0, 0, 1), *[Arrival(5, 0)] * 10]), OURS, 1)


def test_a_node_whose_addresses_keep_changing_lists_the_subnets_every_fifteen_minutes():
    waves = [Arrival(at, 0, 100) for at in range(0, 3600, 700) for _ in range(10)]
    calls = simulate(one_node(0, waves, seconds=3600), OURS, 1).calls
    assert calls["AssignPrivateIpAddresses"] + calls["UnassignPrivateIpAddresses"] > 8
    assert 3 <= calls["DescribeSubnets"] <= 4
