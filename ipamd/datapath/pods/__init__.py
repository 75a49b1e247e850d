"""Wiring a pod. `interface` says what a way of wiring must do; `veth` and `ipvlan` are the ways."""
