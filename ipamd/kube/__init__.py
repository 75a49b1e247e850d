"""The Kubernetes client: credentials, requests, watches and events. It has no pool logic."""

OLDEST = (1, 26)
