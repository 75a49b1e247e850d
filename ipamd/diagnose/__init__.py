"""Finds things out for ipamctl. It returns its findings as data, and prints nothing."""
