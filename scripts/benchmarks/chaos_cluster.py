"""A real API server for the chaos run, so that a node can have a pool for each namespace."""

import functools
import importlib
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from ipamd.lab.client import Env, Lab, Node

# The tests are not typed, and an import statement would bring them under mypy's strict rules.
_administrator = importlib.import_module("tests.kube.administrator")
_apiserver = importlib.import_module("tests.kube.apiserver")
_member = importlib.import_module("tests.kube.member")
_relay = importlib.import_module("tests.kube.relay")

_NODE_NAME = "chaos"


class Cluster:
    def __init__(self, lab: Lab, stack: ExitStack) -> None:
        self._lab, self._stack = lab, stack
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._api = _apiserver.ApiServer(lab, folder)
        stack.callback(self._api.remove)
        self._admin = _administrator.Administrator(self._api)

    def plain_namespace(self) -> str:
        return str(self._admin.namespace())

    def namespace_with_pool(self, name: str, subnet: str, group: str) -> str:
        namespace = str(self._admin.namespace(name))
        self._admin.config(name, subnet, [group], namespaces=namespace)
        return namespace

    def join(self, instance_type: str, env: Env) -> Node:
        """Starts the cluster's one node."""
        lab, api = self._lab, self._api
        settings = {
            **env,
            "IPAMD_NAMESPACE_POOLS": "true",
            "MY_NODE_NAME": _NODE_NAME,
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(_apiserver.PORT),
        }
        node = lab.add_node(instance_type, settings, start_daemon=False)
        self._stack.callback(_relay.Relay(lab, node.name, api.dial).close)
        api.grant(_NODE_NAME, _member.rights(settings))
        api.call("POST", "/api/v1/nodes", {"metadata": {"name": _NODE_NAME}})
        files = SimpleNamespace(path=functools.partial(lab.path, node.name))
        # The default of an hour would end before a full run on a slow machine does.
        token = api.token(_NODE_NAME, expirationSeconds=24 * 3600)
        _member.mount_service_account(files, token, api.authority)
        lab.daemon_start(node.name)
        return node
