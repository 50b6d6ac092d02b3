"""`KVStore` on a worker: checks tensors, hands them to the client, and takes part in checkpoints."""
