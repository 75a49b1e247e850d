"""The EC2 client. It counts and times each call, and gives each failure a cause and a remedy."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import boto3
import botocore.parsers
import botocore.session
from botocore import exceptions
from botocore.config import Config

from ipamd import __version__, metrics
from ipamd.aws import credentials, ec2_errors
from ipamd.aws.credentials import Credentials
from ipamd.config import proxies
from ipamd.config.proxies import Proxy
from ipamd.errors import MALFORMED, THROTTLED, Ec2Error, SettingsError

# botocore's data files, cut down to our calls by scripts/generators/botocore_data.py.
_DATA = Path(__file__).with_name("data")
_UNREADABLE = (botocore.parsers.ResponseParserError, *ec2_errors.PARSE_ERRORS)
MISCONFIGURED = "InvalidConfiguration"


class _Connection(NamedTuple):
    ec2: Any
    credentials: Credentials
    proxy: Proxy | None


class Client:
    """Safe to share between threads."""

    def __init__(self, region: str | None, endpoint: str = "", ipv6_only: bool = False) -> None:
        self._new_session = partial(new_session, region, ipv6_only)
        self._endpoint = endpoint or None
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Creates the boto3 client in advance. If that fails, the first call reports the error."""
        with contextlib.suppress(Ec2Error):
            self._connected()

    def call(self, action: str, **parameters: Any) -> dict[str, Any]:
        connection, key = self._with_credentials(action)
        try:
            return _send(connection, action, parameters)
        except Ec2Error as error:
            if error.code not in credentials.REJECTED:
                raise
            # botocore hides a failed renewal, and goes on using the old credentials. A new session
            # either gets new ones, or says why their source gives none.
            with self._lock:
                if self._connection is connection:
                    self._connection = None
            connection, new_key = self._with_credentials(action)
            if new_key == key:
                raise
        return _send(connection, action, parameters)  # EC2 did nothing for the rejected call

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

    def _with_credentials(self, action: str) -> tuple[_Connection, str]:
        """Also returns the access key that the next call will use."""
        try:
            connection = self._connected()
            return connection, connection.credentials.access_key()
        except Ec2Error as error:
            metrics.EC2_FAILURES.labels(action).inc()
            metrics.AWS_ERRORS.labels(action, error.code).inc()
            raise

    def _connected(self) -> _Connection:
        """A boto3 client never retries finding credentials, so create it only when they exist."""
        with self._lock:
            try:
                self._connection = self._connection or _connect(self._new_session(), self._endpoint)
                return self._connection
            except SettingsError as error:
                cause, remedy = error.cause, error.remedy
            except (exceptions.BotoCoreError, ValueError) as error:
                cause = str(error)
                remedy = (
                    "check AWS_PROFILE, the other AWS_ variables and the AWS configuration file"
                )
        raise Ec2Error(cause, remedy, code=MISCONFIGURED, transient=False, uncertain=False)


def new_session(region: str | None, ipv6_only: bool) -> Any:
    session = botocore.session.get_session()
    # This is AWS_DATA_PATH. botocore looks in these folders before it looks in its own.
    folders = filter(None, [session.get_config_variable("data_path"), str(_DATA)])
    session.set_config_variable("data_path", os.pathsep.join(folders))
    session.set_config_variable("region", region or session.get_config_variable("region"))
    # The usual names of EC2 and STS have only IPv4 addresses.
    if ipv6_only and session.get_config_variable("use_dualstack_endpoint") is None:
        session.set_config_variable("use_dualstack_endpoint", True)
    return session


def for_service(service: str, region: str, settings: Any) -> Any:
    """A client of another service, with the proxy and credentials that EC2's would have."""
    session = botocore.session.get_session()
    session.set_config_variable("region", region)
    _prepare_credentials(session)
    own = Config(proxies=_urls(_proxy(session, service, None)))
    return session.create_client(service, config=settings.merge(own))


def _connect(session: Any, endpoint: str | None) -> _Connection:
    _prepare_credentials(session)
    found, proxy = Credentials(session), _proxy(session, "ec2", endpoint)
    ec2 = boto3.Session(botocore_session=session).client(
        "ec2", endpoint_url=endpoint, config=_config(proxy)
    )
    return _Connection(ec2, found, proxy)


def _prepare_credentials(session: Any) -> None:
    # botocore makes its own client of STS, with the session's default configuration.
    session.set_default_client_config(_config(_proxy(session, "sts", None)))
    credentials.replace_providers(session)


def _proxy(session: Any, service: str, endpoint: str | None) -> Proxy | None:
    if not proxies.any_set():
        return None
    # Only a client knows its URL. This one needs no credentials, and sends nothing.
    unsigned = Config(signature_version=botocore.UNSIGNED, proxies={})
    client = session.create_client(service, endpoint_url=endpoint, config=unsigned)
    return proxies.for_url(client.meta.endpoint_url)


def _config(proxy: Proxy | None) -> Any:
    return Config(
        # botocore's own retries could assign twice, so the pool decides when to repeat a call.
        retries={"mode": "standard", "total_max_attempts": 1},
        connect_timeout=3,
        read_timeout=15,
        max_pool_connections=16,
        user_agent_extra=f"routed-eni/{__version__}",
        proxies=_urls(proxy),
    )


def _urls(proxy: Proxy | None) -> dict[str, str]:
    return dict.fromkeys(("http", "https"), proxy.url) if proxy else {}


def _send(connection: _Connection, action: str, parameters: dict[str, Any]) -> dict[str, Any]:
    metrics.EC2_CALLS.labels(action).inc()
    began = time.monotonic()
    status, code = 200, ""
    try:
        reply: dict[str, Any] = getattr(connection.ec2, botocore.xform_name(action))(**parameters)
        return reply
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        details = error.response.get("Error", {})
        code = details.get("Code") or str(status)
        if error.operation_name != action:  # botocore renewed the credentials just now
            raise connection.credentials.failure(error) from None
        message, holder = details.get("Message") or "", connection.credentials.holder
        raise ec2_errors.refusal(action, code, message, status, holder) from None
    except exceptions.BotoCoreError as error:
        status, code = 0, type(error).__name__
        raise _no_answer(action, error, connection.proxy) from None
    except (OSError, RuntimeError) as error:  # older versions raise these for a failed renewal
        status, code = 0, type(error).__name__
        raise connection.credentials.failure(error) from None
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


def _no_answer(action: str, error: Exception, proxy: Proxy | None) -> Ec2Error:
    unsent = isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError)
    way = f"{proxy}, and NO_PROXY" if proxy else "the node's way to the EC2 endpoint"
    return Ec2Error(
        f"ec2:{action} got no answer ({str(error)[:300]})",
        f"ipamd will try again; check {way}",
        code=type(error).__name__,
        transient=True,
        uncertain=not unsent,
    )
