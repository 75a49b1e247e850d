"""What a release has stored must open in every later one. The samples in formats/ never change."""

import json
import shutil
import sqlite3
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from cni import spool
from ipamd.datapath.pods import naming
from ipamd.model import Allocation, Branch, Ownership, Pod, Sandbox
from ipamd.store import checkpoint
from ipamd.store.database import Database

FORMATS = Path(__file__).with_name("formats")
BRANCH = Branch(7, "02:af:7e:00:00:01", IPv4Address("10.0.0.1"), strict=True, eni_id="eni-0a1b")


def test_a_database_of_version_1_opens_whole(tmp_path):
    with sqlite3.connect(tmp_path / "ipamd.db") as connection:
        connection.executescript((FORMATS / "database-1.sql").read_text())
    stored = Database(tmp_path).stored
    [allocation] = stored.allocations
    assert (allocation.pod, allocation.mtu, allocation.netns) == (
        Pod("default", "web"),
        9001,
        "/run/netns/web",
    )
    assert len(stored.cooling) == 1
    assert stored.node.instance.type == "t3.small"
    [eni] = stored.node.confirmed.enis
    assert eni.is_primary
    assert {IPv4Network(a) for a in (allocation.address, *stored.cooling)} < eni.blocks


def test_a_migrated_database_takes_what_version_2_added(tmp_path):
    with sqlite3.connect(tmp_path / "ipamd.db") as connection:
        connection.executescript((FORMATS / "database-1.sql").read_text())
    database = Database(tmp_path)
    [old] = database.stored.allocations
    assert (old.datapath, old.pod_uid) == ("veth", "")
    new = replace(
        old, sandbox=Sandbox("new", "eth0"), address=old.address + 1, datapath="ipvlan", pod_uid="u"
    )
    database.put(new)
    database.close()
    assert set(Database(tmp_path).stored.allocations) == {old, new}


def test_a_database_of_version_2_opens_whole(tmp_path):
    with sqlite3.connect(tmp_path / "ipamd.db") as connection:
        connection.executescript((FORMATS / "database-2.sql").read_text())
    stored = Database(tmp_path).stored
    [allocation] = stored.allocations
    assert (allocation.pod, allocation.datapath) == (Pod("default", "web"), "ipvlan")
    assert allocation.pod_uid == "0b1c6e2e-5a0f-4c57-9d0b-2f6d3a8e7c41"
    assert (len(stored.cooling), stored.node.instance.type) == (1, "t3.small")


def test_a_migrated_database_takes_a_branch_and_stores_it_as_the_sample_of_version_3(tmp_path):
    with sqlite3.connect(tmp_path / "ipamd.db") as connection:
        connection.executescript((FORMATS / "database-2.sql").read_text())
    database = Database(tmp_path)
    [old] = database.stored.allocations
    assert old.branch is None
    new = replace(old, sandbox=Sandbox("new", "eth0"), address=old.address + 1, branch=BRANCH)
    database.put(new)
    database.close()
    assert set(Database(tmp_path).stored.allocations) == {old, new}

    (sample := tmp_path / "sample").mkdir()
    with sqlite3.connect(sample / "ipamd.db") as connection:
        connection.executescript((FORMATS / "database-3.sql").read_text())
    assert set(Database(sample).stored.allocations) == {old, new}


def test_an_alias_with_a_branch_is_understood():
    text = "routed-eni/1+vlan=7,02:af:7e:00:00:01,10.0.0.1,strict 3f2a eth0 10.0.1.17 default/db"
    allocation = naming.from_alias(text, "v")
    assert (allocation.branch, allocation.datapath) == (replace(BRANCH, eni_id=""), "veth")
    assert naming.alias(allocation).rstrip("\0") == text


def test_a_database_of_a_later_version_is_set_aside_and_not_lost(tmp_path):
    with sqlite3.connect(tmp_path / "ipamd.db") as connection:
        connection.executescript("CREATE TABLE later (x); PRAGMA user_version = 99")
    assert not Database(tmp_path).stored.existed
    assert (
        sqlite3.connect(tmp_path / "ipamd.db.damaged").execute("SELECT * FROM later").fetchall()
        == []
    )


def test_the_checkpoint_is_written_as_it_is_read(tmp_path):
    shutil.copy(FORMATS / "ipam.json", tmp_path)
    named, bare = allocations = checkpoint.read(tmp_path)
    assert (named.pod, named.address) == (Pod("default", "web-0"), IPv4Address("10.0.1.17"))
    assert (bare.pod, bare.sandbox) == (None, Sandbox("77aa", "eth0"))
    checkpoint.write(tmp_path, map(checkpoint.encode, allocations))
    assert checkpoint.read(tmp_path) == allocations


def test_a_spooled_del_and_an_alias_of_version_1_are_understood(tmp_path):
    (tmp_path / "3f2a:eth0").touch()
    assert spool.pending(str(tmp_path)) == [("3f2a", "eth0")]
    assert naming.from_alias("routed-eni/1 3f2a eth0 10.0.1.17 default/web-0", "v") == Allocation(
        Sandbox("3f2a", "eth0"), IPv4Address("10.0.1.17"), "v", Pod("default", "web-0")
    )


def test_the_nodes_record_is_written_with_the_keys_and_values_that_were_released(tmp_path):
    """So that the last release can read it after a rollback."""

    def document():
        [(text,)] = connection.execute("SELECT json FROM documents")
        return json.loads(text)

    connection = sqlite3.connect(tmp_path / "ipamd.db")
    connection.executescript((FORMATS / "database-2.sql").read_text())
    released = document()
    database = Database(tmp_path)
    database.put_node(database.stored.node)
    written = document()
    for eni in written["confirmed"]["enis"]:
        # Added since; earlier releases ignore them.
        assert (eni.pop("primary"), eni.pop("kind")) == (None, "interface")
    assert [written["limits"].pop(key) for key in ("other_cards", "trunk")] == [[], False]
    assert written["limits"].pop("ena_express") is None
    assert released.items() <= written.items()
    assert {kind.value for kind in Ownership} == {"created", "borrowed", "stranger", "forbidden"}
