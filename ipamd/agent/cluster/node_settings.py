"""Applies the settings that a Node's labels and annotations give, while the daemon runs."""

import contextlib
import difflib
import logging

from ipamd import config
from ipamd.agent.addresses.node_state import NodeState
from ipamd.config import Settings
from ipamd.errors import SettingsError
from ipamd.kube.events import Recorder
from ipamd.kube.node import OwnNode
from ipamd.kube.watch import Watch

log = logging.getLogger(__name__)

_PREFIX = "settings.routed-eni/"
# These affect only the pool's next steps, and each is valid whatever the other settings are.
_LIVE = (
    "WARM_ENI_TARGET",
    "WARM_IP_TARGET",
    "MINIMUM_IP_TARGET",
    "WARM_PREFIX_TARGET",
    "MAX_ENI",
    "IP_COOLDOWN_PERIOD",
    "ENABLE_PREFIX_DELEGATION",
)
_FIELDS = {field.alias: name for name, field in Settings.model_fields.items()}


class NodeSettings:
    def __init__(
        self, settings: Settings, node_state: NodeState, own_node: Watch[OwnNode], events: Recorder
    ) -> None:
        self._own = self._in_force = settings
        self._node_state = node_state
        self._events = events
        self._asked = dict(node_state.overrides)  # from before the restart, until the Node is read
        for name, text in self._asked.items():
            with contextlib.suppress(SettingsError):  # an earlier release may have accepted it
                self._apply(name, text)
        own_node.on_change(self._follow)

    def _follow(self, _: OwnNode | None, node: OwnNode | None) -> None:
        if node is None:
            return
        before = self._asked
        self._asked = {
            key.removeprefix(_PREFIX): text
            for key, text in {**node.labels, **node.annotations}.items()
            if key.startswith(_PREFIX)
        }
        refusals = []
        for name in sorted(before.keys() | self._asked.keys()):
            text = self._asked.get(name)
            if text == before.get(name) or (text is None and name not in _LIVE):
                continue
            try:
                self._apply(name, text)
            except SettingsError as error:
                refusals.append(f"the Node's {_PREFIX}{name} is ignored: {error}")
                log.warning("%s", refusals[-1])
        if refusals:
            self._events.warn(self._events.node, "InvalidSetting", ". ".join(refusals))

    def _apply(self, name: str, text: str | None) -> None:
        """None restores the daemon's own value."""
        _check_live(name)
        source = self._own if text is None else config.load({name: text})
        field = _FIELDS[name]
        value = getattr(source, field)
        settings = self._in_force.model_copy(update={field: value})
        overrides = {**self._node_state.overrides, name: text}
        self._node_state.set_targets(
            settings, {k: v for k, v in overrides.items() if v is not None}
        )
        self._in_force = settings
        giver = "the daemon's own value" if text is None else "as the Node says"
        log.info("%s is now %s, %s", name, "unset" if value is None else value, giver)


def _check_live(name: str) -> None:
    if name in _LIVE:
        return
    if name in config.FIELDS:
        raise SettingsError(
            f"{name} cannot change while the daemon runs", "set it in the daemon's environment"
        )
    [nearest] = difflib.get_close_matches(name.upper(), _LIVE, n=1, cutoff=0)
    raise SettingsError(f"{name} is not a setting", f"did you mean {nearest}?")
