"""EC2 as an operator calls it: with their own credentials, in pages, and patient when throttled."""

import os
import random
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError

from ipamd import config
from ipamd.aws.client import Client
from ipamd.aws.metadata import Metadata
from ipamd.errors import THROTTLED, Ec2Error, MetadataError, Problem

_ATTEMPTS = 8
_LONGEST_PAUSE = 8.0
_METADATA = "AWS_EC2_METADATA_SERVICE_ENDPOINT"
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_ON_AN_INSTANCE = "on an instance, pass --instance-role"


class NoAccount(Problem):
    """Nothing says which credentials or which region to use."""


class Account(Client):
    """For calls that are safe to repeat."""

    def __init__(self, region: str, instance_role: bool) -> None:
        names = (_METADATA, "AWS_EC2_ENDPOINT")
        settings = config.load({name: os.environ.get(name, "") for name in names})
        forbidden = os.environ.get(_NO_METADATA, "").strip().lower() == "true"
        on_instance = instance_role or (_METADATA in config.given(os.environ) and not forbidden)
        # Left to itself botocore tries the metadata address, which on a laptop is anybody's. This
        # variable is the one switch that all its ways there obey.
        os.environ[_NO_METADATA] = str(not on_instance).lower()
        try:
            self.region = _region(region, settings.metadata_endpoint if on_instance else None)
            super().__init__(self.region, settings.ec2_endpoint)
        except BotoCoreError as error:
            raise Problem(str(error), "check AWS_PROFILE and the AWS configuration file") from None

    def call(self, action: str, **parameters: Any) -> dict[str, Any]:
        failures = 0
        while True:
            try:
                return super().call(action, **parameters)
            except Ec2Error as error:
                failures += 1
                # A throttle passes if we wait. Other trouble gets two more chances.
                most = _ATTEMPTS if error.code == THROTTLED else 3 if error.uncertain else 1
                if failures >= most:
                    raise _for_an_operator(action, error) from None
            time.sleep(min(0.25 * 2**failures, _LONGEST_PAUSE) * random.uniform(0.5, 1))

    def each(
        self, action: str, key: str, filters: Mapping[str, list[str]], page: int = 1000
    ) -> Iterator[dict[str, Any]]:
        """What a Describe lists under `key`, with one page in memory at a time."""
        query: dict[str, Any] = {
            "Filters": [{"Name": name, "Values": values} for name, values in filters.items()],
            "MaxResults": page,
        }
        while True:
            reply = self.call(action, **query)
            yield from reply.pop(key)
            if not reply.get("NextToken"):
                return
            query["NextToken"] = reply["NextToken"]


def _region(given: str, metadata: str | None) -> str:
    # botocore reads AWS_DEFAULT_REGION and the profile, but not AWS_REGION.
    configured = botocore.session.get_session().get_config_variable("region") or ""
    region = (given or os.environ.get("AWS_REGION") or configured).strip().lower()
    remedy = "pass --region, or set AWS_REGION"
    if not region and metadata:
        try:
            region = Metadata(metadata).instance().region
        except MetadataError as error:
            raise NoAccount(error.cause, remedy) from None
    if not region:
        raise NoAccount("no AWS region is set", f"{remedy}; {_ON_AN_INSTANCE}")
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        raise Problem(f"{region!r} is not an AWS region", "write it like us-east-1")
    return region


def _for_an_operator(action: str, error: Ec2Error) -> Problem:
    """The client's own advice is about the daemon and the node's role."""
    cause = error.cause.partition("\n")[0]  # botocore appends a whole reply that it cannot parse
    remedy = "check your credentials, the region and the way to EC2"
    match error.code:
        case "NoCredentialsError":
            return NoAccount(
                "no AWS credentials were found",
                f"set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret; {_ON_AN_INSTANCE}",
            )
        case "UnauthorizedOperation":
            cause = f"your credentials may not call ec2:{action}"
            remedy = "use a role that may"
        case "AuthFailure" | "RequestExpired":
            remedy = "renew your credentials, or choose others with AWS_PROFILE"
        case code if code == THROTTLED:
            remedy = "try again when the account is less busy"
    return Ec2Error(
        cause, remedy, code=error.code, transient=error.transient, uncertain=error.uncertain
    )
