"""Lets other frameworks train on a `gw.Feed`. Runs in workers. Each module imports its framework."""
