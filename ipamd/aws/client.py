"""The EC2 client. It counts and times each call, and gives each failure a cause and a remedy."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import boto3
import botocore.parsers
import botocore.session
from botocore import exceptions
from botocore.config import Config

from ipamd import __version__, metrics
from ipamd.aws import ec2_errors
from ipamd.errors import MALFORMED, THROTTLED, Ec2Error

# botocore's data files, cut down to our calls by scripts/generators/botocore_data.py.
_DATA = Path(__file__).with_name("data")
# botocore raises the last two when it cannot read or renew credentials.
_UNANSWERED = (exceptions.BotoCoreError, OSError, RuntimeError)
_UNREADABLE = (botocore.parsers.ResponseParserError, *ec2_errors.PARSE_ERRORS)


class Client:
    """Safe to share between threads."""

    def __init__(self, region: str | None, endpoint: str = "") -> None:
        session = botocore.session.get_session()
        # This is AWS_DATA_PATH. botocore looks in these folders before it looks in its own.
        folders = filter(None, [session.get_config_variable("data_path"), str(_DATA)])
        session.set_config_variable("data_path", os.pathsep.join(folders))
        session.set_config_variable("region", region or session.get_config_variable("region"))
        # botocore's own retries could assign twice, so the pool decides when to repeat a call.
        config = Config(
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=3,
            read_timeout=15,
            max_pool_connections=16,
            user_agent_extra=f"routed-eni/{__version__}",
        )
        self._session = boto3.Session(botocore_session=session)
        self._arguments = {"endpoint_url": endpoint or None, "config": config}
        self._client: Any = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Creates the boto3 client in advance. If that fails, the first call reports the error."""
        with contextlib.suppress(*_UNANSWERED, *_UNREADABLE, exceptions.ClientError):
            self._connected()

    def call(self, action: str, **parameters: Any) -> dict[str, Any]:
        metrics.EC2_CALLS.labels(action).inc()
        began = time.monotonic()
        status, code = 200, ""
        try:
            reply: dict[str, Any] = getattr(self._connected(), botocore.xform_name(action))(
                **parameters
            )
            return reply
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            details = error.response.get("Error", {})
            code = details.get("Code") or str(status)
            refusal = ec2_errors.refusal(action, code, details.get("Message") or "", status)
            code = refusal.code
            raise refusal from None
        except _UNANSWERED as error:
            status, code = 0, type(error).__name__
            raise _no_answer(action, error) from None
        except _UNREADABLE as error:
            code = MALFORMED
            raise ec2_errors.malformed(action, error) from None
        finally:
            elapsed = (time.monotonic() - began) * 1000
            metrics.AWS_LATENCY.labels(action, str(bool(code)).lower(), status).observe(elapsed)
            if code:
                metrics.EC2_FAILURES.labels(action).inc()
                metrics.AWS_ERRORS.labels(action, code).inc()
            if code == THROTTLED:
                metrics.THROTTLES.labels(action).inc()

    def describe(
        self, kind: str, filters: Mapping[str, str | list[str]], page_size: int = 1000
    ) -> Iterator[dict[str, Any]]:
        """Calls Describe<kind> page by page. In a large account, EC2 refuses an unpaged call."""
        query: dict[str, Any] = {
            "Filters": [
                {"Name": name, "Values": [value] if isinstance(value, str) else value}
                for name, value in filters.items()
            ],
            "MaxResults": page_size,
        }
        while True:
            page = self.call(f"Describe{kind}", **query)
            with ec2_errors.reading(f"Describe{kind}"):
                if query.get("NextToken", "") == page.get("NextToken") != "":
                    raise ValueError("it repeats the token of the page before")
                # pop() frees this page before the next one is fetched.
                items = iter(page.pop("Reservations" if kind == "Instances" else kind))
            yield from items
            if not page.get("NextToken"):
                return
            query["NextToken"] = page["NextToken"]

    def _connected(self) -> Any:
        """A boto3 client never retries finding credentials, so create it only when they exist."""
        with self._lock:
            if self._client is None:
                if self._session.get_credentials() is None:
                    raise exceptions.NoCredentialsError
                self._client = self._session.client("ec2", **self._arguments)
            return self._client


def _no_answer(action: str, error: Exception) -> Ec2Error:
    unsent = isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError)
    no_credentials = isinstance(
        error, exceptions.NoCredentialsError | exceptions.CredentialRetrievalError
    )
    no_credentials |= not isinstance(error, exceptions.BotoCoreError)
    return Ec2Error(
        f"ec2:{action} got no answer ({str(error)[:300]})",
        "give the instance or the aws-node service account an IAM role, and a readable token"
        if no_credentials
        else "ipamd will try again; check the node's way to the EC2 endpoint",
        code=type(error).__name__,
        transient=True,
        uncertain=not (unsent or no_credentials),
    )
