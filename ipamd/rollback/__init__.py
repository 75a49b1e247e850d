"""`ipamctl rollback`: gives nodes back to amazon-vpc-cni-k8s, and removes what is left of ours."""
