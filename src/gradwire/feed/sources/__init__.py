"""What a feed can read from. Runs wherever batches are made: in a feeder, or else in the worker."""
