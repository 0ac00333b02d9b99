"""Servers as processes on loopback, and the load to put on them."""
