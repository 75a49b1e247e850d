"""Keeps the kernel as declared: routing in one module, and NAT in the other."""
