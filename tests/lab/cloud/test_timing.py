"""EC2's delays and rate limits. On a busy machine a reply may be late, but never early."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ipamd.errors import Problem
from ipamd.lab.cloud.timing import RateLimits


def timed(call, *args, **params):
    start = time.monotonic()
    return call(*args, **params), time.monotonic() - start


def test_an_enis_life_takes_realistic_time(new_site, time_when):
    site = new_site(latency="realistic")
    assert site.metadata("mac") == site.primary.mac
    eni, took = timed(site.create)
    assert took >= 0.4

    start = time.monotonic()
    attachment, took = timed(site.attach, eni)
    assert took >= 0.75
    assert time_when(lambda: eni in site.ports) - start >= 0.75 + 0.5
    assert time_when(lambda: site.about(eni, "interface-id") == eni) - start >= 0.75 + 1
    assert site.truth(eni)["Attachment"]["Status"] == "attached"

    start = time.monotonic()
    site.ec2.detach_network_interface(AttachmentId=attachment)
    truth = site.truth(eni)
    assert (truth["Status"], truth["Attachment"]["Status"]) == ("in-use", "detaching")
    with pytest.raises(Problem, match="is currently in use"):
        site.cloud.admin("DeleteNetworkInterface", {"NetworkInterfaceId": eni})
    assert timed(site.assign, 1)[1] >= 0.5
    assert timed(site.find)[1] >= 0.15
    assert time_when(lambda: eni not in site.ports) - start >= 2.5
    assert site.truth(eni)["Status"] == "available"


def test_calls_are_delayed_in_parallel(new_site):
    site = new_site(latency="realistic")
    with ThreadPoolExecutor(10) as threads:
        enis, took = timed(lambda: set(threads.map(lambda _: site.create(), range(10))))
    assert len(enis) == 10
    assert took < 10 * 0.4


def test_a_flood_of_one_action_is_throttled_and_others_are_not(site):
    form = f"Action=DeleteTags&ResourceId.1={site.eni}"
    answered = 0
    while (reply := site.http("POST", site.ec2_url, body=form))[0] == 200:
        answered += 1
        assert answered < 1000
    assert answered >= 50
    assert (reply[0], site.cloud.log()[-1]["error"]) == (503, "RequestLimitExceeded")
    assert site.assign(1)


@pytest.mark.parametrize(
    ("action", "size", "refill"), [("DescribeSubnets", 100, 20), ("CreateTags", 50, 5)]
)
def test_buckets_refill_at_their_rate_up_to_their_size(action, size, refill):
    limits = RateLimits()
    admitted = [sum(limits.admits(action, now) for _ in range(200)) for now in (0, 1, 1000)]
    assert admitted == [size, refill, size]
