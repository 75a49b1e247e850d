"""Enforces network policies for the node's pods. It is imported only when the feature is on."""

from ipamd.agent.cluster.policy.enforcer import Enforcer

__all__ = ["Enforcer"]
