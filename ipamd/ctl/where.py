"""The options that choose a cluster or one of its nodes, and running a node's command there."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import typer

from ipamd.ctl.output import note
from ipamd.diagnose import daemon
from ipamd.errors import Problem

if TYPE_CHECKING:
    from ipamd.diagnose.cluster.nodes import Node
    from ipamd.diagnose.cluster.remote import Cluster, Pace

_T = TypeVar("_T")

SYSTEM = "kube-system"


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]{1,63}", name := text.strip()):
        raise typer.BadParameter(f"{text!r} is not a namespace's name")
    return name


def _node(text: str | None) -> str | None:
    """An unset shell variable must not turn a command for another node into one for this node."""
    if text is not None and not text.strip():
        raise typer.BadParameter("it is empty; `kubectl get nodes` lists the names")
    return text


NodeName = Annotated[
    str | None,
    typer.Option(
        "--node", metavar="NAME", callback=_node, help="Run on this node, through Kubernetes."
    ),
]
Kubeconfig = Annotated[
    str, typer.Option(metavar="FILE", help="By default KUBECONFIG, or ~/.kube/config.")
]
Context = Annotated[str, typer.Option(metavar="NAME", help="By default the current one.")]
Namespace = Annotated[
    str,
    typer.Option("--namespace", "-n", metavar="NAME", parser=_namespace, help="Where aws-node is."),
]
Selector = Annotated[
    str, typer.Option("--selector", "-l", metavar="LABELS", help="Only nodes with these labels.")
]
Parallel = Annotated[
    int, typer.Option(metavar="NODES", min=1, max=200, help="How many nodes to ask at once.")
]
Timeout = Annotated[
    int, typer.Option(metavar="SECONDS", min=1, max=3600, help="How long to wait for each node.")
]


@dataclass
class Where:
    node_name: str | None
    kubeconfig: str
    context: str
    namespace: str

    @property
    def is_here(self) -> bool:
        """Whether this machine is a node, and no option points elsewhere."""
        return daemon.FOLDER.is_dir() and not (self.node_name or self.kubeconfig or self.context)

    @cached_property
    def cluster(self) -> Cluster:
        from ipamd.diagnose.cluster.remote import Cluster

        try:
            return Cluster(self.kubeconfig, self.context, self.namespace)
        except Problem as problem:
            if self.node_name or self.kubeconfig or self.context or daemon.FOLDER.is_dir():
                raise
            remedy = f"{problem.remedy}; or run this on a node or in its aws-node pod"
            raise Problem(problem.cause, remedy) from None

    def node(self) -> Node | None:
        """The node that --node names, or None for this machine."""
        if self.node_name:
            return self.cluster.node(self.node_name)
        if self.kubeconfig or self.context:
            raise typer.BadParameter("with --kubeconfig or --context, name a node with --node")
        return None

    def answer(self, here: Callable[[], _T], *words: str, needs_daemon: bool = True) -> _T:
        """Calls `here`. With --node, returns the JSON of `ipamctl WORDS` on that node instead."""
        if (node := self.node()) is None:
            return here()
        if node.obstacle and not needs_daemon:
            note(f"{node.name}: {node.obstacle.cause}, so this runs in a temporary pod")
            return cast(_T, self.cluster.ask_in_temporary_pod(node, *words))
        return cast(_T, self.cluster.ask(node, *words))


def flags(**given: Any) -> list[str]:
    """The words for the flags that are set, such as `--dry-run` for `dry_run=True`."""
    return [f"--{name.replace('_', '-')}" for name, value in given.items() if value]


@contextlib.contextmanager
def paced(parallel: int, seconds: float) -> Iterator[Pace]:
    """Shows a progress bar while the nodes are asked, if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ipamd.diagnose.cluster.remote import Pace

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("Asking the nodes", total=None)
        yield Pace(parallel, seconds, lambda done, of: bar.update(task, completed=done, total=of))
