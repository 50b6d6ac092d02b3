"""A process's line to the coordinator. Runs in every worker, server and feeder."""
