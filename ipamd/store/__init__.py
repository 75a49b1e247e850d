"""The state that survives a restart: the database, and the checkpoint of amazon-vpc-cni-k8s."""
