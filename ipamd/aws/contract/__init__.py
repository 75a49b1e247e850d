"""What the daemon and the lab assume about EC2, as checks that run against any endpoint."""
