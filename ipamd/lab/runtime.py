"""A node's container runtime: makes sandboxes, and calls CNI plugins as containerd does."""

import json
import os
import secrets
import subprocess
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ipamd.lab import environment, kernel
from ipamd.lab.bandwidth import bandwidth
from ipamd.lab.host import Host
from ipamd.lab.mounts import CNI_BIN, CNI_CONF, SANDBOXES
from ipamd.lab.spec import PodResult, check_namespace

Json = dict[str, Any]

_KUBELET_TIMEOUT = 120
# The first code that the specification leaves free.
_RUNTIME_ERROR = 100


class _CniError(Exception):
    def __init__(self, error: Json) -> None:
        self.error = error


def _failure(message: str, details: str) -> _CniError:
    return _CniError({"code": _RUNTIME_ERROR, "msg": message, "details": details})


@dataclass(frozen=True)
class PodConfig:
    """What the kubelet passes for a pod. `capabilities` holds the plugins' arguments."""

    namespace: str
    capabilities: Json


def pod_config(
    namespace: str, annotations: Mapping[str, str], host_ports: Sequence[tuple[int, int]]
) -> PodConfig:
    check_namespace(namespace)
    capabilities: Json = {"io.kubernetes.cri.pod-annotations": dict(annotations)}
    if limits := bandwidth(annotations):
        capabilities["bandwidth"] = limits
    if host_ports:
        capabilities["portMappings"] = [
            {"hostPort": outer, "containerPort": inner, "protocol": "tcp"}
            for outer, inner in host_ports
        ]
    return PodConfig(namespace, capabilities)


@dataclass(frozen=True)
class _Sandbox:
    name: str
    network: Json
    pod: PodConfig
    container_id: str = field(default_factory=lambda: secrets.token_hex(32))
    uid: uuid.UUID = field(default_factory=uuid.uuid4)
    result: Json | None = None


class Runtime:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._sandboxes: dict[str, _Sandbox] = {}
        self._locks: dict[str, threading.Lock] = {}

    def pods(self) -> list[PodResult]:
        return [PodResult(s.name, s.container_id, s.result) for s in list(self._sandboxes.values())]

    def add(self, name: str, pod: PodConfig) -> PodResult:
        # Open the lab's /proc before entering the node, whose own /proc does not show the
        # supervisor's threads.
        proc = os.open("/proc", os.O_PATH)
        try:
            with self._lock(name):
                return self._host.call(lambda: self._add(name, pod, proc))
        finally:
            os.close(proc)

    def delete(self, name: str) -> PodResult:
        with self._lock(name):
            if name not in self._sandboxes:
                return PodResult(name)
            return self._host.call(lambda: self._delete(self._sandboxes[name]))

    def _lock(self, name: str) -> threading.Lock:
        """Keeps operations on one pod from overlapping, as the specification asks of a runtime."""
        return self._locks.setdefault(name, threading.Lock())

    def _add(self, name: str, pod: PodConfig, proc: int) -> PodResult:
        try:
            if name in self._sandboxes or (SANDBOXES / name).exists():
                raise _failure(f"{self._host.name} already has a pod {name}", "delete it first")
            sandbox = _Sandbox(name, _read_network(), pod)
        except _CniError as failure:
            return PodResult(name, error=failure.error)
        _make_namespace(SANDBOXES / name, proc)
        started = time.perf_counter()
        result = None
        try:
            for plugin in sandbox.network["plugins"]:
                result = _execute("ADD", plugin, sandbox, result)
        except _CniError as failure:
            seconds = time.perf_counter() - started
            with suppress(_CniError):
                _tear_down(sandbox)
            _remove_namespace(SANDBOXES / name)
            return PodResult(name, sandbox.container_id, error=failure.error, seconds=seconds)
        self._sandboxes[name] = replace(sandbox, result=result)
        return PodResult(name, sandbox.container_id, result, seconds=time.perf_counter() - started)

    def _delete(self, sandbox: _Sandbox) -> PodResult:
        outcome = PodResult(sandbox.name, sandbox.container_id, sandbox.result)
        started = time.perf_counter()
        try:
            _tear_down(sandbox)
        except _CniError as failure:
            # The sandbox stays, so that the DEL can be tried again.
            return replace(outcome, error=failure.error, seconds=time.perf_counter() - started)
        outcome = replace(outcome, seconds=time.perf_counter() - started)
        _remove_namespace(SANDBOXES / sandbox.name)
        del self._sandboxes[sandbox.name]
        return outcome


