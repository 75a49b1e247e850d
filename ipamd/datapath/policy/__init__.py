"""The nftables table that enforces NetworkPolicy."""
