"""Streaming lists. The lab's API server streams Events, and refuses to stream from its cache."""

import json

import pytest

from ipamd.kube.client import Resource
from ipamd.kube.watch import Watch
from tests.kube.in_process import fail_once, listed

pytestmark = pytest.mark.xdist_group("apiserver")


def is_stream(request):
    return "sendInitialEvents" in request.query


def test_a_long_list_is_streamed_where_the_server_can(cluster):
    cluster.create("a", "b")
    assert listed(cluster.watch(paged=True)) == ["a", "b"]
    assert is_stream(cluster.proxy.requests[0])
    assert cluster.lists() == []


def test_it_is_read_in_pages_where_the_servers_etcd_is_too_old(cluster):
    cluster.api.grant(name := f"{cluster.name}-more", {"namespaces": ["list", "watch"]})
    cluster.name = name
    cluster.trust(cluster.api.authority.pem)
    watch = Watch(
        cluster.client(), Resource("namespaces"), lambda n: n["metadata"]["name"], paged=True
    )
    assert "default" in listed(watch)
    assert is_stream(cluster.proxy.requests[0])
    assert cluster.lists()[0].query["limit"] == "250"


ADDED = {"type": "ADDED", "object": {"metadata": {"name": "gone"}, "message": "gone"}}


@pytest.mark.parametrize("answer", [(422, b"{}"), (200, json.dumps(ADDED).encode() + b"\n")])
def test_a_stream_that_is_refused_or_ends_early_counts_for_nothing(cluster, answer):
    cluster.create("a")
    failed = fail_once(cluster, is_stream, *answer)
    assert listed(cluster.watch(paged=True)) == ["a"]
    assert failed
