"""Times as people and logs write them."""

from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipamd.diagnose import times
from ipamd.errors import Problem

NOW = datetime(2026, 3, 15, 12, 0, 30, tzinfo=timezone(timedelta(hours=1), "CET"))
SECOND = "2026-03-14T09:26:53.000Z", "2026-03-14T09:26:53.999Z"
MINUTE = "2026-03-14T09:26:00.000Z", "2026-03-14T09:26:59.999Z"
SPANS = {
    SECOND: [
        *("1773480413", " @1773480413\r\n", "2026-03-14T09:26:53Z", "2026-03-14t09:26:53z"),
        *("2026-03-14 09:26:53 UTC", "2026-03-14 10:26:53", "2026-03-14T04:26:53-05:00"),
        *("Sat Mar 14 10:26:53 CET 2026", "14/Mar/2026:09:26:53 +0000", "20260314T092653Z"),
        *("2026-03-14 11:26:53 UTC+2", "2026-03-14 01:26:53 -0800 PST", "14.03.2026 10:26:53"),
        *('"2026-03-14\u00a009:26:53Z"', "March 14, 2026, 10:26:53 AM"),
    ],
    MINUTE: ["yesterday 10:26", "10:26 yesterday", "Yesterday at 09:26 UTC", "2026-03-14T09:26Z"],
    ("2026-03-14T09:26:53.250Z",) * 2: ["1773480413250", "2026-03-14T09:26:53.25Z"],
    ("2026-03-15T09:30:30.000Z",) * 2: ["90m", "1h30m ago", "90 minutes ago", "now-1.5h", "-90min"],
    ("2026-03-13T23:00:00.000Z", "2026-03-14T22:59:59.999Z"): ["yesterday", "2026-03-14"],
    (SECOND[0], "2026-03-14T09:27:53.999Z"): ["1773480413 1773480473", "1773480413\t1773480473"],
    (MINUTE[0], "2026-03-14T10:00:59.999Z"): [
        *("yesterday 10:26-11:00", "2026-03-14 10:26..11:00", "Saturday 09:26 to 10:00 UTC"),
        "2026-03-14 09:26..2026-03-14 10:00 UTC",
    ],
    ("2026-03-15T10:00:30.000Z", "2026-03-15T11:00:30.000Z"): ["an hour ago..now"],
}


@pytest.mark.parametrize(("text", "span"), [(t, s) for s, texts in SPANS.items() for t in texts])
def test_each_way_to_write_a_time(text, span):
    assert tuple(map(times.as_text, times.read(text, NOW))) == span


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a time"),
        ("14", "is not a time"),
        ("last tea time", "is not a time"),
        ("March 2026", "is not a time"),
        ("2026-02-30", "is not a time"),
        ("03/02/2026 10:00", "either way round"),
        ("2026-03-14 10:00 PST", "PST is not known"),
        ("14:00", "in the future"),
        ("now..2h ago", "ends before it begins"),
    ],
)
def test_a_time_that_could_be_misread_is_refused(text, cause):
    with pytest.raises(Problem, match=cause):
        times.read(text, NOW)


@given(st.text("0123456789 :-+./TZ@agohmdyesr", max_size=30) | st.text(max_size=10))
def test_any_text_is_refused_or_reaches_a_node_as_the_same_span(text):
    try:
        span = times.read(text, NOW)
    except Problem:
        return
    assert times.read(str(span), NOW.astimezone(UTC)) == pytest.approx(span, abs=0.001)
