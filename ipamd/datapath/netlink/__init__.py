"""Talking to the kernel: sockets, requests, snapshots of its state, and its notices."""
