"""Shards, their rounds and their connections. Runs in a server or, in a job with none, in every worker."""
