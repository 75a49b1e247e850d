"""Runs ipamctl on other nodes through the API server, with the rights of the user's kubeconfig."""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ipamd.diagnose.cluster import nodes
from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.temporary_pods import TemporaryPods
from ipamd.errors import Problem, printable
from ipamd.kube import daemonsets, kubeconfig
from ipamd.kube.admin import Admin
from ipamd.kube.errors import ApiError
from ipamd.kube.pod_exec import Ended, PodExec

_ONE_NODE_SECONDS = 180.0
_WRONG_USAGE = 2


class Pace(NamedTuple):
    """How many nodes are asked at once, and how long each may take."""

    parallel: int = 32
    seconds: float = 30
    on_answer: Callable[[int, int], object] = lambda done, total: None


class Question(NamedTuple):
    node: Node
    words: Sequence[str]  # the arguments of ipamctl


class Cluster:
    def __init__(self, config: str, context: str, namespace: str) -> None:
        self._access = kubeconfig.of_administrator(config, context)
        self.admin = Admin(self._access)
        self.namespace = namespace

    def nodes(self, selector: str = "") -> list[Node]:
        return nodes.list_nodes(self.admin, self.namespace, selector)

    def node(self, text: str) -> Node:
        return nodes.find_node(self.admin, self.namespace, text)

    def ask_all(
        self, questions: Sequence[Question], pace: Pace, keep: Callable[[Any], Any] = lambda d: d
    ) -> list[Any]:
        """For each question, what `keep` takes from the JSON answer, or a Problem.

        Raises ApiError if the user lacks the right, since that is the same for every node.
        """
        return asyncio.run(self._ask_all(questions, pace, keep))

    def ask(self, node: Node, *words: str) -> Any:
        [answer] = self.ask_all([Question(node, words)], Pace(1, _ONE_NODE_SECONDS))
        if isinstance(answer, Problem):
            raise _about(node, answer)
        return answer

    def ask_in_temporary_pod(self, node: Node, *words: str) -> Any:
        """For a node on which the daemon's container does not run."""
        daemonset = daemonsets.find(self.admin, self.namespace)
        if not (daemonset and daemonsets.is_ours(daemonset["spec"]["template"])):
            cause = "there is no DaemonSet of routed-eni to take the image from"
            raise _about(node, Problem(cause, "run ipamctl on the node itself"))
        template = daemonset["spec"]["template"]
        pods = TemporaryPods(self.admin, self.namespace, template, _ONE_NODE_SECONDS, "ipamctl")
        answer = pods.run(words, [node.name])[node.name]
        if isinstance(answer, str):
            raise _about(node, _failure(answer))
        return answer

    def run(self, node: Node, command: Sequence[str]) -> bytes:
        """Runs any program of the image, and returns its output."""

        async def run() -> Ended:
            async with PodExec(self._access) as pods:
                return await _execute(pods, node, command, _ONE_NODE_SECONDS)

        try:
            ended = asyncio.run(run())
        except Problem as problem:
            raise _about(node, problem) from None
        if ended.status:
            raise _about(node, _why_failed(ended))
        return ended.stdout

    async def _ask_all(
        self, questions: Sequence[Question], pace: Pace, keep: Callable[[Any], Any]
    ) -> list[Any]:
        answers: dict[int, Any] = {}
        waiting = iter(enumerate(questions))

        async def work() -> None:
            for number, question in waiting:
                answers[number] = await _answer(pods, question, pace.seconds, keep)
                pace.on_answer(len(answers), len(questions))

        async with PodExec(self._access) as pods:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(pace.parallel):
                        workers.create_task(work())
            except* ApiError as refusals:
                refusal = refusals.exceptions[0]
            else:
                return [answers[number] for number in range(len(questions))]
        raise refusal


async def _answer(
    pods: PodExec, question: Question, seconds: float, keep: Callable[[Any], Any]
) -> Any:
    name, *arguments = question.words
    command = ["ipamctl", name, "--output=json", *arguments]
    try:
        ended = await _execute(pods, question.node, command, seconds)
    except Problem as problem:
        if isinstance(problem, ApiError) and problem.status in (401, 403):
            raise
        return problem
    if not ended.stdout:
        return _why_failed(ended)
    try:
        return keep(json.loads(ended.stdout))
    except (ValueError, KeyError, TypeError):
        return Problem("its answer cannot be read", "use the ipamctl of the node's version")


async def _execute(pods: PodExec, node: Node, command: Sequence[str], seconds: float) -> Ended:
    if node.obstacle:
        raise node.obstacle
    try:
        async with asyncio.timeout(seconds):
            return await pods.run(node.pod, daemonsets.CONTAINER, command)
    except TimeoutError:
        raise Problem(
            f"it gave no answer within {seconds:g} s",
            "check the node's load, and that the API server reaches its kubelet on port 10250",
        ) from None


def _why_failed(ended: Ended) -> Problem:
    said = ended.stderr.decode(errors="replace")
    if ended.status == _WRONG_USAGE and "No such " in said:
        return Problem("its routed-eni is too old for this command", "finish the upgrade")
    return _failure(said or f"the command exited with status {ended.status}")


def _failure(said: str) -> Problem:
    """From what ipamctl printed on the node, which is `ipamctl: CAUSE; REMEDY`."""
    line = printable(said.strip().rpartition("\n")[2][:600]).removeprefix("ipamctl: ")
    cause, _, remedy = line.partition("; ")
    return Problem(cause, remedy or "read the log of its aws-node pod")


def _about(node: Node, problem: Problem) -> Problem:
    return Problem(f"{printable(node.name)}: {printable(problem.cause)}", problem.remedy)
