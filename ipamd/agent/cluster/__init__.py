"""All that needs Kubernetes. A node without a cluster imports none of it."""
