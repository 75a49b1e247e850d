"""Gives a node's daemon the role of a service account, as EKS does with IRSA or Pod Identity.

It plays the webhook that sets the variables, the kubelet that rotates the token, and the agent.
"""

import contextlib
import threading
from functools import partial
from pathlib import Path

from ipamd.lab import kernel
from ipamd.lab.cloud.identity import AGENT_AUDIENCE, AGENT_PATH, STS_AUDIENCE, Identity
from ipamd.lab.cloud.servers import Server
from ipamd.lab.host import Host, in_new_thread
from ipamd.lab.spec import RoleSource

_IRSA_TOKEN = Path("/run/secrets/eks.amazonaws.com/serviceaccount/token")
_AGENT_TOKEN = Path("/run/secrets/pods.eks.amazonaws.com/serviceaccount/eks-pod-identity-token")


class ServiceAccount:
    def __init__(
        self, identity: Identity, host: Host, instance_id: str, source: RoleSource, seconds: float
    ) -> None:
        """`seconds` is how long a token lasts."""
        self._closed = threading.Event()
        self._agent: Server | None = None
        if source == "irsa":
            path, audience = _IRSA_TOKEN, STS_AUDIENCE
            self.env = {"AWS_ROLE_ARN": identity.role, "AWS_WEB_IDENTITY_TOKEN_FILE": str(path)}
        else:
            path, audience = _AGENT_TOKEN, AGENT_AUDIENCE
            self._agent = in_new_thread(partial(_start_agent, identity, host, instance_id))
            self.env = {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": self._agent.url + AGENT_PATH,
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(path),
            }
        self._file = host.path(path)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._new_token = partial(identity.new_token, instance_id, audience, seconds)
        self._rotate()
        threading.Thread(target=self._keep_rotating, args=[seconds / 2], daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._agent:
            self._agent.stop()

    def _keep_rotating(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            with contextlib.suppress(OSError):  # the node may be gone, or its folder full
                self._rotate()

    def _rotate(self) -> None:
        if token := self._new_token():
            (new := self._file.with_name("next")).write_text(token)
            new.replace(self._file)


def _start_agent(identity: Identity, host: Host, instance_id: str) -> Server:
    """Moves the calling thread into the node's network, for good."""
    kernel.join(Path(f"/proc/{host.pid}/ns/net"))
    return Server("::1", 0, partial(identity.answer_as_agent, instance_id))
