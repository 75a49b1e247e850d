"""A blocking client for commands that make a few requests and end, such as `ipamctl preflight`."""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import httpx2

from ipamd import __version__
from ipamd.kube.access import Access, read
from ipamd.kube.errors import ApiError

Json = dict[str, Any]

# The API server records a change under the part of the user agent before the slash.
FIELD_MANAGER = "routed-eni"
_SECONDS = 60
_ATTEMPTS = 4
_PAGE = 500


class Admin:
    """Its methods take a path, such as "/api/v1/nodes", and raise ApiError."""

    def __init__(self, access: Access) -> None:
        self._access = access
        credential = asyncio.run(access.source.current())
        self._http = httpx2.Client(
            base_url=str(access.server),
            headers={"User-Agent": f"{FIELD_MANAGER}/{__version__}"},
            timeout=httpx2.Timeout(_SECONDS, connect=10),
            trust_env=False,
            verify=access.tls(read(access.authorities), credential),
            proxy=access.proxy.url if access.proxy else None,
        )

    def get(self, path: str) -> Json | None:
        """None if there is no such object."""
        response = self._request("GET", path, may_lack=True)
        return None if response.status_code == 404 else _document(response)

    def text(self, path: str) -> str:
        return self._request("GET", path).text

    def items(self, path: str, **query: str) -> Iterator[Json]:
        """Yields nothing if the cluster does not know this kind of object."""
        query["limit"] = str(_PAGE)
        while (response := self._request("GET", path, query, may_lack=True)).status_code != 404:
            page = _document(response)
            yield from page.get("items") or ()
            if not (token := page.get("metadata", {}).get("continue")):
                return
            query["continue"] = token

    def create(self, path: str, body: Json) -> Json:
        return _document(self._request("POST", path, body=body))

    def patch(self, path: str, body: Json) -> Json:
        """Sends a strategic merge patch."""
        return _document(self._request("PATCH", path, body=body))

    def delete(self, path: str) -> bool:
        """Also deletes what the object owns. False if there was no such object."""
        query = {"propagationPolicy": "Background"}
        return self._request("DELETE", path, query, may_lack=True).status_code != 404

    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        may_lack: bool = False,
    ) -> httpx2.Response:
        for attempt in range(1, _ATTEMPTS + 1):
            response = self._send(method, path, query, body)
            # After a server error, a POST may have taken effect.
            passing = response.status_code == 429 or (response.is_server_error and method != "POST")
            if not passing or attempt == _ATTEMPTS:
                break
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(float(asked), _SECONDS) if asked.isdecimal() else attempt)
        if response.is_success or (may_lack and response.status_code == 404):
            return response
        raise _refusal(method, path, response)

    def _send(
        self, method: str, path: str, query: Mapping[str, str] | None, body: Json | None
    ) -> httpx2.Response:
        access = self._access
        form = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{form}"}
        headers |= asyncio.run(access.source.current()).headers()
        try:
            return self._http.request(
                method,
                path,
                params=query,
                content=None if body is None else json.dumps(body),
                headers=headers,
                extensions={"sni_hostname": access.tls_name},
            )
        except httpx2.RequestError as error:
            reason = str(error) or "no answer in time"
            raise ApiError(
                f"cannot reach the API server at {access.server} ({reason})",
                "check that `kubectl get nodes` works with the same kubeconfig and context",
            ) from None


def _document(response: httpx2.Response) -> Json:
    try:
        return dict(response.json())
    except (ValueError, TypeError):
        raise ApiError(
            "the API server's answer is not a JSON object", "check the kubeconfig's server"
        ) from None


def _refusal(method: str, path: str, response: httpx2.Response) -> ApiError:
    status = response.status_code
    if status == 401:
        return ApiError(
            "the API server does not accept your credentials",
            "renew them, or choose others with --context",
            status,
        )
    try:
        message = str(_document(response).get("message"))[:400]
    except ApiError:
        message = response.text[:100].strip()
    return ApiError(
        f"the API server answered {status} to {method} {path} ({message})",
        "use a context that may do that" if status == 403 else "try again",
        status,
    )
