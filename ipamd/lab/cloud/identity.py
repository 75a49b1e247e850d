"""The sources of a service account's credentials: STS for IRSA, and the agent of Pod Identity.

A token is a random text, not a JWT. The credentials that it buys last as long as the token did.
"""

import json
import re
import secrets
import time
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import parse_qsl
from uuid import uuid4
from xml.sax.saxutils import escape

from ipamd.lab.cloud.active_faults import ActiveFaults
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, DropConnection
from ipamd.lab.cloud.servers import Reply, Request

STS_AUDIENCE = "sts.amazonaws.com"
AGENT_AUDIENCE = "pods.eks.amazonaws.com"
AGENT_PATH = "/v1/credentials"

_ACTION = "AssumeRoleWithWebIdentity"
_XMLNS = 'xmlns="https://sts.amazonaws.com/doc/2011-06-15/"'
_ACCESS_KEY = re.compile(r"Credential=(\w+)/")
_TOLD = "The lab was told to fail this call."
_STS_MESSAGES = {
    "AccessDenied": f"Not authorized to perform sts:{_ACTION}",
    "InvalidIdentityToken": "No OpenIDConnect provider found in your account for https://lab",
}
# Any other error of STS or of EKS Auth has status 400.
_STATUS = {
    "AccessDenied": 403,
    "RegionDisabledException": 403,
    "ResourceNotFoundException": 404,
    "ThrottlingException": 429,
    "InternalError": 500,
    "InternalServerException": 500,
}


class _Token(NamedTuple):
    audience: str
    seconds: float
    expires: float


class Identity:
    def __init__(self, inventory: Inventory, faults: ActiveFaults) -> None:
        self.role = f"arn:aws:iam::{inventory.account.id}:role/aws-node"
        self._inventory = inventory
        self._faults = faults
        self._tokens: dict[str, _Token] = {}
        self._key_expires: dict[str, float] = {}  # by access key

    def new_token(self, instance_id: str, audience: str, seconds: float) -> str | None:
        """None while the fault `token-stale` is on."""
        with self._inventory.lock:
            if self._faults.trigger("token-stale", instance_id):
                return None
            token = secrets.token_urlsafe(48)
            self._tokens[token] = _Token(audience, seconds, time.time() + seconds)
            return token

    def role_of(self, request: Request) -> str | None:
        """The service account's role, if it signed this EC2 call. Raises ApiError."""
        key = _ACCESS_KEY.search(request.headers.get("authorization", ""))
        if not key or key[1] not in self._key_expires:
            return None
        if self._key_expires[key[1]] < time.time():
            raise ApiError("RequestExpired", "Request has expired.")
        return self.role

    def answer_as_sts(self, request: Request) -> Reply:
        form = dict(parse_qsl(request.body.decode(errors="replace")))
        with self._inventory.lock:
            caller = self._inventory.instance_at(request.source)
            token = self._tokens.get(form.get("WebIdentityToken", ""))
            if code := self._fault(caller.id if caller else None):
                return _sts_error(code, _STS_MESSAGES.get(code, _TOLD))
            if form.get("Action") != _ACTION:
                return _sts_error("InvalidAction", f"The lab's STS has only {_ACTION}.")
            if token is None:
                return _sts_error(
                    "InvalidIdentityToken", "The ID Token provided is not a valid JWT."
                )
            if token.audience != STS_AUDIENCE:
                return _sts_error("InvalidIdentityToken", "Incorrect token audience")
            if token.expires < time.time():
                return _sts_error("ExpiredTokenException", "Token expired")
            if form.get("RoleArn") != self.role:
                return _sts_error("AccessDenied", _STS_MESSAGES["AccessDenied"])
            fields = self._new_session(token, "SessionToken")
        content = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        result = f"<{_ACTION}Result><Credentials>{content}</Credentials></{_ACTION}Result>"
        return Reply(200, f"<{_ACTION}Response {_XMLNS}>{result}</{_ACTION}Response>", "text/xml")

    def answer_as_agent(self, instance_id: str, request: Request) -> Reply:
        if request.path != AGENT_PATH:
            return Reply(404, "404 page not found\n")
        with self._inventory.lock:
            token = self._tokens.get(request.headers.get("authorization", ""))
            if code := self._fault(instance_id):
                text = f"[{uuid4()}]: ({code}): {_TOLD}, fault: client\n"
                return Reply(_STATUS.get(code, 400), text)
            if token is None or token.audience != AGENT_AUDIENCE:
                return Reply(400, "Service account token cannot be parsed\n")
            if token.expires < time.time():
                reason = "failed basic claim validations: token is expired"
                return Reply(400, f"Service account token {reason}\n")
            fields = self._new_session(token, "Token") | {"AccountId": self._inventory.account.id}
        return Reply(200, json.dumps(fields), "application/json")

    def _fault(self, instance_id: str | None) -> str:
        """The code with which this request must fail, if any."""
        if self._faults.trigger("credentials-down", instance_id):
            raise DropConnection
        fault = self._faults.trigger("credentials-error", instance_id)
        return str(fault.arguments["code"]) if fault else ""

    def _new_session(self, token: _Token, name_of_token: str) -> dict[str, str]:
        key, expires = f"ASIA{secrets.token_hex(8).upper()}", int(time.time() + token.seconds) + 1
        self._key_expires[key] = expires
        return {
            "AccessKeyId": key,
            "SecretAccessKey": "lab",
            name_of_token: "lab",
            "Expiration": f"{datetime.fromtimestamp(expires, UTC):%Y-%m-%dT%H:%M:%SZ}",
        }


def _sts_error(code: str, message: str) -> Reply:
    error = f"<Type>Sender</Type><Code>{escape(code)}</Code><Message>{escape(message)}</Message>"
    content = f"<Error>{error}</Error><RequestId>{uuid4()}</RequestId>"
    return Reply(
        _STATUS.get(code, 400), f"<ErrorResponse {_XMLNS}>{content}</ErrorResponse>", "text/xml"
    )
