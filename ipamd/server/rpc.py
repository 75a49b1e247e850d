"""The gRPC server on the node's unix socket: the plugin's calls, reports, and health."""

import asyncio
import json
import os
from typing import Any

import grpc.aio
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from cni.grpc import SOCKET_PATH
from cni.spec import STDIN_LIMIT
from ipamd.agent.agent import Agent
from ipamd.agent.report import report
from ipamd.errors import Problem
from ipamd.server.calls import Calls
from ipamd.server.stubs import ipamd_pb2, ipamd_pb2_grpc

# The second is the name that amazon-vpc-cni-k8s's probes ask for.
_HEALTH_NAMES = ("", "grpc.health.v1.aws-node", "routedeni.v1.Ipamd")
_GUARD_SECONDS = 5.0
_STARTING = Problem("ipamd has no address for a pod yet", "wait, or read its log")
_OPTIONS = (
    # Room for the largest stdin, and for the largest environment that the kernel passes on.
    ("grpc.max_receive_message_length", 2 * STDIN_LIMIT),
    # A connection lasts for one call, so the time to set one up is part of every ADD.
    ("grpc.keepalive_time_ms", 2**31 - 1),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_channelz", 0),
)


class Rpc(ipamd_pb2_grpc.IpamdServicer):
    def __init__(self, agent: Agent) -> None:
        self._started = False
        self._files_problem: Problem | None = None
        self._agent = agent
        self._calls = Calls(agent)
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        ipamd_pb2_grpc.add_IpamdServicer_to_server(self, self._server)  # type: ignore[no-untyped-call]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    @property
    def why_not_ready(self) -> Problem | None:
        return self._files_problem or (None if self._started else _STARTING)

    async def start(self) -> None:
        await self._show_health()
        umask = os.umask(0o117)  # so that the socket is never open to others, even for a moment
        try:
            self._server.add_insecure_port(f"unix:{SOCKET_PATH}")
        except RuntimeError:
            raise Problem(
                f"cannot listen at {SOCKET_PATH}",
                "remove what is there, and see that there is room",
            ) from None
        finally:
            os.umask(umask)
        await self._server.start()

    async def guard(self) -> None:
        """Stops the daemon if its socket is deleted. The next start makes all its files again."""
        while True:
            await asyncio.sleep(_GUARD_SECONDS)
            if not os.path.exists(SOCKET_PATH):
                raise Problem(f"{SOCKET_PATH} has been deleted", "start ipamd again")

    async def set_ready(self) -> None:
        self._started = True
        await self._show_health()

    async def set_files_problem(self, problem: Problem | None) -> None:
        self._files_problem = problem
        await self._show_health()

    async def stop(self) -> None:
        self._started = False
        await self._server.stop(grace=0.1)

    async def Cni(self, request: ipamd_pb2.CniRequest, context: Any) -> ipamd_pb2.CniReply:
        environment = dict(entry.partition(b"=")[::2] for entry in request.environment)
        status, stdout = await self._calls.answer(environment, request.stdin, self.why_not_ready)
        return ipamd_pb2.CniReply(exit_status=status, stdout=stdout)

    async def Report(self, request: ipamd_pb2.ReportRequest, context: Any) -> ipamd_pb2.ReportReply:
        document, problem = report(self._agent, not self.why_not_ready), self._files_problem
        document["files_problem"] = problem and {"cause": problem.cause, "remedy": problem.remedy}
        return ipamd_pb2.ReportReply(json=json.dumps(document).encode())

    async def Explain(
        self, request: ipamd_pb2.ExplainRequest, context: Any
    ) -> ipamd_pb2.ExplainReply:
        policy = self._agent.policy
        try:
            question = json.loads(request.json)
            answer = policy.explain(**question) if policy else {"rulings": []}
        except (ValueError, TypeError, KeyError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"not a connection: {error!r}")
        return ipamd_pb2.ExplainReply(json=json.dumps(answer).encode())

    async def _show_health(self) -> None:
        answer = health_pb2.HealthCheckResponse
        status = answer.NOT_SERVING if self.why_not_ready else answer.SERVING
        for name in _HEALTH_NAMES:
            await self._health.set(name, status)
