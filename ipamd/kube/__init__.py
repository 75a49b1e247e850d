"""The Kubernetes client: credentials, requests, watches and events. It has no pool logic."""

OLDEST = (1, 26)
# A node with this label set to "true" runs the canary.
CANARY_LABEL = "routed-eni/canary"
