"""EC2 and metadata failing, lagging and being changed from outside."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.nodes import eventually


def free_address(node):
    return next(
        a["address"] for e in node.report()["enis"] for a in e["addresses"] if a["state"] == "warm"
    )


def test_nothing_is_removed_or_handed_out_on_metadatas_word(launch):
    node = launch(WARM_IP_TARGET=1)
    _, far = node.on_both_enis()
    node.settle(held=5)
    released = free_address(node)
    node.fault("metadata-stale")
    node.stop()
    node.lab.fault("take-address", address=released, keep=True)
    node.lab.fault("metadata-omit", eni=node.enis()[1]["NetworkInterfaceId"])
    node.start()
    looks = len(node.calls("DescribeNetworkInterfaces"))
    eventually(lambda: len(node.calls("DescribeNetworkInterfaces")) > looks, 60)
    node.settle(enis=2, held=5)
    assert node.reachable("far", far)
    assert set(node.add("x", "y").values()) <= node.held().keys()


@pytest.mark.parametrize(
    "action",
    [
        "CreateNetworkInterface",
        "AttachNetworkInterface",
        "AssignPrivateIpAddresses",
        "ModifyNetworkInterfaceAttribute",
    ],
)
def test_a_lost_reply_makes_no_duplicate_and_no_leak(launch, action):
    node = launch(start=False, WARM_IP_TARGET=1, MINIMUM_IP_TARGET=5)
    node.fault("lose-reply", action=action, count=1)
    if action == "CreateNetworkInterface":  # so that looking for it cannot help
        node.fault("hide-new-enis", seconds=2)
    node.start()
    node.settle(enis=2, held=5)
    eventually(lambda: all(eni["Attachment"]["DeleteOnTermination"] for eni in node.enis()))
    assert len(node.tagged_enis()) == 1
    assert "ReplyLost" in [call["error"] for call in node.calls(action)]
    assert not node.calls("Unassign") + node.calls("Delete")
    pods = node.add(*"abcde")
    assert all(node.reachable(name, address) for name, address in pods.items())


def test_an_address_taken_from_outside_is_withdrawn_reclaimed_or_reported(launch):
    node = launch("m5.large", WARM_IP_TARGET=2)
    pods = node.add("lucky", "unlucky")
    node.settle(held=4)
    spare = free_address(node)
    node.lab.fault("take-address", address=spare, keep=True)
    node.lab.fault("take-address", address=str(pods["unlucky"]), keep=True)
    node.lab.fault("take-address", address=str(pods["lucky"]))
    assert not node.reachable("lucky", pods["lucky"], 0.3)
    eventually(lambda: node.reachable("lucky", pods["lucky"], 0.3), 60)
    eventually(lambda: f"cannot get {pods['unlucky']}/32 back for default/unlucky" in node.log())
    assert node.metric("awscni_force_removed_ips") == 2
    assert set(node.add("a", "b", "c").values()) <= node.held().keys()


@pytest.mark.parametrize("deleted", [False, True])
def test_pods_get_their_traffic_back_after_their_eni_is_taken_away(launch, deleted):
    node = launch(WARM_ENI_TARGET=0)
    _, far = node.on_both_enis()
    node.settle()
    node.lab.fault("take-eni", eni=node.enis()[1]["NetworkInterfaceId"], delete=deleted)
    eventually(lambda: node.reachable("far", far, 0.3), 60)
    node.settle(enis=2, held=6)
    assert len(node.tagged_enis()) == 1
    assert node.metric("awscni_force_removed_enis") == 1


def test_a_pod_gets_no_address_of_an_eni_whose_link_is_yet_to_show(launch):
    node = launch(WARM_ENI_TARGET=0)
    node.add("a", "b", "c")
    node.fault("late-link", seconds=3)
    assert node.reachable("d", node.add("d")["d"], timeout=0.9)


def test_throttled_nodes_back_off_and_all_finish_while_warm_pods_start(launch):
    warm = launch()
    cold = [launch(start=False, WARM_ENI_TARGET=2) for _ in range(2)]
    warm.lab.fault("throttle")
    for node in cold:
        node.start(wait=False)
    eventually(lambda: all(len(node.calls()) >= 4 for node in cold), 90)
    warm.add("a", "b")
    for node in cold:
        first, *_, last = (call["start"] for call in node.calls()[:4])
        assert last - first >= 0.25 + 0.5 + 1
    warm.lab.clear_faults()
    for node in cold:
        eventually(lambda n=node: len(n.held()) == 6, 90)


@pytest.mark.parametrize("action", ["CreateNetworkInterface", "AttachNetworkInterface"])
def test_a_missing_permission_is_named_and_works_once_granted(launch, action):
    node = launch()
    node.fault("deny", action=action)
    node.add("a", "b", "c")
    assert f"ec2:{action}" in node.refused("d").text
    node.lab.clear_faults()
    node.add("d")


def test_with_ec2_and_metadata_down_at_start_it_serves_what_it_had_confirmed(launch):
    node = launch(WARM_ENI_TARGET=1)
    _, far = node.on_both_enis()
    node.settle(enis=3)
    node.kill()
    node.fault("outage")
    node.fault("metadata-down")
    node.start()
    assert node.reachable("far", far)
    assert node.reachable("new", node.add("new")["new"])
    assert node.get(61678, "/readyz")[0] == 200, "an outage must not block a rollout"


def test_a_terminated_instance_leaves_no_eni(launch):
    node = launch(WARM_ENI_TARGET=3)
    node.settle(enis=3)
    node.fault("terminate")
    assert node.tagged_enis() == []


def test_the_sweep_deletes_only_old_detached_enis_of_its_own_cluster(launch):
    node = launch(start=False, CLUSTER_NAME="sweep", IPAMD_LEAK_SWEEP_PERIOD=1)

    def detached(minutes=60, cluster="sweep", description="aws-K8S-i-gone", **more):
        created = datetime.now(UTC) - timedelta(minutes=minutes)
        tags = {
            "node.k8s.amazonaws.com/instance_id": "i-gone",
            "node.k8s.amazonaws.com/createdAt": created.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "cluster.k8s.amazonaws.com/name": cluster,
        }
        return node.create_by_hand(0, tags | more, description)

    def existing():
        filters = [{"Name": "tag:node.k8s.amazonaws.com/instance_id", "Values": ["i-gone"]}]
        found = node.lab.ec2("DescribeNetworkInterfaces", Filters=filters)["NetworkInterfaces"]
        return {eni["NetworkInterfaceId"] for eni in found}

    kept = {
        detached(minutes=0),
        detached(cluster="another"),
        detached(description="a load balancer's"),
        detached(**{"node.k8s.amazonaws.com/no_manage": "true"}),
    }
    for _ in range(7):
        detached()
    node.start()
    eventually(lambda: existing() == kept)
    looks = len(node.calls("DescribeNetworkInterfaces"))
    eventually(lambda: len(node.calls("DescribeNetworkInterfaces")) > looks + 1)
    assert existing() == kept
    actions = "".join(call["action"][2] for call in node.calls("De"))  # deLete, or deScribe
    assert "l" * 6 not in actions
    for eni in kept:
        node.lab.ec2("DeleteNetworkInterface", NetworkInterfaceId=eni)


def test_a_prefix_taken_away_is_noticed_after_prefix_mode_was_turned_off(launch):
    node = launch(ENABLE_PREFIX_DELEGATION="true", WARM_IP_TARGET=1)
    address = node.add("web")["web"]
    node.restart(ENABLE_PREFIX_DELEGATION="false")
    node.lab.fault("take-address", address=node.enis()[0]["Ipv4Prefixes"][0]["Ipv4Prefix"])
    eventually(lambda: node.reachable("web", address, 0.3), 60)


def test_an_eni_that_stays_hidden_for_long_does_not_leak(launch):
    node = launch(start=False, WARM_ENI_TARGET=2)
    node.fault("hide-new-enis", seconds=25)
    node.start()
    eventually(lambda: len(node.calls("CreateNetworkInterface")) > 1, 60)
    node.lab.clear_faults()
    eventually(lambda: len(node.tagged_enis()) == 1 and len(node.enis()) == 2, 120)
