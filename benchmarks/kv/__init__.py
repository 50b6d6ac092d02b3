"""The KVStore beside MXNet and torch: `python -m benchmarks.kv`."""
