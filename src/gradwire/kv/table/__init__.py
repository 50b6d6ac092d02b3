"""What a shard holds: rows, optimizer state, undo logs and files. Runs wherever a shard does."""
