"""Makes the client for the API server that the settings name."""

from pathlib import Path

from ipamd.config import Settings
from ipamd.kube import access
from ipamd.kube.client import Client


def connect(settings: Settings) -> Client:
    """Sends nothing yet. Raises SettingsError if the address or credentials are given wrongly."""
    if not settings.kubeconfig:
        return Client(access.service_account(settings))
    from ipamd.kube import kubeconfig  # it imports YAML, which a DaemonSet does not need

    return Client(kubeconfig.load(Path(settings.kubeconfig), access.endpoint(settings)))
