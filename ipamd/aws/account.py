"""The EC2 client of ipamctl's account commands. It uses the operator's credentials, and retries."""

import os
import random
import re
import time
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError

from ipamd import config
from ipamd.aws.client import MISCONFIGURED, Client
from ipamd.aws.metadata import Metadata
from ipamd.errors import THROTTLED, Ec2Error, MetadataError, Problem
from ipamd.model import Instance

_ATTEMPTS = 8
_LONGEST_PAUSE = 8.0
_METADATA = "AWS_EC2_METADATA_SERVICE_ENDPOINT"
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_ON_AN_INSTANCE = "on an instance, pass --instance-role"


class NoAccount(Problem):
    """No credentials or no region are configured."""


class Account(Client):
    """It retries failed calls. Use `call_once` for one that is not safe to repeat."""

    def __init__(self, region: str, instance_role: bool) -> None:
        names = (_METADATA, f"{_METADATA}_MODE", "AWS_EC2_ENDPOINT")
        settings = config.load({name: os.environ.get(name, "") for name in names})
        forbidden = os.environ.get(_NO_METADATA, "").strip().lower() == "true"
        on_instance = instance_role or (_METADATA in config.given(os.environ) and not forbidden)
        # By default botocore asks the metadata address, where anybody could answer on a laptop's
        # network. Only this variable turns off all of botocore's requests to it.
        os.environ[_NO_METADATA] = str(not on_instance).lower()
        self.metadata_endpoint = settings.metadata_endpoint if on_instance else None
        try:
            instance = _instance(self.metadata_endpoint) if self.metadata_endpoint else None
            self.region = _region(region, instance)
            ipv6_only = isinstance(instance, Instance) and not instance.address
            super().__init__(self.region, settings.ec2_endpoint, ipv6_only)
        except BotoCoreError as error:
            raise Problem(str(error), "check AWS_PROFILE and the AWS configuration file") from None

    def call(self, action: str, **parameters: Any) -> dict[str, Any]:
        return self._call(action, parameters, tries_if_uncertain=3)

    def call_once(self, action: str, **parameters: Any) -> dict[str, Any]:
        """Repeats the call only if it was throttled, and so had no effect."""
        return self._call(action, parameters, tries_if_uncertain=1)

    def _call(
        self, action: str, parameters: dict[str, Any], tries_if_uncertain: int
    ) -> dict[str, Any]:
        failures = 0
        while True:
            try:
                return super().call(action, **parameters)
            except Ec2Error as error:
                failures += 1
                most = tries_if_uncertain if error.uncertain else 1
                most = _ATTEMPTS if error.code == THROTTLED else most  # that ends if we wait
                if failures >= most:
                    raise _operator_error(action, error) from None
            time.sleep(min(0.25 * 2**failures, _LONGEST_PAUSE) * random.uniform(0.5, 1))


def _instance(metadata: str) -> Instance | MetadataError:
    try:
        return Metadata(metadata).instance()
    except MetadataError as error:
        return error


def _region(given: str, instance: Instance | MetadataError | None) -> str:
    # botocore reads AWS_DEFAULT_REGION and the profile, but not AWS_REGION.
    configured = botocore.session.get_session().get_config_variable("region") or ""
    region = (given or os.environ.get("AWS_REGION") or configured).strip().lower()
    remedy = "pass --region, or set AWS_REGION"
    if not region and isinstance(instance, MetadataError):
        raise NoAccount(instance.cause, remedy)
    if not region and isinstance(instance, Instance):
        region = instance.region
    if not region:
        raise NoAccount("no AWS region is set", f"{remedy}; {_ON_AN_INSTANCE}")
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        raise Problem(f"{region!r} is not an AWS region", "write it like us-east-1")
    return region


def _operator_error(action: str, error: Ec2Error) -> Problem:
    """Replaces the remedy, which `Client` writes for the daemon and the node's IAM role."""
    cause = error.cause.partition("\n")[0]  # botocore appends a whole reply that it cannot parse
    remedy = "check your credentials, the region and your connection to EC2"
    match error.code:
        case "NoCredentialsError":
            return NoAccount(
                "no AWS credentials were found",
                f"set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret; {_ON_AN_INSTANCE}",
            )
        case code if code == MISCONFIGURED or code.startswith(("IRSA.", "PodIdentity.")):
            remedy = error.remedy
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
