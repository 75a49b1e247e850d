"""Runs a kubeconfig's exec plugin, and caches its credentials until they expire or get a 401."""

import asyncio
import json
import subprocess
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from ipamd import config
from ipamd.kube.access import Credential, bearer
from ipamd.kube.errors import ApiError

_TIMEOUT_SECONDS = 60
# The minimum cache time. Without it, a plugin that returns expired credentials would run in a loop.
_SHORTEST_SECONDS = 5


class Plugin:
    def __init__(
        self,
        argv: Sequence[str],
        variables: Mapping[str, str],
        api_version: str,
        cluster: Mapping[str, Any] | None,
    ) -> None:
        spec = {"interactive": False} | ({"cluster": cluster} if cluster else {})
        request = {"apiVersion": api_version, "kind": "ExecCredential", "spec": spec}
        self._argv = argv
        self._variables = {**variables, "KUBERNETES_EXEC_INFO": json.dumps(request, default=str)}
        self._api_version = api_version
        self._cached: Credential | None = None

    async def current(self) -> Credential:
        cached = self._cached
        if cached is None or (cached.expires is not None and cached.expires <= time.time()):
            cached = self._cached = self._parse(await asyncio.to_thread(self._run))
        return cached

    def refused(self, credential: Credential) -> None:
        if credential is self._cached:
            self._cached = None

    def _run(self) -> bytes:
        try:
            done = subprocess.run(
                self._argv,
                env=config.for_child(self._variables),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except OSError as error:
            raise self._failure(f"cannot be run ({error.strerror})") from None
        except subprocess.TimeoutExpired:
            raise self._failure(f"gave no answer within {_TIMEOUT_SECONDS} s") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
            raise self._failure(f"exited with status {done.returncode} ({said or 'in silence'})")
        return done.stdout

    def _parse(self, output: bytes) -> Credential:
        """Errors must not quote the output, because it may contain a secret."""
        try:
            answer = json.loads(output)
            version, status = answer["apiVersion"], answer["status"]
            token, certificate, key = (
                (status.get(name) or "").encode()
                for name in ("token", "clientCertificateData", "clientKeyData")
            )
            expires = None
            if stamp := status.get("expirationTimestamp"):
                stated = datetime.fromisoformat(stamp).timestamp()
                expires = max(stated, time.time() + _SHORTEST_SECONDS)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._failure("printed no valid ExecCredential") from None
        if version != self._api_version:
            raise self._failure(f"answered in another apiVersion than {self._api_version}")
        if bool(certificate) != bool(key) or not (token or key):
            raise self._failure("returned neither a token nor a certificate with its key")
        return Credential(bearer(token), certificate, key, expires)

    def _failure(self, what: str) -> ApiError:
        return ApiError(
            f"the credential plugin {self._argv[0]} {what}",
            "run it by hand, with the kubeconfig's args and env, to see why",
        )
