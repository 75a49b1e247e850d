"""Marks, SNAT and forwarding: one description in `declared`, and a renderer for each back end."""
