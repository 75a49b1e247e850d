"""A start with little or no room in the folders that the daemon writes to."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

VERSION_1 = Path(__file__).parents[1] / "store/formats/database-1.sql"


def test_an_upgrade_in_a_full_state_folder_starts_and_migrates_once_there_is_room(launch, tmp_path):
    node = launch(start=False)
    node.sh("mkdir /run/aws-node; mount -t tmpfs -o size=1m full /run/aws-node")
    with contextlib.closing(sqlite3.connect(tmp_path / "ipamd.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.executescript(VERSION_1.read_text())
        for file in tmp_path.iterdir():  # with its log, as a daemon leaves it
            shutil.copy(file, node.path("/run/aws-node"))
    node.run("sh", "-c", "cat /dev/zero > /run/aws-node/filler")
    node.start()
    assert node.refused("early").code == 5
    node.sh("rm /run/aws-node/filler")
    assert node.add("later")
    assert not node.path("/run/aws-node/ipamd.db.damaged").exists()


def test_a_small_state_folder_is_enough(launch):
    node = launch(start=False)
    node.sh("mkdir /run/aws-node; mount -t tmpfs -o size=200k small /run/aws-node")
    node.start()
    assert node.add("web")
