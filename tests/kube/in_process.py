"""A client in the test's process, which reaches the API server through a proxy."""

import asyncio
import base64
import contextlib
import secrets

from ipamd.kube import kubeconfig
from ipamd.kube.client import Client, Resource
from ipamd.kube.watch import Watch
from tests.kube import member

# The API server has no cache of Events, so it lists them in pages whatever the client asks for.
EVENTS = Resource("events", namespace="default")


class Cluster:
    """A service account and Events of one test."""

    def __init__(self, api, proxy, folder):
        self.api, self.proxy = api, proxy
        self.name = f"c{secrets.token_hex(4)}"
        self.config = folder / "config"
        api.grant(self.name, {"events": ["list", "watch"]})
        self.trust(api.authority.pem)

    def trust(self, pem, **cluster):
        data = {"certificate-authority-data": base64.b64encode(pem.encode()).decode()}
        user = {"token": self.api.token(self.name)}
        self.config.write_text(
            member.kubeconfig(user, **{"server": self.proxy.url} | data | cluster)
        )

    def client(self):
        return Client(kubeconfig.load(self.config))

    def create(self, *messages):
        for message in messages:
            metadata = {"name": f"{self.name}.{secrets.token_hex(4)}", "labels": {"of": self.name}}
            event = {"metadata": metadata, "message": message, "involvedObject": {"kind": "Node"}}
            self.api.call("POST", EVENTS.path, event)

    def watch(self, reduce=lambda event: event["message"], **options):
        return Watch(self.client(), EVENTS, reduce, labels=f"of={self.name}", **options)

    def lists(self):
        return [request for request in self.proxy.requests if "watch" not in request.query]


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def running(watch):
    task = asyncio.create_task(watch.run())
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


def listed(watch):
    """The messages, once the watch has read a whole list."""

    async def scenario():
        async with running(watch):
            await until(lambda: watch.synced)

    asyncio.run(scenario())
    return sorted(watch.objects.values())


def fail_once(cluster, picked, *answer):
    """The proxy gives this answer to the first request that `picked` is true of."""
    failed = []

    def intercept(request, handler):
        if failed or not picked(request):
            return False
        failed.append(request)
        return handler.answer(*answer)

    cluster.proxy.intercept = intercept
    return failed
