"""Gets AWS credentials, and blames a failure on their source instead of on EC2.

botocore looks for them in its usual order, and renews them. docs/credentials.md lists the sources.
"""

import os
from typing import Any

import botocore.parsers
from botocore import exceptions
from botocore.credentials import ContainerProvider, InstanceMetadataProvider
from botocore.httpsession import URLLib3Session
from botocore.utils import ContainerMetadataFetcher

from ipamd import config
from ipamd.aws.ec2_errors import PARSE_ERRORS
from ipamd.aws.metadata import Metadata
from ipamd.config import proxies
from ipamd.errors import Ec2Error, MetadataError, printable

# EC2 answers with one of these if credentials have expired or were withdrawn.
REJECTED = ("AuthFailure", "RequestExpired", "ExpiredToken")
NO_CREDENTIALS = "NoCredentialsError"

_ROLE = "AWS_ROLE_ARN"
_IRSA_TOKEN = "AWS_WEB_IDENTITY_TOKEN_FILE"
_AGENT = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
_AGENT_TOKEN = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"
# botocore's names of the two sources.
_IRSA, _POD_IDENTITY = "assume-role-with-web-identity", "container-role"
_FAILURES = (
    exceptions.BotoCoreError,
    exceptions.ClientError,
    botocore.parsers.ResponseParserError,
    MetadataError,
    OSError,
    RuntimeError,
    *PARSE_ERRORS,
)

_TRY_AGAIN = "ipamd will try again"
_GIVE_A_ROLE = "give the instance or the aws-node service account an IAM role"
_STALE_TOKEN = "the kubelet renews the token: check that it runs, and check the node's clock"
# A part of the error's text, the remedy, and whether only the operator can end the error.
_STS_ERRORS = (
    (
        "AccessDenied",
        "check that the role exists, and that its trust policy allows "
        "sts:AssumeRoleWithWebIdentity for the cluster's OIDC provider and the aws-node service "
        "account",
        True,
    ),
    ("No OpenIDConnect provider", "create the cluster's OIDC provider in IAM", True),
    ("audience", "give the token and the OIDC provider the audience sts.amazonaws.com", True),
    ("ExpiredToken", _STALE_TOKEN, False),
    (
        "InvalidIdentityToken",
        f"{_TRY_AGAIN}; if it lasts, compare the OIDC provider in IAM with the cluster's issuer",
        False,
    ),
    ("IDPCommunicationError", f"{_TRY_AGAIN}; STS must be able to reach the issuer's URL", False),
    ("RegionDisabled", "activate STS for this region in the account's IAM settings", True),
    ("ValidationError", f"correct {_ROLE}, which the service account's annotation gives", True),
)
_AGENT_ERRORS = (
    ("expired", _STALE_TOKEN, False),
    ("ExpiredToken", _STALE_TOKEN, False),
    (
        "ResourceNotFound",
        "create a Pod Identity association for the aws-node service account",
        True,
    ),
    (
        "AccessDenied",
        "allow eks-auth:AssumeRoleForPodIdentity for the node's role, and let the pod's role trust "
        "pods.eks.amazonaws.com for sts:AssumeRole and sts:TagSession",
        True,
    ),
    ("non 200", f"{_TRY_AGAIN}; if it lasts, read the log of eks-pod-identity-agent", False),
)


class _InstanceRole:
    """Reads the role with our metadata client, because botocore's would use a proxy."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint

    def retrieve_iam_role_credentials(self) -> dict[str, str]:
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            return {}
        return Metadata(self._endpoint).role_credentials()


class Credentials:
    """The credentials of one botocore session. The methods raise Ec2Error."""

    def __init__(self, session: Any) -> None:
        self._found: Any = None
        try:
            self._found = session.get_credentials()
        except _FAILURES as error:
            raise self.failure(error) from None
        if self._found is None:
            raise _error("no AWS credentials were found", _GIVE_A_ROLE, NO_CREDENTIALS)

    def access_key(self) -> str:
        """Renews the credentials first, if that is due."""
        try:
            return str(self._found.get_frozen_credentials().access_key)
        except _FAILURES as error:
            raise self.failure(error) from None

    @property
    def holder(self) -> str:
        """Whose permissions count, if they are not the node's."""
        if self._source == _IRSA:
            return f"the service account's IAM role {_role()}".rstrip()
        return "the IAM role from Pod Identity" if self._source == _POD_IDENTITY else ""

    def failure(self, error: Exception) -> Ec2Error:
        if isinstance(error, MetadataError):
            cause = f"the instance's IAM role gave no credentials: {error.cause}"
            return _error(cause, error.remedy, NO_CREDENTIALS)
        if self._source == _IRSA:
            return _of_irsa(error)
        if self._source == _POD_IDENTITY:
            return _of_pod_identity(error)
        cause = f"the AWS credentials cannot be loaded ({_text(error)})"
        return _error(cause, "check AWS_PROFILE and the AWS configuration files", _code(error))

    @property
    def _source(self) -> str:
        if self._found:
            return str(self._found.method)
        if os.environ.get(_IRSA_TOKEN):
            return _IRSA
        return _POD_IDENTITY if os.environ.get(_AGENT) else ""


