"""Commands for a whole cluster. They run ipamctl in aws-node pods, and join the answers."""
