"""Serves a node's EC2 call: counts, throttles, delays and authorises it, and applies faults."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import parse_qsl

from ipamd.lab.cloud import access, actions, replies, reply_faults
from ipamd.lab.cloud.active_faults import ActiveFaults
from ipamd.lab.cloud.identity import Identity
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import (
    ApiError,
    Call,
    Document,
    DropConnection,
    Eni,
    Instance,
    no_such_eni,
)
from ipamd.lab.cloud.policy import Policy
from ipamd.lab.cloud.servers import Reply, Request
from ipamd.lab.cloud.timing import Delays, RateLimits

_LOG_LENGTH = 50_000


class Ec2Endpoint:
    def __init__(self, inventory: Inventory, faults: ActiveFaults, delays: Delays) -> None:
        self.policy: Policy | None = None
        self.calls: Counter[str] = Counter()
        self.log: deque[Document] = deque(maxlen=_LOG_LENGTH)
        self.identity = Identity(inventory, faults)
        self._inventory = inventory
        self._faults = faults
        self._delays = delays
        self._limits = RateLimits()

    def answer(self, request: Request) -> Reply:
        """Raises DropConnection if the client must get no reply."""
        form = request.body.decode(errors="replace") or request.query
        query = dict(parse_qsl(form, keep_blank_values=True))
        action = query.get("Action", "")
        entry: Document = {"start": time.monotonic(), "action": action, "error": None}
        with self._inventory.lock:
            caller = self._inventory.instance_at(request.source)
            entry["instance"] = who = caller.id if caller else None
            self.calls[action] += 1
            self.log.append(entry)
            if self._faults.trigger("outage", who, action):
                entry["error"] = "Outage"
                raise DropConnection
            slow = self._faults.trigger("slow", who, action)
        lost = None
        try:
            self._wait(slow.arguments["seconds"] if slow else 0)
            operation = self._inventory.account.operation(action)
            if role := self.identity.role_of(request):
                entry["role"] = role
            self._admit(action, who)
            self._wait(self._delays.reply(action))
            with self._inventory.changing():
                lost = self._faults.trigger("lose-reply", who, action)
                result = self._perform(action, query, caller, by_instance=not role)
            status, xml = 200, replies.result_xml(operation, result)
            with self._inventory.lock:
                xml = reply_faults.body_for(self._faults, who, action, xml)
        except ApiError as refusal:
            with self._inventory.lock:
                error = reply_faults.error_for(self._faults, who, action, refusal)
            entry["error"] = error.code
            status, xml = error.status, replies.error_xml(error)
        if lost:
            entry["error"] = entry["error"] or "ReplyLost"
            raise DropConnection
        return Reply(status, xml, "text/xml;charset=UTF-8")

    def _wait(self, seconds: float) -> None:
        if self._inventory.closed.wait(seconds):
            raise DropConnection

    def _admit(self, action: str, who: str | None) -> None:
        with self._inventory.lock:
            throttled = self._faults.trigger("throttle", who, action)
            if throttled or not self._limits.admits(action, time.monotonic()):
                raise ApiError("RequestLimitExceeded", "Request limit exceeded.")
            if fault := self._faults.trigger("error", who, action):
                message = fault.arguments.get("message", "The lab was told to fail this call.")
                raise ApiError(fault.arguments["code"], message)
            if self._faults.trigger("deny", who, action):
                raise access.refusal(action)

    def _perform(
        self, action: str, query: dict[str, str], caller: Instance | None, by_instance: bool
    ) -> Document:
        who = caller.id if caller else None
        params = self._inventory.account.parse(action, query)
        hidden = self._hidden_enis(who)
        call = Call(
            action,
            params,
            attaching_for=self._delays.link,
            link_after=self._delays.link,
            detaching_for=self._delays.detach - self._delays.change,
        )
        actions.check_required(self._inventory, call)
        for eni_id in (params.get("NetworkInterfaceId"), *params.get("Resources", [])):
            if eni_id in hidden:
                raise no_such_eni(eni_id)
        if self.policy:
            # Only credentials from instance metadata carry the instance's condition keys.
            access.authorize(self.policy, self._inventory, call, caller if by_instance else None)
        if action == "DescribeNetworkInterfaces":
            call = replace(call, visible=self._visible_enis(who, hidden))
        elif action == "AttachNetworkInterface" and (
            late := self._faults.trigger("late-link", params["InstanceId"])
        ):
            call = replace(call, link_after=call.link_after + late.arguments["seconds"])
        result = actions.perform(self._inventory, call)
        return reply_faults.result_for(self._faults, self._inventory, who, call, result)

    def _hidden_enis(self, who: str | None) -> set[str]:
        fault = self._faults.trigger("hide-new-enis", who)
        if not fault:
            return set()
        after = max(fault.since, time.monotonic() - fault.arguments["seconds"])
        return {
            eni.id
            for eni in self._inventory.enis.values()
            if eni.created > after and not (eni.attachment and eni.attachment.is_primary)
        }

    def _visible_enis(self, who: str | None, hidden: set[str]) -> Mapping[str, Eni]:
        enis: Mapping[str, Eni] = self._inventory.enis
        if stale := self._faults.trigger("stale-describe", who):
            enis = self._inventory.as_of(time.monotonic() - stale.arguments["seconds"]).enis
        return {eni.id: eni for eni in enis.values() if eni.id not in hidden} if hidden else enis
