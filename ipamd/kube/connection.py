"""Makes the client for the API server that the settings name."""

from dataclasses import replace
from pathlib import Path

from ipamd.config import Settings
from ipamd.kube import access
from ipamd.kube.client import Client


def connect(settings: Settings) -> Client:
    """Sends nothing yet. Raises SettingsError if the address or credentials are given wrongly."""
    if not settings.kubeconfig:
        return Client(access.service_account(settings))
    from ipamd.kube import kubeconfig  # it imports YAML, which a DaemonSet does not need

    found = kubeconfig.load(Path(settings.kubeconfig), access.endpoint(settings))
    # The daemon's HTTPS_PROXY is for AWS. A proxy seldom has a way to the cluster's own addresses.
    is_named = found.proxy and found.proxy.origin == "proxy-url"
    return Client(found if is_named else replace(found, proxy=None))
