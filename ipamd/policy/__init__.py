"""Compiles network policies to nftables sets, maps and chains. No I/O, no clock."""