def _read_network() -> Json:
    path = min(CNI_CONF.glob("*.conflist"), default=None)
    if path is None:
        raise _failure(f"{CNI_CONF} has no network configuration", "start the node's daemon")
    try:
        network = json.loads(path.read_bytes())
        plugins = [{**plugin, "type": str(plugin["type"])} for plugin in network["plugins"]]
        return {"name": network["name"], "cniVersion": network["cniVersion"], "plugins": plugins}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _failure(f"{path} is not a network configuration", repr(error)) from None


def _make_namespace(path: Path, proc: int) -> None:
    os.fchdir(proc)
    node = os.open("thread-self/ns/net", os.O_RDONLY)
    try:
        kernel.unshare(kernel.CLONE_NEWNET)
        kernel.set_loopback_up()
        path.touch()
        kernel.mount("thread-self/ns/net", path, flags=kernel.MS_BIND)
        kernel.join(Path(f"self/fd/{node}"))
    finally:
        os.close(node)
        os.chdir("/")


def _remove_namespace(path: Path) -> None:
    # Someone may have removed it already, to see how the daemon copes.
    with suppress(OSError):
        kernel.unmount(path)
    path.unlink(missing_ok=True)


def _tear_down(sandbox: _Sandbox) -> None:
    for plugin in reversed(sandbox.network["plugins"]):
        _execute("DEL", plugin, sandbox, sandbox.result)


def _execute(command: str, plugin: Json, sandbox: _Sandbox, previous: Json | None) -> Json | None:
    program = CNI_BIN / plugin["type"]
    try:
        done = subprocess.run(
            [program],
            input=json.dumps(_configuration(plugin, sandbox, previous)).encode(),
            env=_variables(command, sandbox),
            capture_output=True,
            timeout=_KUBELET_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _failure(f"{program} did not run to its end", str(error)) from None
    if command == "DEL" and done.returncode == 0:
        return None
    try:
        reply = json.loads(done.stdout)
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        raise _failure(
            f"{program} exited with status {done.returncode} and no CNI reply",
            (done.stdout + done.stderr).decode(errors="replace").strip(),
        )
    if done.returncode != 0:
        raise _CniError(reply)
    return reply


def _configuration(plugin: Json, sandbox: _Sandbox, previous: Json | None) -> Json:
    config = plugin | {key: sandbox.network[key] for key in ("name", "cniVersion")}
    if previous is not None:
        config["prevResult"] = previous
    declared = plugin.get("capabilities", {})
    if given := {k: value for k, value in sandbox.pod.capabilities.items() if declared.get(k)}:
        config["runtimeConfig"] = given
    return config


def _variables(command: str, sandbox: _Sandbox) -> dict[str, str]:
    arguments = {
        "IgnoreUnknown": 1,
        "K8S_POD_NAMESPACE": sandbox.pod.namespace,
        "K8S_POD_NAME": sandbox.name,
        "K8S_POD_INFRA_CONTAINER_ID": sandbox.container_id,
        "K8S_POD_UID": sandbox.uid,
    }
    return {
        "PATH": environment.search_path(),
        "CNI_COMMAND": command,
        "CNI_CONTAINERID": sandbox.container_id,
        "CNI_NETNS": str(SANDBOXES / sandbox.name),
        "CNI_IFNAME": "eth0",
        "CNI_PATH": str(CNI_BIN),
        "CNI_ARGS": ";".join(f"{name}={value}" for name, value in arguments.items()),
    }
