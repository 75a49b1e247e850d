"""Answers one CNI call: parses what the plugin sent, asks the agent, and encodes the reply."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cni import spec
from cni.spec import Call, CniError
from ipamd import metrics
from ipamd.agent.agent import Agent
from ipamd.agent.sandboxes.add import AddRequest
from ipamd.agent.wakeup import AFTER_REPLY
from ipamd.errors import BadNamespace, KernelError, NoAddress, Problem, StoreError, is_host_shortage
from ipamd.model import Allocation, Pod, Sandbox
from ipamd.server import results

log = logging.getLogger(__name__)

_MOST_ADDS = 1024  # more than the pods of any instance type
_SMALL_BYTES, _MOST_LARGE_BYTES = 16 << 10, 8 << 20
_CODES: dict[type[Exception], int] = {
    NoAddress: spec.TRY_AGAIN_LATER,
    BadNamespace: spec.INVALID_ENVIRONMENT,
    StoreError: spec.IO_FAILURE,
    OSError: spec.IO_FAILURE,
    KernelError: spec.WIRING_FAILED,
}


class Calls:
    def __init__(self, agent: Agent, why_not_ready: Callable[[], Problem | None]) -> None:
        self._agent = agent
        self._why_not_ready = why_not_ready
        self._adds = self._large_bytes = 0  # of the ADDs in progress

    async def answer(self, environment: dict[bytes, bytes], stdin: bytes) -> tuple[int, bytes]:
        """The plugin's exit status and stdout."""
        if environment.get(b"CNI_COMMAND") == b"VERSION":
            return 0, spec.version_document(stdin)
        call = None
        try:
            call = spec.parse(environment, stdin)
            match call.command:
                case "ADD":
                    with self._room_for(len(stdin)):
                        return 0, spec.dump(await self._add(call))
                case "DEL":
                    self._delete(call)
                case "CHECK":
                    await self._check(call)
                case "GC":
                    self._agent.sandboxes.collect_garbage(
                        call.network, results.valid_attachments(call)
                    )
                case _:
                    self._status()
            return 0, b""
        except CniError as refusal:
            error = refusal
        except (Problem, OSError) as failure:
            error = _as_cni_error(failure)
            if call and call.command == "ADD" and not isinstance(failure, NoAddress | BadNamespace):
                self._agent.trial.after_failure()
        except Exception as bug:
            # A bug in one call must not stop the daemon, and the plugin still needs a reply.
            log.exception("a call met a bug")
            error = CniError(
                spec.INTERNAL_ERROR, f"ipamd met a bug ({bug!r})", "report it, with ipamd's log"
            )
        if call is None or call.command != "STATUS":
            command = call.command if call else "call"
            metrics.ERRORS.labels(command).inc()
            who = f" {_pod(call) or _sandbox(call)}" if call and call.container_id else ""
            log.warning("%s%s failed: %s", command, who, error)
        return 1, error.document(stdin)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        """A waiting ADD keeps its stdin in memory, and a pod's annotations are part of that."""
        large = size if size > _SMALL_BYTES else 0
        if self._adds == _MOST_ADDS:
            cause = f"{_MOST_ADDS} ADDs are already waiting"
            raise CniError(spec.TRY_AGAIN_LATER, cause, "`ipamctl status` shows for what")
        if self._large_bytes + large > _MOST_LARGE_BYTES:
            cause = f"waiting ADDs already hold {_MOST_LARGE_BYTES >> 20} MiB of annotations"
            raise CniError(spec.TRY_AGAIN_LATER, cause, "wait, or shrink the pod's annotations")
        self._adds, self._large_bytes = self._adds + 1, self._large_bytes + large
        try:
            yield
        finally:
            self._adds, self._large_bytes = self._adds - 1, self._large_bytes - large

    async def _add(self, call: Call) -> dict[str, Any]:
        began = time.perf_counter()
        metrics.ADDS.inc()
        mtu = results.mtu(call, self._agent.settings)
        previous = results.previous(call)
        request = AddRequest(
            _sandbox(call),
            _pod(call),
            call.network,
            call.netns,
            mtu,
            call.pod_uid,
            results.annotations(call),
        )
        try:
            wired = await self._agent.adder.add(request)
        except NoAddress:
            metrics.NO_ADDRESS.inc()
            raise
        allocation, settings, dummy = wired[0].allocation, self._agent.settings, None
        self._note(call, allocation, began)
        if settings.pod_eni or settings.multi_nic:
            dummy = results.dummy(allocation, self._agent.state.eni_of(allocation.address))
        return results.result(call, previous, wired, dummy)

    def _delete(self, call: Call) -> None:
        began = time.perf_counter()
        metrics.DELS.labels("PodDeleted").inc()
        if allocation := self._agent.sandboxes.delete(_sandbox(call), call.netns):
            self._note(call, allocation, began)
        else:
            log.debug("DEL %s: nothing to do", _pod(call) or _sandbox(call))

    async def _check(self, call: Call) -> None:
        previous = results.previous(call)
        if not previous:
            raise CniError(
                spec.INVALID_CONFIGURATION,
                "CHECK has no prevResult",
                "the runtime must pass on the result of the ADD",
            )
        checked = await self._agent.sandboxes.check(_sandbox(call), call.netns)
        if checked is None:
            raise CniError(
                spec.UNKNOWN_CONTAINER,
                f"sandbox {_sandbox(call)} has no address here",
                "ADD it first",
            )
        allocation, faults = checked
        if not results.lists(previous, allocation):
            addresses = " or ".join(map(str, allocation.vpc_addresses))
            faults.append(f"prevResult lacks the sandbox's address, {addresses}")
        if faults:
            raise CniError(
                spec.WIRING_FAILED,
                f"{allocation}: {', and '.join(faults)}",
                "ipamd repairs the host's side by itself; if this lasts, delete the pod",
            )

    def _status(self) -> None:
        if problem := self._agent.why_add_fails() or self._why_not_ready():
            raise CniError(spec.NOT_AVAILABLE, problem.cause, problem.remedy)

    def _note(self, call: Call, allocation: Allocation, began: float) -> None:
        seconds = time.perf_counter() - began
        eni = self._agent.state.eni_of(allocation.address)
        where = eni.id if eni else "no ENI"
        if branch := allocation.branch:
            where = branch.eni_id or f"VLAN {branch.vlan}"
        loop = asyncio.get_running_loop()
        loop.call_later(AFTER_REPLY, _log, call.command, allocation, where, seconds)


