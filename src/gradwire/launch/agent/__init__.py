"""Runs on each host, as the parent of that host's processes."""
