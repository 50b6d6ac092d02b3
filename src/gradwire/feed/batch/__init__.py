"""Making, encoding and placing one batch. Runs in feeders and in workers."""
