"""The network configuration, beside the programs that edit, copy or rename it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipamd import config
from ipamd.errors import Problem, SettingsError
from ipamd.install import chain, conflist

ISTIO = {"name": "istio-cni", "type": "istio-cni", "exclude_namespaces": ["kube-system"]}
TUNING = {"type": "tuning", "sysctl": {"net.core.somaxconn": "777"}}
SBR = {"type": "sbr"}
BANDWIDTH = {"type": "bandwidth", "capabilities": {"bandwidth": True}}
PORTMAP = {"type": "portmap", "capabilities": {"portMappings": True}, "snat": True}
NO_IPV6 = {f"net.ipv6.conf.{link}.disable_ipv6": "1" for link in ("all", "default", "lo")}


class Host:
    def __init__(self, root):
        self.programs, self.folder = root / "bin", root / "net.d"
        self.path = self.folder / "10-aws.conflist"
        self.programs.mkdir()
        self.folder.mkdir()
        for name in ("aws-cni", "portmap", "bandwidth", "tuning", "sbr", "istio-cni"):
            (self.programs / name).touch()

    def start(self, *chained, **env):
        env |= {"HOST_CNI_BIN_PATH": str(self.programs), "HOST_CNI_CONFDIR_PATH": str(self.folder)}
        return conflist.write(config.load(env | {"IPAMD_CHAINED_PLUGINS": json.dumps(chained)}))

    def read(self):
        return json.loads(self.path.read_text())

    def types(self):
        return [entry["type"] for entry in self.read()["plugins"]]

    def insert(self, entry, place=99):
        document = self.read()
        document["plugins"].insert(place, entry)
        self.path.write_text(json.dumps(document))


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_it_is_what_cri_o_and_multus_3_need_and_offers_no_newer_version(host):
    host.start()
    host.path.write_text(json.dumps(host.read() | {"cniVersions": ["1.1.0"], "disableCheck": 0}))
    host.start()
    top = {key: value for key, value in host.read().items() if key != "plugins"}
    assert top == {"cniVersion": "0.4.0", "name": "aws-cni", "disableCheck": True}


def test_a_restart_does_not_touch_a_file_that_a_neighbour_has_extended(host):
    host.start()
    for entry, place in ((ISTIO, 9), (SBR, 1), (TUNING, 0)):
        host.insert(entry, place)
    before = host.path.read_bytes(), host.path.stat().st_ino
    assert host.start() == []
    assert (host.path.read_bytes(), host.path.stat().st_ino) == before


def test_new_settings_keep_the_neighbours_in_their_order_and_the_files_mode(host):
    host.start()
    host.insert(ISTIO)
    host.insert(SBR, 1)
    host.path.chmod(0o600)
    host.start(TUNING, POD_MTU="1500", ENABLE_BANDWIDTH_PLUGIN="true")
    assert host.types() == ["aws-cni", "sbr", "bandwidth", "portmap", "tuning", "istio-cni"]
    host.start()
    assert host.read()["plugins"][1:] == [SBR, PORTMAP, ISTIO]
    assert host.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("version", "before", "env", "after"),
    [
        ("0.4.0", [{"type": "egress-cni"}, PORTMAP, ISTIO], {}, [PORTMAP, ISTIO]),
        ("0.4.0", [PORTMAP, BANDWIDTH], {}, [PORTMAP, BANDWIDTH]),
        ("0.4.0", [PORTMAP, BANDWIDTH], {"ENABLE_BANDWIDTH_PLUGIN": "1"}, [BANDWIDTH, PORTMAP]),
        ("0.4.0", [PORTMAP, TUNING | {"sysctl": NO_IPV6}], {"DISABLE_POD_V6": "1"}, [PORTMAP]),
        ("1.0.0", [BANDWIDTH, PORTMAP, ISTIO], {}, [PORTMAP, ISTIO]),
    ],
)
def test_upstreams_or_the_last_releases_file_loses_only_their_own_entries(
    host, version, before, env, after
):
    plugins = [{"name": "aws-cni", "type": "aws-cni", "mtu": "9001"}, *before]
    host.path.write_text(json.dumps({"cniVersion": version, "name": "aws-cni", "plugins": plugins}))
    host.start(**env)
    assert host.read()["plugins"][1:] == after


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(500)),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:90]),
    "a list": lambda path: path.write_text("[]"),
    "no plugins": lambda path: path.write_text('{"plugins": []}'),
    "an entry without a type": lambda path: path.write_text('{"plugins": [{}]}'),
    "NaN": lambda path: path.write_text(path.read_text().replace('["kube-system"]', "NaN")),
    "a byte order mark": lambda path: path.write_text(path.read_text(), "utf-8-sig"),
    "UTF-16": lambda path: path.write_text(path.read_text(), "utf-16"),
    "our entry edited": lambda path: path.write_text(path.read_text().replace("9001", "1")),
    "the setting's edited": lambda path: path.write_text(
        "1".join(path.read_text().rsplit("777", 1))
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_comes_back_with_the_neighbours_entries(host, damage):
    host.start(TUNING)
    host.insert(ISTIO)
    host.start(TUNING)
    before = host.read()
    DAMAGE[damage](host.path)
    assert host.start(TUNING) == [host.path]
    assert host.read() == before


def test_a_typo_is_kept_aside_under_a_name_that_runtimes_ignore(host):
    host.path.write_text('{"plugins": [{"type": "mine"},]}')
    host.start()
    assert "mine" in (host.folder / "10-aws.conflist.damaged").read_text()
    assert conflist.configurations(host.folder) == [host.path]


@pytest.mark.parametrize("removed", ["its entry", "its program"])
def test_a_neighbour_that_has_left_is_not_brought_back(host, removed):
    host.start()
    without = host.path.read_bytes()
    host.insert(ISTIO)
    host.start()
    if removed == "its entry":
        host.path.write_bytes(without)
    else:
        (host.programs / "istio-cni").unlink()
    host.start()
    host.path.unlink()
    host.start()
    assert (host.path.read_bytes(), list(host.folder.iterdir())) == (without, [host.path])


def test_the_file_that_cilium_renamed_is_kept_current_until_cilium_has_gone(host):
    host.start()
    copy, cilium = host.read(), host.folder / "05-cilium.conflist"
    cilium.write_text(json.dumps(copy | {"plugins": [*copy["plugins"], {"type": "cilium-cni"}]}))
    renamed = host.path.rename(f"{host.path}.cilium_bak")
    assert (host.start(), host.start(POD_MTU="1500")) == ([], [renamed])
    assert ('"1500"' in renamed.read_text(), host.path.exists()) == (True, False)
    cilium.unlink()
    assert host.start() == [host.path]


def test_a_chained_plugin_that_the_host_lacks_leaves_the_file_alone(host):
    host.start()
    with pytest.raises(Problem, match=r"IPAMD_CHAINED_PLUGINS calls \S+/tunning"):
        host.start({"type": "tunning"})
    assert host.types() == ["aws-cni", "portmap"]


@pytest.mark.parametrize(
    "value",
    [
        "tuning",
        '["tuning"]',
        "[{}]",
        '[{"type": "aws-cni"}]',
        '[{"type": "../../bin/sh"}]',
        '[{"type": "a", "b": NaN}]',
        '[{"type": "a", "b": 1e999}]',
    ],
)
def test_a_wrong_list_of_chained_plugins_is_refused(value):
    with pytest.raises(SettingsError, match=r"IPAMD_CHAINED_PLUGINS is .* a JSON list"):
        config.load({"IPAMD_CHAINED_PLUGINS": value})


_SETTINGS = st.tuples(
    st.lists(st.sampled_from([TUNING, SBR, BANDWIDTH, PORTMAP | {"snat": False}]), unique_by=str),
    st.booleans(),
    st.booleans(),
)


@given(st.lists(st.tuples(_SETTINGS, st.integers(0, 9)), max_size=5))
def test_after_any_history_the_chain_has_each_neighbour_once_and_nothing_of_old_settings(history):
    def start(existing, chained=(), bandwidth=False, limited=False):
        env = {"IPAMD_CHAINED_PLUGINS": json.dumps(chained), "ENABLE_BANDWIDTH_PLUGIN": bandwidth}
        settings = config.load({name: str(value) for name, value in env.items()})
        return chain.document(settings, existing, ("portmap", "bandwidth"), limited)

    document, neighbours = {}, []
    for number, (settings, place) in enumerate(history):
        document = start(document, *settings)
        assert start(document, *settings) == document
        document["plugins"].insert(place, {"type": "tuning", "mtu": number})
        neighbours = [entry for entry in document["plugins"] if isinstance(entry.get("mtu"), int)]
    final = start(document)["plugins"]
    assert [entry for entry in final if entry not in start({})["plugins"]] == neighbours
    assert len(final) == len(history) + 2
