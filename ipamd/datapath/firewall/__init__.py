"""Finds out what all firewalls of a network namespace do to a packet. Only ipamctl uses this."""
