"""Runs ahead of a worker's script, in the processes that wait for a loss: spares, and the fork server."""
