# The chart's values for a kops cluster. Replace NAME with the cluster's name. See docs/kops.md.
env:
  CLUSTER_NAME: NAME
  # `kops delete cluster` finds detached ENIs by these tags. Any that it misses keeps the subnets
  # and security groups from being deleted.
  ADDITIONAL_ENI_TAGS: '{"KubernetesCluster": "NAME", "kubernetes.io/cluster/NAME": "owned"}'
