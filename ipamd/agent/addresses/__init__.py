"""The node's state, the source of pods' addresses, and the tasks that keep it in step with EC2."""
