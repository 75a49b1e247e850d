"""Settings that a Node's labels and annotations give."""

import pytest

from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")


def settings(**values):
    return {f"settings.routed-eni/{name}": text for name, text in values.items()}


def test_an_annotation_overrides_a_label_and_that_the_daemons_own_value(join):
    member = join(WARM_IP_TARGET=1)
    node = member.node

    def sized_by(text):
        eventually(lambda: node.report()["pool"]["sizing"] == text)

    member.mark(labels=settings(WARM_IP_TARGET="2"))
    node.settle(held=2)
    member.mark(annotations=settings(WARM_IP_TARGET=" 5 "))
    node.settle(held=5)
    member.mark(annotations=settings(WARM_IP_TARGET=None))
    sized_by("WARM_IP_TARGET=2")
    member.mark(labels=settings(WARM_IP_TARGET=""))
    sized_by("by demand")
    member.mark(labels=settings(WARM_IP_TARGET=None))
    sized_by("WARM_IP_TARGET=1")

    member.mark(labels=settings(ENABLE_PREFIX_DELEGATION="true", MINIMUM_IP_TARGET="20"))
    eventually(lambda: any(eni.get("Ipv4Prefixes") for eni in node.enis()))
    address = node.add("web")["web"]
    assert node.reachable("web", address)


def test_a_setting_that_cannot_be_had_changes_nothing_and_is_named(join):
    member = join(instance_type="t2.small", WARM_IP_TARGET=1)
    member.mark(labels=settings(WARM_IP_TARGET="2"))
    member.node.settle(held=2)
    wrong = {
        "WARM_IP_TARGET": "many",
        "POD_MTU": "1500",
        "WARM_IP_TARGT": "3",
        "ENABLE_PREFIX_DELEGATION": "true",
    }
    member.mark(labels=settings(**wrong, MAX_ENI="1"))

    [event] = eventually(lambda: member.events(member.name))
    assert event["reason"] == "InvalidSetting"
    for text in (event["message"], "\n".join(member.warnings())):
        assert all(f"{key} is ignored" in text for key in settings(**wrong))
    pool = member.node.report()["pool"]
    assert (pool["sizing"], pool["max_enis"]) == ("WARM_IP_TARGET=2", 1)
