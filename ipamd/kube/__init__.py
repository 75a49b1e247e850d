"""The Kubernetes API: credentials, requests, watches and events. Nothing here knows the pool."""

OLDEST = (1, 26)
