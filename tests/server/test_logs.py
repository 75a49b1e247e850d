"""The log has one line for each ADD and DEL, none for routine work, and a bounded size."""

import json
import re
from datetime import datetime

from tests.nodes import eventually

FILE = "/var/log/aws-routed-eni/ipamd.log"


def test_text_has_a_line_for_each_add_and_del_and_none_for_routine_work(launch):
    node = launch(MINIMUM_IP_TARGET=3, IPAMD_LEAK_SWEEP_PERIOD=1, IP_COOLDOWN_PERIOD=1)
    node.settle(held=3)
    eventually(lambda: " serves " in node.log())
    before = node.log()
    address = node.add("web")["web"]
    node.delete("web")
    # Routine work: a cooldown's end, scrapes, probes and sweeps.
    eventually(lambda: node.metric("ipamd_cooling_addresses") == 0)
    assert node.get(61678, "/readyz")[0] == node.get(61679, "/v1/enis")[0] == 200
    calls = len(node.calls("DescribeNetworkInterfaces"))
    eventually(lambda: len(node.calls("DescribeNetworkInterfaces")) >= calls + 2, every=0.3)

    lines = node.log().removeprefix(before).splitlines()
    assert len(lines) == 2, lines
    for command, line in zip(("ADD", "DEL"), lines, strict=True):
        rest = rf"default/web {address} on {node.primary_eni} in [\d.]+ ms"
        assert re.fullmatch(rf"\S+Z INFO {command} {rest}", line)


def test_a_json_file_rotates_and_keeps_five_old_ones(launch):
    node = launch(start=False, IPAMD_LOG_FORMAT=" JSON ", AWS_VPC_K8S_CNI_LOG_FILE=FILE)
    file = node.path(FILE)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as full:
        full.truncate(10 << 20)
    for age in range(1, 6):
        file.with_name(f"ipamd.log.{age}").write_text(f"was {age}")
    node.start()
    address = node.add("web")["web"]
    node.delete("web")
    assert node.stop() == 0

    assert sorted(each.name for each in file.parent.glob("ipamd.log.*")) == [
        f"ipamd.log.{age}" for age in range(1, 6)
    ]
    assert file.with_name("ipamd.log.1").stat().st_size == 10 << 20
    assert file.with_name("ipamd.log.5").read_text() == "was 4"
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert [
        (line["command"], line["pod"], line["address"], line["eni"], type(line["ms"]))
        for line in lines
        if "command" in line
    ] == [(each, "default/web", str(address), node.primary_eni, float) for each in ("ADD", "DEL")]
