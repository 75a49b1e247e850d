"""The daemon's logic: CNI calls, addresses, repair and Kubernetes."""