def _as_cni_error(failure: Problem | OSError) -> CniError:
    code = next((c for kind, c in _CODES.items() if isinstance(failure, kind)), spec.INTERNAL_ERROR)
    if is_host_shortage(failure) and not isinstance(failure, StoreError):
        code = spec.TRY_AGAIN_LATER
    if isinstance(failure, Problem):
        return CniError(code, failure.cause, failure.remedy)
    cause = f"a system call of ipamd failed ({failure})"
    return CniError(code, cause, "check the node's memory, and ipamd's limit on open files")


def _log(command: str, allocation: Allocation, eni: str, seconds: float) -> None:
    (metrics.ADD_SECONDS if command == "ADD" else metrics.DEL_SECONDS).observe(seconds)
    fields = {
        "command": command,
        "pod": str(allocation),
        "address": ",".join(map(str, allocation.vpc_addresses)),
        "eni": eni,
        "ms": round(seconds * 1000, 1),
    }
    line = "%(command)s %(pod)s %(address)s on %(eni)s in %(ms)s ms"
    log.info(line, fields, extra={"fields": fields})


def _sandbox(call: Call) -> Sandbox:
    return Sandbox(call.container_id, call.ifname)


def _pod(call: Call) -> Pod | None:
    return Pod(call.pod_namespace, call.pod_name) if call.pod_name else None
