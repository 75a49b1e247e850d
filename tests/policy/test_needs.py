"""The watches that a node plans hold everything that decides its pods' verdicts."""

from random import Random

from ipamd.policy import needs
from ipamd.policy.api import DIRECTIONS, Peer, Term, selects
from ipamd.policy.needs import Need, Scope
from tests import seeds
from tests.policy import naive
from tests.policy.clusters import NODE
from tests.policy.tiered_clusters import TieredCluster


def planned(index):
    def matching(selector):
        return [name for name, each in index.namespaces.items() if selects(selector, each.labels)]

    wanted = {
        need
        for endpoint in index.endpoints.values()
        for way in DIRECTIONS
        if endpoint.veths
        for need in needs.of_tiers(index.tiers(endpoint, way), way)
    }
    return needs.plan({n: needs.scopes(n, matching) for n in wanted - {needs.SERVICE_RANGE}})


def is_watched(scopes, kind, item):
    metadata = item["metadata"]
    return item.get("spec", {}).get("nodeName") == NODE or any(
        scope.kind == kind
        and scope.namespace in ("", metadata.get("namespace"))
        and selects(scope.labels, metadata.get("labels", {}))
        for scope in scopes
    )


def test_no_verdict_depends_on_an_object_that_is_not_watched():
    left_out = 0
    for seed in seeds.some(150):
        cluster = TieredCluster(Random(seed))
        verdicts = {each: naive.passes(cluster, NODE, *each) for each in cluster.connections(20)}
        scopes = planned(cluster.index)
        for kind in ("pods", "services", "nodes"):
            objects = getattr(cluster, kind)
            for key in [key for key, item in objects.items() if not is_watched(scopes, kind, item)]:
                del objects[key]
                left_out += kind == "pods"
        assert {each: naive.passes(cluster, NODE, *each) for each in verdicts} == verdicts, seed
    assert left_out > 50


def test_too_many_watches_are_merged_into_wider_ones_that_still_hold_every_need():
    def plan(selector_of):
        wanted = [Need("pods", Peer(f"ns-{n}", selector_of(n))) for n in range(200)]
        narrowest = {need: needs.scopes(need, list) for need in wanted}
        found = needs.plan(narrowest)
        assert all(needs.is_held(need, narrowest[need], found) for need in wanted)
        return found

    web = (Term("app", ("web",), True),)
    assert plan(lambda _: web) == {Scope("pods", "", web)}
    assert plan(lambda n: (Term("app", (str(n),), True),)) == {Scope("pods")}


def test_a_label_that_a_query_cannot_hold_only_widens_the_watch():
    good, bad = Term("app", ("web",), True), Term("a,b", ("c) or (d",), True)
    assert needs.widest(Need("pods", Peer((), (good, bad)))) == Scope("pods", "", (good,))