def replace_providers(session: Any) -> None:
    """Replaces the last two in botocore's order, which would choose a proxy in their own way."""
    names = ("ec2_metadata_service_endpoint", "ec2_metadata_service_endpoint_mode")
    given = {f"AWS_{name.upper()}": session.get_config_variable(name) or "" for name in names}
    instance_role = _InstanceRole(config.load(given).metadata_endpoint)

    # botocore allows plain HTTP only to an agent on this host, which no proxy could reach.
    url = os.environ.get(_AGENT, "")
    proxy = proxies.for_url(url) if url.startswith("https:") else None
    http = URLLib3Session(timeout=2, proxies=proxy and {"https": proxy.url})
    agent = ContainerMetadataFetcher(http, sleep=lambda _: None)  # the caller backs off
    variables = {name: value for name, value in os.environ.items() if value}

    resolver = session.get_component("credential_provider")
    for provider in (ContainerProvider(variables, agent), InstanceMetadataProvider(instance_role)):
        resolver.remove(provider.METHOD)
        resolver.providers.append(provider)


def _of_irsa(error: Exception) -> Ec2Error:
    lasting = False
    if isinstance(error, exceptions.ClientError):
        message = error.response.get("Error", {}).get("Message") or ""
        reason = f"{_code(error)} ({printable(message[:300])})"
        cause = f"STS answered {reason} for the role {_role()}"
        remedy, lasting = _remedy(_STS_ERRORS, reason, _TRY_AGAIN)
    elif isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        cause = f"STS gave no answer ({_text(error)})"
        remedy = f"{_TRY_AGAIN}; the node needs a way to STS too: a route, VPC endpoint or proxy"
    elif isinstance(error, OSError):
        cause, remedy = _unreadable_token(_IRSA_TOKEN, error)
    elif not _role() or isinstance(error, exceptions.ParamValidationError | UnicodeError):
        cause = f"the role or the token is missing or malformed ({_text(error)})"
        remedy = f"give a role's ARN in {_ROLE}, and a readable token in {_IRSA_TOKEN}"
    else:
        cause = f"the answer of STS has an unexpected form ({_text(error)})"
        remedy = f"{_TRY_AGAIN}; if it lasts, check any proxy on the way to STS"
    return _error(f"IRSA gave no credentials: {cause}", remedy, f"IRSA.{_code(error)}", lasting)


def _of_pod_identity(error: Exception) -> Ec2Error:
    lasting, agent = False, f"the agent at {printable(os.environ.get(_AGENT, ''))}"
    if isinstance(error, exceptions.BotoCoreError):
        # botocore passes on only text, after some sentences of its own.
        reason = _text(error).rpartition("container metadata: ")[2]
        cause = f"{agent} failed ({reason})"
        usual = f"{_TRY_AGAIN}; check that eks-pod-identity-agent runs on this node"
        remedy, lasting = _remedy(_AGENT_ERRORS, str(error), usual)
    elif isinstance(error, OSError):
        cause, remedy = _unreadable_token(_AGENT_TOKEN, error)
    else:
        cause = f"{agent}, its answer or the token has an unexpected form ({_text(error)})"
        remedy = f"check {_AGENT}, and that the file of {_AGENT_TOKEN} has the token alone"
    cause = f"Pod Identity gave no credentials: {cause}"
    return _error(cause, remedy, f"PodIdentity.{_code(error)}", lasting)


def _unreadable_token(variable: str, error: OSError) -> tuple[str, str]:
    return (
        f"cannot read {printable(error.filename)} ({error.strerror})",
        f"mount a readable token there, or correct {variable}",
    )


def _remedy(table: tuple[tuple[str, str, bool], ...], text: str, usual: str) -> tuple[str, bool]:
    return next(((remedy, lasts) for part, remedy, lasts in table if part in text), (usual, False))


def _role() -> str:
    return printable(os.environ.get(_ROLE, ""))


def _text(error: Exception) -> str:
    """botocore appends a reply that it cannot parse, and that may contain a secret."""
    parsed = not isinstance(error, botocore.parsers.ResponseParserError)
    text = " ".join(str(error).split()) if parsed else "it is not XML"
    return printable(f"it lacks {text}" if isinstance(error, KeyError) else text[:500])


def _code(error: Exception) -> str:
    answered = isinstance(error, exceptions.ClientError) and error.response.get("Error", {})
    return printable((answered or {}).get("Code") or type(error).__name__)[:64]


def _error(cause: str, remedy: str, code: str, lasting: bool = False) -> Ec2Error:
    return Ec2Error(cause, remedy, code=code, transient=not lasting, uncertain=False)
