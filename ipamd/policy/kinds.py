"""The kinds of policy that the daemon reads."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    plural: str
    group: str
    version: str
    namespaced: bool = False


_COMMUNITY, _EKS = "policy.networking.k8s.io", "networking.k8s.aws"

NETWORK_POLICY = Kind("NetworkPolicy", "networkpolicies", "networking.k8s.io", "v1", True)
CLUSTER = Kind("ClusterNetworkPolicy", "clusternetworkpolicies", _COMMUNITY, "v1alpha2")
ADMIN = Kind("AdminNetworkPolicy", "adminnetworkpolicies", _COMMUNITY, "v1alpha1")
BASELINE = Kind(
    "BaselineAdminNetworkPolicy", "baselineadminnetworkpolicies", _COMMUNITY, "v1alpha1"
)
EKS_CLUSTER = Kind("ClusterNetworkPolicy", "clusternetworkpolicies", _EKS, "v1alpha1")
EKS_APPLICATION = Kind(
    "ApplicationNetworkPolicy", "applicationnetworkpolicies", _EKS, "v1alpha1", True
)

COMMUNITY = (CLUSTER, ADMIN, BASELINE)
# A cluster has these only if their CustomResourceDefinitions are installed.
CUSTOM = (*COMMUNITY, EKS_CLUSTER, EKS_APPLICATION)
