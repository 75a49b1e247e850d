"""Netlink: sockets, requests, snapshots of the kernel's state, and change notifications."""
