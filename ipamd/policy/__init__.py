"""NetworkPolicy: what it means, and the sets, maps and chains that enforce it. No I/O, no clock."""
