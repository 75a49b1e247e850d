"""Checks that the cluster's Kubernetes version is supported."""

import logging
import re

from ipamd import __version__
from ipamd.errors import Problem, printable
from ipamd.kube import OLDEST
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.errors import ApiError

log = logging.getLogger(__name__)


async def ask(client: Client) -> Json:
    """Retries until the API server answers. Returns {} after a permanent error, such as 403."""
    backoff = Backoff()
    while True:
        try:
            return await client.call("get", Resource("version", root=""))
        except ApiError as error:
            if not error.transient:
                return {}
        await backoff.pause()


def check(answer: Json) -> None:
    # Vendors add suffixes to both fields: gitVersion "v1.25.16-eks-8cb36c9", or minor "25+".
    for name in (str(answer.get("gitVersion")), f"{answer.get('major')}.{answer.get('minor')}"):
        if found := re.match(r"v?([1-9]\d{0,8})\.(\d{1,9})", name):
            if (int(found[1]), int(found[2])) < OLDEST:
                raise Problem(
                    f"the cluster runs Kubernetes {name}, and the oldest that routed-eni "
                    f"{__version__} supports is {OLDEST[0]}.{OLDEST[1]}",
                    "upgrade the cluster first",
                )
            log.info("connected to Kubernetes %s", printable(name[:80]))
            return
    log.warning("the API server does not say its version; taking it to be %d.%d or later", *OLDEST)
