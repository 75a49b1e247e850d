"""The gRPC server on the node's unix socket: the plugin's calls, reports, and health."""

import asyncio
import json
import logging
import os
from contextlib import ExitStack
from ipaddress import ip_address
from typing import Any

import grpc.aio
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from cni.grpc import SOCKET_PATH
from cni.spec import STDIN_LIMIT
from ipamd.agent.agent import Agent
from ipamd.agent.report import as_json, report
from ipamd.errors import Problem, StoreError
from ipamd.server.calls import Calls
from ipamd.server.stubs import ipamd_pb2, ipamd_pb2_grpc

log = logging.getLogger(__name__)

# The second is the name that amazon-vpc-cni-k8s's probes ask for.
_HEALTH_NAMES = ("", "grpc.health.v1.aws-node", "routedeni.v1.Ipamd")
_GUARD_SECONDS = 5.0
_GRPC_FILES = 16
_STARTING = Problem("ipamd has no address for a pod yet", "wait, or read its log")
_OPTIONS = (
    # Room for the largest stdin, and for the largest environment that the kernel passes on.
    ("grpc.max_receive_message_length", 2 * STDIN_LIMIT),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_concurrent_streams", 100),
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
        self._calls = Calls(agent, lambda: self.why_not_ready)
        self._health = health.aio.HealthServicer()
        self._server: grpc.aio.Server | None = None

    @property
    def why_not_ready(self) -> Problem | None:
        problem = self._files_problem or self._agent.why_not_ready()
        return problem or (None if self._started else _STARTING)

    async def start(self) -> None:
        await self._show_health()
        # gRPC aborts the process if it cannot open its files. This raises OSError instead.
        with ExitStack() as files:
            for _ in range(_GRPC_FILES):
                files.enter_context(open(os.devnull))
        server = grpc.aio.server(options=_OPTIONS)
        ipamd_pb2_grpc.add_IpamdServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        umask = os.umask(0o117)  # so that the socket is never open to others, even for a moment
        try:
            server.add_insecure_port(f"unix:{SOCKET_PATH}")
        except RuntimeError:
            raise StoreError(
                f"cannot listen at {SOCKET_PATH}",
                "remove what is there, and see that there is room",
            ) from None
        finally:
            os.umask(umask)
        await server.start()
        self._server = server

    async def guard(self) -> None:
        """Listens again if the socket is deleted. Raises if the database is gone too."""
        while True:
            await asyncio.sleep(_GUARD_SECONDS)
            if os.path.exists(SOCKET_PATH):
                continue
            if not (database := self._agent.info.database.path).exists():
                raise Problem(
                    f"{SOCKET_PATH} and {database} have been deleted", "start ipamd again"
                )
            log.warning("%s has been deleted, so ipamd listens there again", SOCKET_PATH)
            await self._stop_server()  # the plugins of waiting ADDs call again
            await self.start()

    async def set_ready(self) -> None:
        self._started = True
        await self._show_health()

    async def set_files_problem(self, problem: Problem | None) -> None:
        self._files_problem = problem
        await self._show_health()

    async def stop(self) -> None:
        self._started = False
        await self._stop_server()

    async def Cni(self, request: ipamd_pb2.CniRequest, context: Any) -> ipamd_pb2.CniReply:
        environment = dict(entry.partition(b"=")[::2] for entry in request.environment)
        status, stdout = await self._calls.answer(environment, request.stdin)
        return ipamd_pb2.CniReply(exit_status=status, stdout=stdout)

    async def Report(self, request: ipamd_pb2.ReportRequest, context: Any) -> ipamd_pb2.ReportReply:
        document = report(self._agent, not self.why_not_ready)
        document["files_problem"] = as_json(self._files_problem)
        document["host_problem"] = as_json(self._agent.trial.problem)
        return ipamd_pb2.ReportReply(json=json.dumps(document).encode())

    async def Explain(
        self, request: ipamd_pb2.ExplainRequest, context: Any
    ) -> ipamd_pb2.ExplainReply:
        policy = self._agent.policy
        try:
            question = json.loads(request.json)
            answer = await policy.explain(**question) if policy else {"rulings": []}
        except (ValueError, TypeError, KeyError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"not a connection: {error!r}")
        return ipamd_pb2.ExplainReply(json=json.dumps(answer).encode())

    async def Flows(self, request: ipamd_pb2.FlowsRequest, context: Any) -> ipamd_pb2.FlowsReply:
        policy = self._agent.policy
        answer: object
        if policy and policy.flows:
            flows, cursor = await policy.flows.since(request.cursor)
            answer = {"flows": flows, "cursor": cursor}
        elif not policy:
            answer = as_json(Problem("IPAMD_NETWORK_POLICY is off", "turn it on to see flows"))
        elif self._agent.settings.policy_log == "off":
            answer = as_json(Problem("IPAMD_POLICY_LOG is off", "set it to denied or all"))
        else:
            answer = as_json(Problem("this node has no flow log", "ipamd's log says why"))
        return ipamd_pb2.FlowsReply(json=json.dumps(answer).encode())

    async def Free(self, request: ipamd_pb2.FreeRequest, context: Any) -> ipamd_pb2.FreeReply:
        try:
            address = ip_address(request.address)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        try:
            freed = self._agent.lost_veths.free(address)
            answer: object = {"pod": str(freed), "addresses": list(map(str, freed.vpc_addresses))}
        except Problem as problem:
            answer = as_json(problem)
        return ipamd_pb2.FreeReply(json=json.dumps(answer).encode())

    async def _stop_server(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop(grace=0.1)

    async def _show_health(self) -> None:
        """Liveness probes may ask too, so it leaves out the problems that a restart cannot end."""
        answer = health_pb2.HealthCheckResponse
        serves = self._started and not self._files_problem
        status = answer.SERVING if serves else answer.NOT_SERVING
        for name in _HEALTH_NAMES:
            await self._health.set(name, status)
