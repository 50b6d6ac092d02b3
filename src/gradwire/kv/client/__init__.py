"""A worker's way to the shards, on NumPy arrays: dividing, batching and connections."""
